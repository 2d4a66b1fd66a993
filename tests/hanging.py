"""Rewards that add nothing, and that hang in step 4 on the rank that HANGING_RANK names. And a way to stop them."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path


def signal_once_it_hangs(command, number, rank="0"):
    """Returns the status and the standard error. The timeout is the check against a hang."""
    environment, root = os.environ | {"HANGING_RANK": rank}, Path(__file__).parent.parent
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, cwd=root, stdout=pipe, stderr=pipe, text=True) as job:
        try:
            assert "hanging\n" in job.stdout, job.stderr.read()
            job.send_signal(number)
            said = job.communicate(timeout=50)[1]
        finally:
            job.kill()
    return job.returncode, said


def _is_time(trainer_state):
    if trainer_state.global_step != 3 or os.environ.get("HANGING_RANK") != os.environ.get("RANK", "0"):
        return False
    sys.stdout.write("hanging\n")
    sys.stdout.flush()
    return True


def sleeps(completions, trainer_state):
    if _is_time(trainer_state):
        time.sleep(100)
    return [0.0] * len(completions)


def backtracks(completions, trainer_state):
    if _is_time(trainer_state):
        re.fullmatch("(a+)+b", "a" * 34)  # no other thread runs meanwhile
    return [0.0] * len(completions)


def gives_up_with_zero(completions, trainer_state):
    if _is_time(trainer_state):
        with contextlib.suppress(BaseException):
            time.sleep(100)
    return [0.0] * len(completions)


def swallows_everything(completions, trainer_state):
    deadline = time.monotonic() + (100 if _is_time(trainer_state) else 0)
    while time.monotonic() < deadline:
        with contextlib.suppress(BaseException):
            time.sleep(100)
    return [0.0] * len(completions)


async def awaits(completions, trainer_state):
    if _is_time(trainer_state):
        await asyncio.sleep(100)
    return [0.0] * len(completions)


def waits_for_workers(completions, trainer_state):
    if _is_time(trainer_state):
        with ProcessPoolExecutor(1) as processes, ThreadPoolExecutor(1) as threads:
            processes.submit(time.sleep, 100)
            threads.submit(time.sleep, 100).result()
    return [0.0] * len(completions)
