"""CUDA graphs. Python takes longer to launch a decode step's kernels than a GPU takes to run them.

So we record the step once for each number of rows, and then replay the recording. A recording holds the addresses of
the weights. An update changes the weights in place, so a model's recordings serve for the whole run.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.engine import self_check
from nanorl.model import Transformer

RUN_AHEAD = 16  # decode steps between two looks at a GPU's results
_NAME = "CUDA graphs"
_Function = Callable[..., Any]
# Threads that sample from one model share its graphs' inputs and outputs. And torch records one graph at a time.
_lock = threading.Lock()


class Recordings:
    """One model's graphs. None of this refers to the model, so it is freed with the model."""

    def __init__(self, made_with: Hashable, states: Sequence[Tensor] = ()) -> None:
        self.states = states  # of recurrences, which a step changes in place
        self.made_with = made_with
        self.replays: dict[Hashable, _Function | None] = {}
        self.pool: Any = None  # the memory that they share

    def replay(self, step: _Function, settings: Hashable, *inputs: Tensor) -> Any:
        """`step(*inputs)`. Besides those, the step may depend only on the model and the `settings`."""
        key = (settings, *(x.shape for x in inputs))
        with _lock:
            if key not in self.replays:
                self.replays[key] = record(step, inputs, self)
            return (self.replays[key] or step)(*inputs)


_recordings: weakref.WeakKeyDictionary[Transformer, Recordings] = weakref.WeakKeyDictionary()


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def recordings_of(model: Transformer, states: Sequence[Tensor] = ()) -> Recordings:
    if states:  # a graph holds their addresses too, so it serves only one cache
        return Recordings(None, states)
    weights = tuple((weight.data_ptr(), weight.dtype) for weight in model.parameters())
    adapters = tuple(getattr(layer, "enabled", None) for layer in model.modules())
    with _lock:
        if model not in _recordings or _recordings[model].made_with != (weights, adapters):
            _recordings[model] = Recordings((weights, adapters))
        return _recordings[model]


def padded(x: Tensor) -> Tensor:  # [rows, ...]
    """A recording has fixed shapes, so we round the rows up. The extra rows are zeros, and use the spare page."""
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, round_up(len(x)) - len(x)))


def round_up(size: int) -> int:
    """To one of 16, 24, 32, 48, 64, 96 ... Finer steps need more recordings, and save about 2% on an H100."""
    unit = 1 << max(size, 16).bit_length() - 2
    return max(16, -(-size // unit) * unit)


def record(step: _Function, example: Sequence[Tensor], recordings: Recordings) -> _Function | None:
    """A decode step may be repeated: it writes the same keys and values to the same places. States are put back."""
    if _NAME in self_check.failed:
        return None
    inputs = [x.clone() for x in example]
    graph = torch.cuda.CUDAGraph()
    recordings.pool = recordings.pool or torch.cuda.graph_pool_handle()
    with _undone(recordings.states):  # this also lets Triton compile and CUDA's libraries start, outside the recording
        expected = step(*inputs)[1]

    def replay(*given: Tensor) -> Any:
        for place, x in zip(inputs, given, strict=True):
            place.copy_(x)
        graph.replay()
        return [x.clone() for x in outputs]  # the next replay overwrites them

    # A failed recording leaves its own stream on, so the current one is put back afterwards.
    with self_check.falling_back(_NAME), torch.cuda.StreamContext(torch.cuda.current_stream()):
        # NCCL has threads of its own, which must not count as errors.
        with torch.cuda.graph(graph, pool=recordings.pool, capture_error_mode="thread_local"):
            # Graphs would share one cuBLAS workspace, and freeing any of them frees it. So each gets its own.
            torch._C._cuda_clearCublasWorkspaces()
            outputs = step(*inputs)
            torch._C._cuda_clearCublasWorkspaces()
        # Not every row: a GPU adds up in no fixed order, and a number near an edge may land on the next token.
        with _undone(recordings.states):
            agreeing = replay(*example)[1].isclose(expected, atol=0.05, equal_nan=True)
        assert (~agreeing).sum() <= len(agreeing) // 8, "a replay gave other log-probs"
        return replay
    # After a failed recording, torch 2.11 frees no memory until we end it. Random numbers need one that succeeds.
    with suppress(RuntimeError), torch.cuda.StreamContext(torch.cuda.current_stream()):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), recordings.pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            inputs[0].clone()
    return None


@contextmanager
def _undone(states: Sequence[Tensor]) -> Iterator[None]:
    before = [state.clone() for state in states]
    try:
        yield
    finally:
        for state, value in zip(states, before, strict=True):
            state.copy_(value)
