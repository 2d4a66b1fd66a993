"""What the speed benchmarks share. Each side has a process of its own, for its peak memory, and they take turns."""

import argparse
import cProfile
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import nanorl
from nanorl.data.settings import TaskSettings
from nanorl.run import hardware
from nanorl.tasks.loading import load_split

MODEL, PROMPTS, GROUP, NEW_TOKENS, KL = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 8, 128, 0.001
CPU, _MARK = torch.device("cpu"), "turn: "
DTYPE = torch.bfloat16 if hardware.fast_at_bf16(CPU) else torch.float32  # the faster one here, for every side
# glibc otherwise hands every large tensor back to the system, and a peer would pay for the page faults.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def flags(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="GSM8K's folder; without it, it is downloaded")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed turns for each side")
    parser.add_argument("--json", action="store_true", help="end with one JSON object")
    parser.add_argument("--small", action="store_true", help="only check that it runs: the figures mean nothing")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    return parser


def timed_steps(config: nanorl.Config, before: Callable[[], None], after: Callable[[nanorl.Run], None]) -> None:
    """The loop of train.py without its evaluations and checkpoints, which TRL's side does not have either."""
    with nanorl.Run(config) as run, mock.patch.object(run, "evaluate"):
        for step in run.steps():
            before()
            run.trainer.set_lr(nanorl.lr_factor(step, config))
            batch = run.source.collect(run.trainer.sampling_model())
            run.log(batch, run.trainer.step(batch))
            after(run)


def varied(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """A reward that differs within every group, so that neither side can skip a row."""
    return [float(row % GROUP) for row in range(len(completion_ids))]


def questions(data: str | None) -> list[Any]:
    return [problem.prompt for problem in load_split("gsm8k", data, None, TaskSettings()).train]


class Turn:
    """In a side's process: wait to be told, and report afterwards. A warm-up is part of its first turn, untimed."""

    def __init__(self, warm_up: bool = False, profile: str | None = None) -> None:
        """`profile` names a file for cProfile's figures of the timed turns."""
        self.warm_up, self.told, self.memory_before = warm_up, False, 0
        self.profile, self.profiler = profile, cProfile.Profile()

    def wait(self) -> None:
        """Call this before untimed work, which would otherwise slow the other side's turn."""
        if not self.told and not sys.stdin.readline():
            os._exit(0)
        self.told = True

    def begin(self) -> None:
        self.wait()
        if self.profile and not self.warm_up:
            self.profiler.enable()
        self.began = time.perf_counter()

    def end(self, tokens: int, untimed: Callable[[], dict[str, Any]] = dict) -> None:
        """`untimed` gives more figures for the report."""
        seconds, peak = time.perf_counter() - self.began, (hardware.peak_memory(CPU) or 0) - self.memory_before
        if self.profile:
            self.profiler.dump_stats(self.profile)  # this also stops it
        if not self.warm_up:
            print(
                "\n" + _MARK + json.dumps({"seconds": seconds, "tokens": tokens, "peak": peak} | untimed()), flush=True
            )
        self.told, self.warm_up = self.warm_up, False

    def repeat(self, work: Callable[[], int]) -> None:
        while True:
            self.begin()
            self.end(work())


Environments = Mapping[str, Mapping[str, str]]  # for each side, its extra environment variables


@contextmanager
def processes(environments: Environments | None = None) -> Iterator[Callable[[str], dict[str, Any]]]:
    """Gives a function that lets one side take a turn. At its first, this script is run again with `--side`."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        log, running = Path(scratch, "errors"), {}
        errors = stack.enter_context(log.open("w"))

        def take_turn(side: str) -> dict[str, Any]:
            if side not in running:
                env = {**os.environ, **(environments or {}).get(side, {}), "TMPDIR": scratch}
                command, pipe = [sys.executable, *sys.argv, "--side", side], subprocess.PIPE
                started = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=env)
                running[side] = stack.enter_context(started)
            process = running[side]
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(_MARK):
                    return json.loads(line.removeprefix(_MARK))
            sys.exit(f"error: {side} stopped.\n{log.read_text(errors='replace')[-2000:]}")

        yield take_turn


def take_turns(
    sides: Sequence[str], rounds: int, environments: Environments | None = None
) -> dict[str, dict[str, float]]:
    """Prints a table, and returns each side's medians."""
    turns: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    with processes(environments) as take_turn:
        for side in [*sides] * rounds:
            turns[side].append(take_turn(side))
            print(f"{side}: {turns[side][-1]['seconds']:.1f} s", file=sys.stderr)

    figures = {}
    print("\n| | Seconds, median (range) | Tokens | Tokens a second | Peak memory |\n|---|---|---|---|---|")
    for side, rows in turns.items():
        seconds, tokens = [row["seconds"] for row in rows], statistics.median(row["tokens"] for row in rows)
        rate, peak = statistics.median(row["tokens"] / row["seconds"] for row in rows), rows[-1]["peak"] / 1e9
        figures[side] = {"seconds": statistics.median(seconds), "tokens": tokens, "rate": rate, "peak_memory_gb": peak}
        figures[side] |= {"fastest": min(seconds), "slowest": max(seconds)}
        print(f"| {side} | {spread(seconds)} | {tokens:,.0f} | {rate:,.0f} | {peak:.2f} GB |", flush=True)
    return figures


def spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.1f}" + (f" ({min(seconds):.1f} to {max(seconds):.1f})" * (len(seconds) > 1))


def conclude(words: str, figures: Mapping[str, Any], as_json: bool, dtype: torch.dtype = DTYPE) -> None:
    print(f"\n{words}, in {dtype}.")
    if as_json:
        print(json.dumps(figures))
