"""Pick the answer out of sentences. They are cut only at prose, so no part of an expression passes for the whole."""

import re
from collections.abc import Callable
from typing import NamedTuple

from nanorl.answers.notation import CLOSE, MATHS_WORD, OPEN, bare, is_number, split

_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏ]"
_SYMBOL = r"[!-~±·¼-¾×÷¹€£¥₹\u0300-\u03ff\u2070-\u209f\u2150-\u215e\u2200-\u230b]"  # ASCII, Greek and maths
_WORD = rf"(?!{MATHS_WORD}){_LETTER}(?:['’&]?{_LETTER})++(?![(^])"  # but not gcd(4) or mn^2
_PROSE = [
    rf"(?:(?<![\w^}}])| ?[-/] ?(?={_LETTER}{{3}})){_WORD}(?:-\w+|(?<=[a-z]{{3}}) -(?= ))*",  # with its hyphens and dash
    r"\b(?:[aAI](?= [\w$])|[A-Z](?= [\d$])|[ap]\.m\b)",  # words of one letter
    r"(?<=\d)[ghmsL](?=\.?$|[.,]? [a-zA-Z]{2})|\b(?:[ckm]m|ft|in|[a-z]{4,20})\^\{[23]\}",  # 500g, cm^2
    r"\.(?![\d\\])|(?<=[a-zA-Z])\.|\?|:(?!\S)|(?<!\d):",  # but not 0.5 or 7:30
    r"(?<![})])!{1,9}(?=$|\s[^-+*/=\\$])",  # but not 5! - 2
    r"(?!,\d)[,;](?![^()\[\]\n]{0,40}[)\]](?<![a-z]{2}.))",  # but not 1,250 or (1, 2)
    r"^ ?[-*+>] | \| |<<|>>|[-=]>|<[/|]?\w+\|?>|\\[][()]|[\n\"`#]",  # markup
    rf"(?!{_SYMBOL})\S",  # other scripts, and emoji
]
_TOKEN = re.compile(
    rf"(?P<opens>{OPEN}|\{{(?!\s*\"))|(?P<closes>[}}{CLOSE}])|(?P<prose>{'|'.join(_PROSE)})|\\?[a-zA-Z]+|\\\\|.",
    re.MULTILINE,
)
_EQUALS = r"(?<![<>!])(?<!\\not)(?<!\\not )=|≈|\\(?:approx|implies|Rightarrow)(?![a-z])|(?<=[a-z]{2}):"
_ARITHMETIC = re.compile(r"(?:[\d\s.,()+*/x×÷$-]|\\times|\\cdot|\\div)+")
_OR = re.compile(r"[\s,.(]*\b(?:or|maybe|perhaps)\b(?: (?:else|maybe|perhaps))?\s*", re.IGNORECASE)
_COMMA = re.compile(r"[\s,;]+(?:and\s+)?")
_NEXT_WORD = re.compile(r"(?!(?:in|of|and|or|for|so)\b)(?:[ap]\.m|[ghmsL]\b|[a-zA-Z/]{2,30}(?:\^\{[23]\})?)")
_ASIDE = re.compile(r"[.!;]\s|\(|\b(?:because|since|as|which|where|when|for|if)\b")


class _Expression(NamedTuple):
    text: str
    before: str  # the prose between it and the expression before it
    word: str  # the word after it, which may be its unit


def final_expressions(text: str, *, marked: bool, is_list: bool, with_unit: bool) -> list[str]:
    """The last expression, or the first if a marked line starts with it. With it come any that it is listed with."""
    found = _expressions(text)
    if not found:
        return []
    # A bare $x$ is more often what was asked for than the answer.
    values = [place for place, each in enumerate(found) if re.search(r"[\d\\+(]", each.text)] or range(len(found))
    leads = marked and values[0] == 0 and not re.search(r"\w", found[0].before)
    place = _end_of_working(found) if leads else values[-1]
    chosen = _joined(found, place, _is_listed)
    if len(chosen) < 3 and not leads and not is_list:  # "In 2020, 15 came" is no list
        chosen = _joined(found, place, _is_alternative)
    return [f"{each.text} {each.word}" if with_unit else each.text for each in chosen]


def results(expression: str) -> list[str]:
    """What it comes to: the right side of each equation. A sum that is left undone, such as 47+38, is no result."""
    found = []
    for item in split(expression.removesuffix("\\\\"), r",\s|\s(?:and|or)\s"):
        result = bare(split(item, _EQUALS)[-1])
        result = re.sub(r"^[(\[]([^,()\[\]]*)[)\]]$", r"\1", result)
        if _ARITHMETIC.fullmatch(result) and not is_number(result):
            return []
        found.append(result)
    return found


def _expressions(text: str) -> list[_Expression]:
    """Those that hold a digit, a command or math delimiters."""
    found, previous_end = [], 0
    for start, end in _between_prose(text):
        piece = _trimmed(text[start:end])
        if re.search(rf"\d|\\[a-z]|{OPEN}", piece):
            start = text.index(piece, start)
            word = _NEXT_WORD.match(text, end)
            found.append(_Expression(bare(piece), text[previous_end:start], word[0] if word else ""))
            previous_end = start + len(piece)
    return found


def _between_prose(text: str) -> list[tuple[int, int]]:
    """The start and end of each stretch that holds no prose. Nothing in braces or math delimiters is prose."""
    stretches, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token["opens"]:
            depth += 1
        elif token["closes"] and depth:
            depth -= 1
        elif depth == 0 and (token["prose"] or token["closes"]):
            stretches.append((start, token.start()))
            start = token.end()
    return [*stretches, (start, len(text))]


def _trimmed(piece: str) -> str:
    """Without Markdown's emphasis, a remark in brackets, or a bracket that belongs to the prose."""
    piece = re.sub(r"^([*_'])(.+)\1$", r"\2", piece.strip())
    piece = re.sub(rf"(?<=[\d%{CLOSE}])\s\([\d\s.,+*/=x×$%-]+\)$|^[)\]]|[(\[]$", "", piece).strip()
    unclosed = piece.count("(") + piece.count("[") - piece.count(")") - piece.count("]")
    if unclosed > 0:
        return piece.removeprefix("(")
    return piece.removesuffix(")") if unclosed < 0 else piece


def _end_of_working(found: list[_Expression]) -> int:
    """The first expression, unless its sentence goes on to an equation, as "5 cats + 3 cats = 8 cats" does."""
    chosen = 0
    for place in range(1, len(found)):
        if _ASIDE.search(found[place].before):
            break
        if "=" in found[place].text:
            chosen = place
    return chosen


def _joined(found: list[_Expression], place: int, joins: Callable[..., bool]) -> list[_Expression]:
    """The expression at this place, with the run of its neighbours that `joins` links to it."""
    first = last = place
    while first > 0 and joins(found[first - 1], found[first]):
        first -= 1
    while last + 1 < len(found) and joins(found[last], found[last + 1]):
        last += 1
    return found[first : last + 1]


def _is_alternative(one: _Expression, other: _Expression) -> bool:
    between = other.before.lstrip().removeprefix(other.word)  # "12 cm or 13 cm"
    return bool(_OR.fullmatch(between))


def _is_listed(one: _Expression, other: _Expression) -> bool:
    """Steps of working, such as "3+4=7, 7*2=14", are no list. "x=2, x=5" is one."""
    same_subject = one.text.rpartition("=")[0].strip() == other.text.rpartition("=")[0].strip()
    return _is_alternative(one, other) or (same_subject and bool(_COMMA.fullmatch(other.before)))
