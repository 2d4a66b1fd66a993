"""Exact arithmetic on text that a model wrote. It is parsed here, and never reaches Python's own parser."""

import re
from decimal import Context
from fractions import Fraction

_LONGEST, _DEEPEST, _MOST_BITS = 1000, 50, 4096  # these keep every call quick
_TOKEN = re.compile(r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+|\*\*|//|\S")


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    expression: numbers with + - * / ^ and brackets, such as (2 + 3) * 1.5
    """
    text = str(expression).translate(str.maketrans("×÷−", "*/-", "$"))
    if len(text) > _LONGEST:
        raise ValueError(f"the expression is over {_LONGEST} characters")
    tokens = ["the end", *reversed(_TOKEN.findall(text))]  # the next one is last
    value = _sum(tokens, 0)
    if len(tokens) > 1:
        raise ValueError(f"unexpected {tokens[-1]}")
    if value.denominator == 1:
        return str(value)
    digits = Context(prec=12)
    return f"{digits.divide(value.numerator, value.denominator).normalize(digits):f}"


def _sum(tokens: list[str], depth: int) -> Fraction:
    value = _product(tokens, depth)
    while tokens[-1] in ("+", "-"):
        value = _bounded(value + (1 if tokens.pop() == "+" else -1) * _product(tokens, depth))
    return value


def _product(tokens: list[str], depth: int) -> Fraction:
    value = _factor(tokens, depth)
    while tokens[-1] in ("*", "/", "//"):
        sign, other = tokens.pop(), _factor(tokens, depth)
        if sign != "*" and not other:
            raise ValueError("division by zero")
        value = _bounded(value * other if sign == "*" else value / other if sign == "/" else Fraction(value // other))
    return value


def _factor(tokens: list[str], depth: int) -> Fraction:
    if depth > _DEEPEST:
        raise ValueError(f"the expression is nested over {_DEEPEST} deep")
    token = tokens.pop()
    if token in ("+", "-"):  # as in maths, -2^2 is -4
        return (1 if token == "+" else -1) * _factor(tokens, depth + 1)
    if token == "(":
        value = _sum(tokens, depth + 1)
        if tokens.pop() != ")":
            raise ValueError("a bracket is not closed")
    elif re.search("[0-9]", token):
        value = Fraction(token.replace(",", ""))
    else:
        raise ValueError(f"expected a number, not {token}")
    if tokens[-1] not in ("^", "**"):
        return value
    tokens.pop()
    power = _factor(tokens, depth + 1)
    if power.denominator != 1:
        raise ValueError("a power must be a whole number")
    if not value and power < 0:
        raise ValueError("division by zero")
    if abs(power) * (_bits(value) - 1) > _MOST_BITS or abs(power) > _MOST_BITS:
        raise ValueError("the number is too large")
    return _bounded(value ** int(power))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bounded(value: Fraction) -> Fraction:
    if _bits(value) > _MOST_BITS:
        raise ValueError("the number is too large")
    return value
