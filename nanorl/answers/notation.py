"""Read one answer as people write it: its value, and the unit, variable or list around that value.

Only what changes the look of an answer is taken off, and a space takes its place, so that no two digits are joined.
Every other command stays in the value. A value is a number only if the whole of it is one.
"""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

# `normalise` leaves these marks: two for every kind of math delimiter, and a kind of space for where \text begins.
OPEN, CLOSE, TEXT = "⟦", "⟧", "\N{NO-BREAK SPACE}"
# Words that change the value beside them, and the usual products of variables. They are neither prose nor units.
MATHS_WORD = (
    r"(?:(?i:hundred|thousand|million|billion|trillion)s?|squared|cubed|factorial|pi|sqrt|(?:sin|cos|tan)h?|log|ln|mod"
    r"|abc?|[ab]c|[a-d]x|[x-z]{2,3})(?![a-zA-Z])"
)

_DELIMITED = re.compile(
    r"\$\$(.{1,2000}?)\$\$"
    r"|(?<!\\)\\[(\[]((?:\\[^()\[\]]|[^\\]){1,2000})\\[)\]]"
    r"|\\begin\{(?:align|equation)\*?\}(.{1,2000}?)\\end\{(?:align|equation)\*?\}"
    r"|(?<!\\)\$(?!\s|[\d.,]+ [a-z]{3})((?:\\.|[^$\\\n]){1,2000})(?<!\s)\$(?!\d)",  # but not "$5 and $6"
    re.DOTALL,
)
_ARGUMENT = r"\s*(?:\{([^{}]*)\}|(\w|\\[a-zA-Z]++))"
_SPELLINGS = [  # (a pattern, its one spelling), in this order
    (r"\\(?:[hv]?phantom|hspace\*?)\{(?:[^{}]|\{[^{}]*\})*\}", " "),
    (r"(?<=\d)(?:,\\!\s*|\{,\})(?=\d)", ","),
    (r"(?<!\\)\\[,;:! ]|[~\u00a0\u2009\u202f]|&(?=\s*=)|\\(?:begin|end)\{aligned\}", " "),
    (r"\\(?:q?quad|displaystyle|left|right|[bB]igg?[lr]?|rm|bf|therefore)(?![a-zA-Z])", " "),
    (r"\\(?:mathbf|boldsymbol)\s*\{([^{}]*)\}", r" \1"),
    (r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox)\s*\{\s*+([^{}]*)\}", rf"{TEXT}\1"),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (rf"\\(frac|binom){_ARGUMENT}", r"\\\1{\2\3}"),
    (rf"(\\(?:frac|binom)\{{[^{{}}]*\}}){_ARGUMENT}", r"\1{\2\3}"),
    (r"\\sqrt\s*(\w)", r"\\sqrt{\1}"),
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))\*\*(?=[\d(]|-\d)|(?<=\d) \*\* (?=\d)", "^"),
    (r"\*\*", " "),
    (r"([\^_])\s*(\d+(?:\.\d+)?|\\circ)", r"\1{\2}"),
    (r"°|\\degree", r"^{\\circ}"),
    ("²", "^{2}"),
    ("³", "^{3}"),
    (r"√(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1}"),
    ("π", r"\\pi "),
    (r"−|(?<![\w)])–(?=\d)", "-"),
    (r"\\([$%])", r"\1"),
    (r"[ \t\r]+", " "),
]

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d{1,3}(?: \d{3})+|\d+)(?:\.(?:\d{3} )*\d+)?|\.\d+"
_NUMBER = re.compile(
    r"(?:(?P<minus>- ?[$€£¥₹]?|[$€£¥₹]-)|\+|[$€£¥₹] ?)?"
    rf"(?:(?P<decimal>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)"
    r"|(?:(?P<whole>\d+) )?(?P<top>\d+) ?/ ?(?P<bottom>\d+))"
)
_FRACTION = re.compile(r"\\frac\{ ?(-?) ?(\d+) ?\}\{ ?(\d+) ?\}$")
_LONGEST = 100  # characters of a number or a unit. Longer ones are compared as text, so that nothing is slow.

