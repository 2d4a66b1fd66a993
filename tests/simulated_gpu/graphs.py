"""CUDA graphs. A capture notes each operation with the memory that it used, and a replay runs no Python of nanorl.

As on a real card, a graph holds only addresses. It keeps no tensor alive, and never notices that one was replaced.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.simulated_gpu.card import Allocation, Card, Pool, spoil, tensors_in, unwatched


@dataclass
class Pointer:
    allocation: Allocation
    dtype: torch.dtype
    layout: tuple  # the offset, the shape and the strides

    def into(self, storage):
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    card: Card  # a subclass for each card sets it

    def __init__(self):
        self.pool = None
        self.operations = []
        self.launches = 0
        self.saved = {}  # while it is captured: what memory held before an operation wrote to it

    def save(self, tensors):
        for allocation in filter(None, map(self.card.allocation, tensors)):
            if allocation not in self.saved:
                self.saved[allocation] = allocation.storage().clone()

    def undo(self):
        """A real capture computes nothing. So its inputs stay as they were, and its outputs hold no result yet."""
        while self.saved:
            allocation, content = self.saved.popitem()
            if allocation.storage() is not None:
                allocation.storage().copy_(content)
        for *_, places in self.operations:
            for place in places:
                if place.allocation.pool and place.allocation.storage() is not None:
                    spoil(place.into(place.allocation.storage()))

    def record(self, function, args, kwargs, results, is_kernel):
        self.operations.append((function, *_replaced((args, kwargs, results), Tensor, self._pointer)))
        self.launches += is_kernel

    def _pointer(self, x):
        allocation = self.card.allocation(x)
        if not allocation:
            return x.clone()  # a number from the host. It keeps the value that it had in the capture.
        return Pointer(allocation, x.dtype, (x.storage_offset(), x.shape, x.stride()))

    def replay(self):
        temporaries = {}  # what the capture allocated and freed again. On a real card, the pool still holds those.

        def follow(pointer):
            storage = temporaries.get(pointer.allocation, pointer.allocation.storage())
            if storage is None:
                raise self.card.error("an illegal memory access: a graph holds the address of freed memory")
            return pointer.into(storage)

        self.card.counts.update({"replays": 1, "launches in graphs": self.launches})
        with self.card.stream, unwatched(), torch.inference_mode():
            for function, args, kwargs, places in self.operations:
                results = function(*_replaced(args, Pointer, follow), **_replaced(kwargs, Pointer, follow))
                for place, result in zip(places, tensors_in([results]), strict=True):
                    if place.allocation.storage() is None:
                        temporaries[place.allocation] = result.untyped_storage()
                    else:
                        follow(place).copy_(result)


@contextmanager
def capture(graph, pool=None, **options):
    card, handle = graph.card, pool or object()
    card.wait("a capture")
    card.counts["captures"] += 1
    graph.pool = card.pools.setdefault(handle, Pool(handle))
    card.thread.graph = graph
    try:
        yield
    finally:
        card.thread.graph = None
        with unwatched():
            graph.undo()


def _replaced(value, kind, replace):
    """`value`, with `replace(x)` for each x of this kind in its lists and dicts."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list | tuple):
        return [_replaced(each, kind, replace) for each in value]
    if isinstance(value, dict):
        return {name: _replaced(each, kind, replace) for name, each in value.items()}
    return value
