"""Seconds spent in each phase of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():  # a GPU works behind Python's back, so wait for it
            torch.cuda.synchronize()
        self.seconds[phase] += time.perf_counter() - start
