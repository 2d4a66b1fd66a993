"""Find the answer in a response, and compare it with the gold one."""

import itertools
import re
from collections.abc import Hashable
from fractions import Fraction

from nanorl.tasks import latex

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-)?[$€£]?(?:(?:(?P<whole>\d+) )?(?P<top>\d+)/(?P<bottom>\d+)(?!\.?\d)"
    rf"|(?P<decimal>(?:{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?))"
)
_HASHES = re.compile(r"####(?!#* *(?:\d+\. +)?[^\W\d][^\n]{0,200}\n\s*\S)")  # unless it is a Markdown heading
_MARKER = re.compile(rf"{_HASHES.pattern}|\banswer\**\s*:", re.IGNORECASE)
_SCALE = r"(?:hundred|thousand|[bm]illion|pi)\b"
_UNIT = re.compile(
    rf"(?<=\d)(%|°|\^\{{?\\circ\}}?"
    rf"| (?!{_SCALE}|(?:or|[a-fi-kn-rw-z])\b)[a-zA-Z][a-zA-Z/ ]{{0,40}}(?:\^\{{?[23]\}}?)?)$"
)
_LONGEST_NUMBER = 100  # characters; longer ones are compared as text, so that no arithmetic is slow
_OR = re.compile(r"[\s,(]*\b(?:or|maybe|perhaps)\b(?: (?:else|maybe|perhaps))?\s*", re.IGNORECASE)
_COMMA = re.compile(r"[\s,;]+(?:and\s+)?")
_MATHS = re.compile(r"[\\^_=(\[]|\d[a-zA-Z]|\w ?[+*/-] ?\d|\d ?[+*/-] ?\w")


def is_correct(response: str, gold: str) -> bool:
    """Whether the response's final answer is `gold`.

    The answer is what stands in \\boxed{} or <answer> tags, or else after the last #### or "Answer:", or else
    the last number. Numbers are compared exactly, as fractions. LaTeX goes to math-verify, if that is installed.
    Anything else is compared as text.
    """
    gold = gold_of(str(gold))
    answers = _answers(response, gold)
    return bool(answers and _plain(gold)) and all(_equal(answer, gold) for answer in answers)  # a hedge earns nothing


def vote(response: str, gold: str) -> Hashable | None:
    """Equal for responses that give the same answer. None for one that gives none, or several."""
    votes = {_meaning(answer) for answer in _answers(response, gold)}
    return votes.pop() if len(votes) == 1 else None


def is_marked(response: str) -> bool:
    """Whether it says which its answer is, and names only one."""
    said = response.rpartition("</think>")[2]
    return bool(_enclosed(said) or _MARKER.search(said)) and vote(response, "") is not None


def gold_of(solution: str) -> str:
    """A worked solution's answer: after GSM8K's ####, or in MATH's last box."""
    gold = _HASHES.split(solution)[-1].strip()
    return (_enclosed(gold) or [gold])[-1]


def fault_of(gold: str) -> str | None:
    """Why right answers may be marked wrong against this gold one."""
    plain = _plain(gold)
    if _whole_number(plain) is not None:
        return None
    if len(plain) > 200 or len(re.findall(r"\b[^\W\d]{2,} ", plain)) > 8:
        return "is a long text, which only an exact copy will match. End it with #### and the answer"
    if _MATHS.search(plain):
        if not latex.available():
            return "is maths that is compared as text. To compare it by value, pip install math-verify"
        return None if latex.readable(gold) else "is maths that math-verify cannot read, so it is compared as text"
    if _NUMBER.match(plain) and _whole_number(_without_unit(plain)) is None:
        return "starts like a number but is not one, so it is compared as text"
    return None


def _answers(response: str, gold: str) -> list[str]:
    """What it offers as its final answer: nothing, one thing, or several if it hedges."""
    response, numeric = response.rpartition("</think>")[2], isinstance(_meaning(gold), Fraction)
    if enclosed := _enclosed(response):  # tags may hold a whole sentence
        return [a for said in enclosed for a in (_in_line(said, gold) if re.match("[a-zA-Z]{2,} ", said) else [said])]
    *before, last = _MARKER.split(response)
    if before:
        return _in_line(re.sub(r"^(?:[\s*]|\$\$|\\\[)+", "", last).partition("\n")[0], gold)
    return _numbers(_plain(response), gold, first=False) if numeric else _in_line(response, gold)