_VARIABLE = re.compile(r"([a-zA-Z](?:_\{\d+\})?)\s*=\s*")
# A short unit may touch its number. Any other word must stand in \text, or after a digit and a space.
_SHORT_UNIT = r"(?:[ckm]m|kgs?|mg|[kKMG][bB]|m[lL]|ft|in|yds?|mi|lbs?|oz|mph|min|hrs?|[ap]m|[AP]M|st|nd|rd|th)\b|[€£]"
_UNIT_WORD = rf"(?!{MATHS_WORD}|and\b|.*\b(?:or|not)\b)(?:[ap]\.m|[mgshlACFJKLMNVW]\b|[^\W\d_]{{2,30}})"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi))\s*(?:(?P<percent>%|per ?cent\b)|(?P<degree>\^\{{\\circ\}}(?:\s*[CF]\b)?|degrees?\b)"
    rf"|\^\{{\s*(?:st|nd|rd|th)\}}"
    rf"|(?P<word>{_SHORT_UNIT}|(?:(?<=\d )|(?<={TEXT})|(?<={TEXT} )){_UNIT_WORD})(?:\s*/\s*[a-z]+)?"
    rf"(?P<power>\^\{{-?[123]\}})?)"
    rf"(?:\.?\s+{_UNIT_WORD}){{0,6}}$"
)


class Reading(NamedTuple):
    """For "x = 5 cm", these are "x", 5, "cm" and "x = 5"."""

    variable: str
    value: Fraction | str
    unit: str
    maths: str


def normalise(text: str) -> str:
    """One spelling for LaTeX and Markdown that can be written in several ways. The functions below expect it."""
    text = _DELIMITED.sub(_marked, text)
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    return text


def _marked(delimited: re.Match[str]) -> str:
    inside = "".join(delimited.groups(default=""))
    return OPEN + " ".join(inside.split()) + CLOSE


def bare(text: str) -> str:
    """Without math delimiters and a full stop."""
    text = re.sub(rf"{OPEN}|(?<!\\)\\[][()]|\n", " ", text.replace(CLOSE, TEXT))
    return re.sub(" +", " ", text).strip(f"$ {TEXT}").removesuffix(".").strip(f"$ {TEXT}")


@functools.lru_cache(maxsize=256)  # the same gold is read many times
def read(text: str) -> Reading:
    text = bare(text)
    if re.search(r"\w ?[-+] ?\w", text):  # the m of "x + 2 m" is a variable
        text = re.sub(r"(?<=\d) (?=[a-zA-Z]$)", "", text)
    unit = _UNIT.search(text, max(0, len(text) - _LONGEST))
    maths = " ".join((text[: unit.start()] if unit else text).split())
    variable = _VARIABLE.match(maths)
    written = maths[variable.end() :] if variable else maths
    value: Fraction | str | None = _number(written)
    if value is None:
        value = re.sub(r"(?<!\d) | (?!\d)", "", written)
        if not re.search(r"[\\^_=]", value):  # in maths, R is not r
            value = value.casefold()
    return Reading(variable[1] if variable else "", value, _unit_name(unit) if unit else "", maths)


def _unit_name(unit: re.Match[str]) -> str:
    if unit["percent"]:
        return "%"
    if unit["degree"]:
        return "degree"
    word = (unit["word"] or "").lower().replace(".", "")
    return (word.removesuffix("s") or word) + (unit["power"] or "")


def _number(text: str) -> Fraction | None:
    spelled = _FRACTION.sub(r" \1\2/\3", text)  # after a whole number it makes a mixed one, such as 3 1/2
    number = _NUMBER.fullmatch(" ".join(spelled.split()))
    if not number or len(text) > _LONGEST:
        return None
    if number["decimal"]:
        value = Fraction(re.sub("[, ]", "", number["decimal"]))
    elif int(number["bottom"]):
        value = int(number["whole"] or 0) + Fraction(int(number["top"]), int(number["bottom"]))
    else:
        return None
    return -value if number["minus"] else value


def is_number(text: str) -> bool:
    return isinstance(read(text).value, Fraction)


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern, but not inside brackets."""
    parts, start, depth = [], 0, 0
    for found in re.finditer(rf"(?P<opens>[(\[{{])|(?P<closes>[)\]}}])|{separator}", text):
        if found["opens"]:
            depth += 1
        elif found["closes"]:
            depth = max(0, depth - 1)  # as in "B) cod"
        elif depth == 0:
            parts.append(text[start : found.start()])
            start = found.end()
    return [*parts, text[start:]]


def items(text: str) -> list[str]:
    """The items of a list such as "2, 3 and 5". Anything else is its own only item."""
    return split(bare(text), r",?\s+(?:and|or)\s|;|,(?!\d{3}\b)")  # but not the comma of 1,250
