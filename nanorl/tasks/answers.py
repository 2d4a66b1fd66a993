"""Find the answer in a response, and compare it with the gold one. Nothing here evaluates an expression."""

import re
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-)?\$?(?:(?:(?P<whole>\d+) )?(?P<top>\d+)/(?P<bottom>\d+)(?!\.?\d)"
    rf"|(?P<decimal>(?:{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?))"
)
_MARKER = re.compile(r"####|\banswer\s*:", re.IGNORECASE)
_LONGEST_NUMBER = 100  # characters; longer ones are compared as text, so that no arithmetic is slow


def is_correct(response: str, gold: str) -> bool:
    """Whether the response's final answer is `gold`.

    The answer is what stands in \\boxed{} or <answer> tags, or else after the last #### or "Answer:", or else
    the last number. Numbers are compared exactly, as fractions; anything else is compared as text.
    """
    gold = _plain(gold.rpartition("####")[2])
    expected = _whole_number(gold)
    marked = _enclosed(response)
    if marked:  # boxes that disagree are a hedge, and earn nothing
        return all(_equal(_plain(answer), gold, expected) for answer in marked)
    *before, last = _MARKER.split(response)
    answer = _plain(last.strip(" *\n").partition("\n")[0] if before else response)
    if expected is None:
        return bool(gold) and answer == gold
    if re.search(r"\d\s*\^[\s{(]*-?\d[^a-zA-Z=]*$", answer):  # it ends in a power, whose exponent is no answer
        return False
    numbers = list(_NUMBER.finditer(answer.rpartition("=")[2] if before else answer))
    return bool(numbers) and _value(numbers[0 if before else -1]) == expected


def _equal(answer: str, gold: str, expected: Fraction | None) -> bool:
    if expected is None:
        return bool(gold) and answer.replace(" ", "") == gold.replace(" ", "")
    answer = re.sub(r"^[a-zA-Z] ?= ?", "", answer)
    return _whole_number(re.sub(r"(?<=\d)(%| [a-zA-Z ]+)$", "", answer)) == expected  # without its unit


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
    return found or tagged


def _plain(text: str) -> str:
    """Take off the LaTeX and Markdown that people put around a number."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"(\d?)\\[dt]?frac\{(\d+)\}\{(\d+)\}", lambda m: f"{m[1]}{' ' * len(m[1])}{m[2]}/{m[3]}", text)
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