def _in_line(line: str, gold: str) -> list[str]:
    text = _plain(line)
    if not isinstance(_meaning(gold), Fraction):
        text = re.split(r"(?i)\banswer is\b", text)[-1].strip("$ ")
        choice = re.fullmatch("[A-J]", gold) and re.match(r"\(?([A-J])(?:[).:] |\)$)(?!.*\b[A-J]\))", text)
        return [choice[1] if choice else text] if text else []
    text = re.sub(r"(?<=\w) \((?!or\b)[^()]*\)$", "", text).rpartition("=")[2].strip()  # without a remark, or working
    return _numbers(text, gold, first=bool(_NUMBER.match(text)))


def _numbers(text: str, gold: str, first: bool) -> list[str]:
    """The first or the last number, and with it any that it is listed with."""
    text = re.sub(r"(?<=[a-z]m| m|ft|in)\^\{?[23]\}?", "", text)  # the power of a unit
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return []
    near, number = (numbers[:3], numbers[0]) if first else (numbers[-3:], numbers[-1])
    left, right = text[: number.start()][-20:], text[number.end() :]
    if re.search(r"(\^[ {(]*|\\[a-z]+\{|\}\{)$", left) or re.match(rf" ?(\^|\\(sqrt|frac)|\\?{_SCALE})", right):
        return [text.strip("$").rpartition("$")[2]]  # it is only part of a value, as in 2\sqrt{3}
    gaps = [text[a.end() : b.start()] for a, b in itertools.pairwise(near)]
    listed = len(gaps) >= (1 if first else 2) and all(map(_COMMA.fullmatch, gaps))
    if listed or (gaps and _OR.fullmatch(gaps[0 if first else -1])):
        return [each[0] for each in near]
    unit = _unit(gold) and re.match(r" (?!(?:in|of|and|for|so)\b)[a-zA-Z/]+", right)
    return [number[0] + (unit[0] if unit else "")]


def _unit(text: str) -> str:
    found = _UNIT.search(_plain(text))
    return re.sub(r"[^a-z].*", "", found[0].strip().lower()).removesuffix("s") if found else ""


def _equal(answer: str, gold: str) -> bool:
    if _meaning(answer) == _meaning(gold):
        return len({_unit(answer), _unit(gold)} - {""}) < 2  # a unit may be left out, but not changed
    texts = [_plain(text) for text in (answer, gold)]
    is_latex = any(_MATHS.search(text) and not _NUMBER.fullmatch(_without_unit(text)) for text in texts)
    is_word = re.fullmatch(r"[^\W\d_]{2}(?:[^\W\d_]| )*", texts[1])  # as a product, its letters could come in any order
    return is_latex and not is_word and latex.available() and latex.equal(gold, answer)


def _meaning(answer: str) -> Fraction | str:
    plain = _plain(answer)
    number = _whole_number(_without_unit(plain))
    return plain.replace(" ", "").casefold() if number is None else number


def _without_unit(text: str) -> str:
    """Also without a leading "x =". A word that changes the number is no unit."""
    return _UNIT.sub("", re.sub(r"^[a-zA-Z] ?= ?", "", text))


def _enclosed(response: str) -> list[str]:
    found = []
    for rest in response.split("\\boxed{")[1:]:
        depth = 1
        for brace in re.finditer("[{}]", rest):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                found.append(rest[: brace.start()])
                break
    tagged = [rest.partition("</answer>")[0] for rest in response.split("<answer>")[1:] if "</answer>" in rest]
    return [answer.strip() for answer in found + tagged if answer.strip() and "\\boxed{" not in answer]


def _plain(text: str) -> str:
    """Take off the LaTeX and Markdown that people put around a number."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"(\d?)\\[dt]?frac\{(\d+)\}\{(\d+)\}", lambda m: f"{m[1]}{' ' * len(m[1])}{m[2]}/{m[3]}", text)
    text = re.sub(r"(?<!\\)\\[][()]", "", re.sub(r"(?<![\w)])–(?=\d)", "-", text))
    for decoration, plain in [
        ("{,}", ","),
        ("\\,", ""),
        ("\\!", ""),
        ("\\$", "$"),
        ("\\%", "%"),
        ("**", ""),
        ("−", "-"),
    ]:
        text = text.replace(decoration, plain)
    return " ".join(text.split()).removesuffix(".").strip("$ ")


def _whole_number(text: str) -> Fraction | None:
    match = _NUMBER.fullmatch(text)
    return _value(match) if match else None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _LONGEST_NUMBER or re.search(r"[eE][-+]?\d{4}", number[0]):
        return None
    if number["decimal"]:
        value = Fraction(number["decimal"].replace(",", ""))
    elif int(number["bottom"]):
        value = int(number["whole"] or 0) + Fraction(int(number["top"]), int(number["bottom"]))
    else:
        return None
    return -value if number["sign"] else value
