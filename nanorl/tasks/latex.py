"""Comparing LaTeX through math-verify. It runs in a child process, because sympy cannot be interrupted."""

import functools
import importlib.util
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
_CHILD = """
import json, logging, sys
from math_verify import LatexExtractionConfig, parse, verify
logging.disable()
def read(text):
    text = "$" + text.strip("$ ") + "$"
    return parse(text, [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)
read("x")
print(flush=True)
for line in sys.stdin:
    gold, *answer = map(read, json.loads(line))
    # Its default rounds to six places, which would make 1e-9 equal to 2e-9.
    print(int(bool(verify(gold, *answer, float_rounding=30, timeout_seconds=None) if answer else gold)), flush=True)
"""
_turn = threading.Lock()


@functools.cache
def available() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def equal(gold: str, answer: str) -> bool:
    return _ask(gold, answer)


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
        raise UserError("math-verify is installed but does not start. Run: pip install --upgrade math-verify")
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
