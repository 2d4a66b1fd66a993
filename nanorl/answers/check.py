"""Find the answer in a response, and compare it with the gold one."""

import re
from collections.abc import Hashable
from fractions import Fraction
from typing import NamedTuple

from nanorl.answers import latex, prose
from nanorl.answers.notation import OPEN, TEXT, Reading, bare, is_number, items, normalise, read, split

_HASHES = re.compile(r"(?<!#)(?:####)++(?!#*+ *+(?:\d+\. +)?[^\W\d][^\n]{0,200}\n\s*\S)")  # but not a heading
_MARKER = re.compile(rf"{_HASHES.pattern}|\banswer\**\s*:", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_PLACEHOLDER = re.compile(r"(?:[\s?_.]|\\_|\\square|\\[lc]?dots)+|<?(?:your )?(?:final )?answer(?: here)?>?", re.I)
_MATHS = re.compile(r"[\\^_=<>(\[{]|\d[a-zA-Z!]|\w ?[+*/-] ?\d|\d ?[+*/-] ?\w|\b[a-z] ?[+*/-] ?[a-z]\b")
_SENTENCE = re.compile(r"(?:I|[a-zA-Z]{2,}) |\\text\{[a-zA-Z ]{3,}(?: is|:|\} ?=)")
_CHOICE = re.compile(  # a letter, alone or with its text after ")", ".", ":", a dash, \text, "because" or "("
    r"(?:(?i:option|choice)\s+)?[(\[]?(?P<letter>[A-J]|[a-j](?=\)$))"
    rf"(?:[)\]]?$|(?:[)\]][.:,]?|\s*[.:](?=\s|[a-z]{{2}})|\s+[-–—](?=\s+\w\w)|\s*{TEXT}|,?(?=\s+(?:because|since|\()))"
    r"\s*+(?![-+*/=] )(?P<text>.+))"
)
_TOUCHING_UNIT = re.compile(r"^(-?[\d,.]*\d)(?=[mgL](?:/[a-z]+)?(?:\^\{[23]\})?$)")  # 48m^2, which may be algebra too
_OTHER_CHOICE = re.compile(r"\b[A-J](?:\)|[.:]\s)|\bor\s+[A-J]\b|^(?:,\s*)?(?:and\s+)?[A-J]\b(?!\s+[a-z])")
_LONGEST_RESPONSE = 1_000_000  # characters. A longer one has no answer.
_LONGEST_LIST = 100  # items that are matched in any order, which compares each with each


class _Box(NamedTuple):
    content: str
    before: str  # the text between it and the box before it


def is_correct(response: str, gold: str) -> bool:
    """Whether the response's final answer is `gold`.

    The answer is what stands in \\boxed{} or <answer> tags, or else after the last #### or "Answer:", or else
    the last number. Numbers are compared exactly, as fractions. LaTeX goes to math-verify.
    Anything else is compared as text.
    """
    gold = bare(normalise(re.sub(r"^([\d,.]+)(?=m[²³]$)", r"\1 ", gold_of(str(gold)))))
    answers = _answers(response, gold)
    if not answers or not gold:
        return False
    if is_number(gold) and not _may_give_a_formula(response):  # so a tiny model's "1^5" never starts math-verify
        return all(is_number(_choice(answer)[1]) and _equal(answer, gold) for answer in answers)
    if all(_equal(answer, gold) for answer in answers):  # a hedge earns nothing
        return True
    return _equal_lists(answers, gold)


def vote(response: str, gold: str) -> Hashable | None:
    """Equal for responses that give the same answer. None for one that gives none, or several."""
    gold = bare(normalise(gold))
    votes = set()
    for answer in _answers(response, gold):
        for item in items(answer) if len(items(gold)) > 1 else [answer]:
            letter, _ = _choice(item)
            votes.add(letter or read(item).value)
    if len(votes) > 1 and len(items(gold)) > 1:
        return frozenset(votes)
    return votes.pop() if len(votes) == 1 else None


def is_marked(response: str) -> bool:
    """Whether it says which its answer is, and names only one."""
    said = response.rpartition("</think>")[2]
    return bool(_enclosed(said) or _MARKER.search(said)) and vote(response, "") is not None


def gold_of(solution: str) -> str:
    """A worked solution's answer: after GSM8K's ####, or in MATH's last box and those that are listed with it."""
    gold = _HASHES.split(solution)[-1].strip()
    tagged, boxes = _tagged(gold), _boxes(gold)
    if tagged:
        return tagged[-1]
    filled = [box for box in boxes if not _is_placeholder(box.content)]
    if not filled:
        return boxes[-1].content if boxes else gold
    listed: dict[Fraction | str, str] = {}
    for box in reversed(filled):
        listed.setdefault(_value(box.content), box.content)
        if not _joins_a_list(box.before):
            break
    return " and ".join(reversed(listed.values()))


def fault_of(gold: str) -> str | None:
    """Why right answers may be marked wrong against this gold one."""
    plain = bare(normalise(gold))
    if is_number(plain):
        return None
    if len(plain) > 200 or len(re.findall(r"\b[^\W\d]{2,} ", plain)) > 8:
        return "is a long text, which only an exact copy will match. End it with #### and the answer"
    if _is_joined_by_words(plain):
        faults = [fault_of(item) for item in items(plain)]
        return next(filter(None, faults), None)
    if _choice(plain)[0]:
        return None
    if _MATHS.search(plain):
        if not latex.readable(read(plain).maths):
            return "is maths that math-verify cannot read, so it is compared as text"
    elif re.match(r"-?[$€£]?\.?\d", plain):
        return "starts like a number but is not one, so it is compared as text"
    return None


# Finding the answer


def _answers(response: str, gold: str) -> list[str]:
    """What it offers as its final answer, normalised: nothing, one thing, or several."""
    answers = _as_written(response, gold) if len(response) <= _LONGEST_RESPONSE else []
    return [_TOUCHING_UNIT.sub(r"\1 ", answer) for answer in answers] if is_number(gold) else answers


def _as_written(response: str, gold: str) -> list[str]:
    response = response.rpartition("</think>")[2]
    enclosed = [said for said in _enclosed(response) if not _is_placeholder(said) or _is_placeholder(gold)]
    if enclosed:
        answers = []
        for said in enclosed:
            text = normalise(said)
            answers += _in_text(text, gold, marked=True) if _SENTENCE.match(said) else [bare(text)]
        return answers
    *before, last = _MARKER.split(normalise(response))
    if before:
        line = re.sub(r"^(?:\s|\*(?!\S+\*)|\$\$|\\\[)+", "", last).partition("\n")[0]
        return _in_text(line, gold, marked=True) if bare(line) else []
    return _in_text(last, gold, marked=False)


def _in_text(text: str, gold: str, marked: bool) -> list[str]:
    """The gold's kind says what to look for: a number, other maths, or words."""
    if marked and re.fullmatch(r"\d+!", bare(text)):  # in a sentence, it would be an exclamation mark
        return [text]
    with_unit = bool(read(gold).unit)
    if is_number(gold):
        expressions = prose.final_expressions(text, marked=marked, is_list=False, with_unit=with_unit)
        return [result for expression in expressions for result in prose.results(expression)]

    *before, text = re.split(r"(?i)\banswer is\b:?", text)
    marked = marked or bool(before)
    whole = bare(text)
    is_list = len(items(gold)) > 1
    is_maths = _MATHS.search(gold) or (is_list and all(map(is_number, items(gold))))
    if read(whole).value == read(gold).value or _choice(whole)[0]:
        return [whole]
    if is_maths and not _choice(gold)[0]:
        expressions = prose.final_expressions(text, marked=marked, is_list=is_list, with_unit=with_unit)
        if expressions:
            return expressions
    if marked:  # the first sentence, unless the next one takes it back
        whole = bare(re.split(r"(?:(?<!\b[A-J])[.!]\s|\n)(?!\s*(?:Or|Maybe|Perhaps|No)\b)", text.strip())[0])
    return [whole] if whole else []


def _enclosed(text: str) -> list[str]:
    return [box.content for box in _boxes(text)] + _tagged(text)


def _tagged(text: str) -> list[str]:
    found = []
    for rest in text.split("<answer>")[1:]:
        content, closed, _ = rest.partition("</answer>")
        if closed and not _is_blank(content) and not _BOX.search(content):
            found.append(content.strip())
    return found


def _boxes(text: str) -> list[_Box]:
    """Those that hold something. Of a box in a box, the inner one."""
    boxes = []
    before, *rests = _BOX.split(text)
    for rest in rests:
        content, after = _argument(rest)
        if _is_blank(content):
            before += after
        else:
            boxes.append(_Box(content.strip(), before))
            before = after
    return boxes


def _argument(text: str) -> tuple[str, str]:
    """The argument of a command that this text follows, and the rest."""
    if not text.startswith("{"):
        lone_digit = re.match(r"\d(?=\$|\.?\s*$)", text)  # MATH has "$\boxed 2$"
        return (text[0], text[1:]) if lone_digit else ("", text)
    depth = 0
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[1 : brace.start()], text[brace.end() :]
    return "", text


def _is_blank(content: str) -> bool:
    """Whether nothing of it would be seen, as with \\phantom{0}."""
    return not re.search(r"[^\s{}]", normalise(content))


def _is_placeholder(content: str) -> bool:
    """Whether it only shows where an answer goes, as "?" does."""
    return bool(_PLACEHOLDER.fullmatch(normalise(content).strip()))


def _joins_a_list(between: str) -> bool:
    """Whether the text between two boxes makes both part of the answer. Otherwise the first was only a step."""
    between = bare(normalise(between))
    if re.fullmatch(r"(?:[\s$,;.]|\(?[a-z]\)|[a-z](?:_\{\d+\})? ?=)*", between):
        return True
    moves_on = re.search(r"\.\s|\b(?:so|thus|hence|therefore|then|finally)\b", between)
    return bool(re.search(r"\b(?:and|or)\b", between)) and not moves_on


# Comparing it


def _may_give_a_formula(response: str) -> bool:
    """Whether it has a word, a marker or LaTeX. A bare 9^2 is a sum left undone, and not the number 81."""
    return bool(re.search(rf"[a-zA-Z]{{2}} |(?i:answer)|####|\\[a-z]{{2}}|{OPEN}", normalise(response)))


def _value(text: str) -> Fraction | str:
    return read(normalise(text)).value


def _is_joined_by_words(gold: str) -> bool:
    return len(split(gold, r"\s(?:and|or)\s")) > 1 and len(items(gold)) > 1


def _equal_lists(answers: list[str], gold: str) -> bool:
    """A list in brackets keeps its order. Any other has none."""
    given = [item for answer in dict.fromkeys(answers) for item in items(answer)]
    if gold.startswith("[") and gold.endswith("]") and len(given) > 2:  # two items could be an interval
        return _equal_tuples(f"[{', '.join(given)}]", gold)
    wanted = items(gold)
    if not 1 < len(wanted) <= _LONGEST_LIST:
        return False
    if _is_joined_by_words(gold):  # a text may name one root twice
        is_wanted = all(any(_equal(item, each) for each in wanted) for item in given)
        return is_wanted and all(any(_equal(item, each) for item in given) for each in wanted)
    if len(given) != len(wanted):
        return False
    for each in wanted:
        match = next((item for item in given if _equal(item, each)), None)
        if match is None:
            return False
        given.remove(match)
    return True


def _choice(text: str) -> tuple[str, str]:
    """The letter and the text of a multiple-choice answer such as "B. cod". Anything else has no letter."""
    choice = _CHOICE.fullmatch(text.strip())
    if not choice or _OTHER_CHOICE.search(choice["text"] or ""):
        return "", text
    return choice["letter"].upper(), choice["text"] or ""


def _equal(answer: str, gold: str) -> bool:
    """A multiple-choice answer may give the letter, the text or both. All that both sides give must agree."""
    letter, text = _choice(answer)
    gold_letter, gold_text = _choice(gold)
    if letter and gold_letter:
        return letter == gold_letter and (not text or not gold_text or _equal_values(text, gold_text))
    return _equal_values(text or answer, gold_text or gold)


def _equal_values(answer: str, gold: str) -> bool:
    given, wanted = read(answer), read(gold)
    for ours, theirs in [(given.unit, wanted.unit), (given.variable, wanted.variable)]:
        if ours and theirs and ours != theirs:  # each may be left out, but not changed
            return False
    if given.value == wanted.value:
        return True
    if isinstance(given.value, Fraction) and isinstance(wanted.value, Fraction):
        return _as_share(given) == _as_share(wanted)
    if _equal_tuples(given.maths, wanted.maths):
        return True
    is_maths = _MATHS.search(given.maths) or _MATHS.search(wanted.maths)
    is_word = re.fullmatch(r"[^\W\d_]{2}(?:[^\W\d_]| )*", wanted.maths)  # as a product, its letters have no order
    return bool(is_maths) and not is_word and latex.equal(wanted.maths, given.maths)


def _as_share(number: Reading) -> Fraction:
    """35% is also 0.35."""
    return Fraction(number.value) / (100 if number.unit == "%" else 1)


def _equal_tuples(answer: str, gold: str) -> bool:
    """Tuples and intervals with the same brackets, item by item."""
    if not re.fullmatch(r"[(\[][^()\[\]]+[)\]]", gold) or answer[:1] + answer[-1:] != gold[0] + gold[-1]:
        return False
    given, wanted = split(answer[1:-1], ","), split(gold[1:-1], ",")
    return len(given) == len(wanted) and all(map(_equal_values, given, wanted))
