"""Comparing LaTeX through math-verify. It runs in a child process, because sympy cannot be interrupted."""

import functools
import json
import os
import re
import subprocess
import sys
import threading

from nanorl.support.console import UserError

_SECONDS, _LONGEST = 3, 300
# Towers of powers, large exponents and large factorials would only run into the time limit.
_EXPLOSIVE = re.compile(r"(\^|\*\*)[\s{(]*-?(\d{4}|[\d.]+[\s})]*(\^|\*\*|!))|\d{4}[\s})]*!|![\s})]*!")
# What math-verify drops or misreads: bases, primes, dots, degrees, capitals, and numbers side by side, which it adds.
_LOST = re.compile(
    r"\d_\{?\w*|['\"]|\\[lc]?dots|\^\{?(?:\\circ|\\top)|\\(?:pmod|text|mathrm)|[A-Z](?!.*=)|\d[\s{]+\d|\) ?\d|\$"
)
_CHILD = """
import dataclasses, json, logging, sys
from math_verify import LatexExtractionConfig, parse, verify
logging.disable()
# By default it takes the h of 2h for a unit, and reads a part of what it cannot read whole.
as_written = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
config = [LatexExtractionConfig(normalization_config=as_written)]
def read(text):
    return parse(f"${text}$", config, fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None)
read("x")
print(flush=True)
for line in sys.stdin:
    gold, *answer = map(read, json.loads(line))
    # Its defaults round, which would make 1e-9 equal to 2e-9, and 2^{-99} to 2^{-98}.
    exactly = {"float_rounding": 30, "numeric_precision": 1000, "timeout_seconds": None}
    print(int(bool(verify(gold, *answer, **exactly) if answer else gold)), flush=True)
"""
_turn = threading.Lock()


def equal(gold: str, answer: str) -> bool:
    if set(_LOST.findall(gold)) != set(_LOST.findall(answer)):
        return False
    return _ask(_with_products(gold), _with_products(answer))


def _with_products(text: str) -> str:
    """math-verify reads 2(3) as a mixed number, 2 + 3."""
    return re.sub(r"(?<=[\d)]) ?\(", r" \\cdot (", text)


def readable(gold: str) -> bool:
    return _ask(gold)


@functools.cache
def _child(parent: int) -> "subprocess.Popen[str]":
    """It ends when its input closes, so it does not outlive us. A forked process gets one of its own."""
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-c", _CHILD]
    child = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, start_new_session=True
    )
    if not (child.stdout and child.stdout.readline()):
        raise UserError("math-verify, which compares formulas, does not start. Run: pip install --upgrade math-verify")
    return child


@functools.lru_cache(maxsize=2**16)
def _ask(*texts: str) -> bool:
    if any(len(text) > _LONGEST or _EXPLOSIVE.search(text) for text in texts):
        return False
    with _turn:
        if _child(os.getpid()).poll() is not None:
            _child.cache_clear()
        child = _child(os.getpid())
        assert child.stdin and child.stdout
        watchdog = threading.Timer(_SECONDS, child.kill)
        watchdog.start()
        print(json.dumps(texts), file=child.stdin, flush=True)
        verdict = child.stdout.readline()
        watchdog.cancel()
        if not verdict:
            child.wait()
        return verdict.strip() == "1"
