"""What is on the simulated card, and the counts. A tensor is on the card if its storage is listed here."""

import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

import nanorl

MODELS = {"H100": ((9, 0), 85.0e9), "T4": ((7, 5), 15.8e9)}  # the compute capability, and the bytes
BLOCK = 512  # PyTorch rounds each allocation up to a multiple of this
LIBRARY = nanorl.__file__.removesuffix("__init__.py")


@dataclass(eq=False)
class Allocation:
    storage: weakref.ref  # it gives None once the memory is freed
    addresses: range
    pool: "Pool | None"


class Pool:
    """The memory that CUDA graphs allocate. A replay needs all of it again, so it is held while any of them lives."""

    def __init__(self, handle):
        self.handle = handle
        self.in_use = 0
        self.size = 0


class _ThisThread(threading.local):
    graph = None  # the one that it is capturing


class Card:
    def __init__(self, name, memory=None):
        self.name = f"simulated {name}"
        self.capability, usual_memory = MODELS[name]
        self.memory = int(memory or usual_memory)
        self.allocations = {}
        self.pools = weakref.WeakValueDictionary()
        self.thread = _ThisThread()
        self.stream = threading.RLock()  # threads share one stream, which runs one thing at a time
        self._outside_pools = 0
        self.peak = 0  # bytes
        self.counts = Counter()  # of "launches", "waits", "captures", "replays" and "launches in graphs"
        self.waits = Counter()  # by the line of nanorl that waited

    @property
    def used(self):
        return self._outside_pools + sum(pool.size for pool in self.pools.values())

    def allocation(self, tensor):
        """None for a tensor of the host."""
        return self.allocations.get(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else None

    def allocate(self, tensor):
        storage, graph = tensor.untyped_storage(), self.thread.graph
        key, size, pool = storage._cdata, -(-storage.nbytes() // BLOCK) * BLOCK, graph and graph.pool
        if key in self.allocations or tensor.is_meta:
            return

        def free(_):
            del self.allocations[key]
            self._take(-size, pool)

        addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        self.allocations[key] = Allocation(weakref.ref(storage, free), addresses, pool)
        self._take(size, pool)
        if self.used > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory on the {self.name}: {size:,} bytes at {caller()}")
        self.peak = max(self.peak, self.used)

    def _take(self, size, pool):
        if pool:
            pool.in_use += size
            pool.size = max(pool.size, pool.in_use)
        else:
            self._outside_pools += size

    def at_address(self, address, dtype):
        """The card's memory from this address to the end of its allocation, as a kernel would find it."""
        for allocation in list(self.allocations.values()):
            if address in allocation.addresses:
                whole = torch.empty(0, dtype=dtype).set_(allocation.storage())
                return whole[(address - allocation.addresses.start) // dtype.itemsize :]
        raise self.error("an illegal memory access: a kernel was given the address of freed memory")

    def before_writing(self, tensors):
        if self.thread.graph:
            self.thread.graph.save(tensors)

    def launch(self, function, args, kwargs, results=(), is_kernel=True):
        """Note that `function` has run on the card, and has allocated its `results`."""
        if self.thread.graph:
            self.thread.graph.record(function, args, kwargs, results, is_kernel)
        else:
            self.counts["launches"] += is_kernel

    def wait(self, reason):
        """Python needs a value, or has one to send, so it waits until the card has done all its work."""
        if self.thread.graph:
            raise self.error(f"operation not permitted when stream is capturing: {reason} waits, at {caller()}")
        self.counts["waits"] += 1
        self.waits[caller()] += 1

    def error(self, text):
        return RuntimeError(f"CUDA error on the {self.name}: {text}")


def caller():
    """The innermost line of nanorl that is running."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(LIBRARY):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(LIBRARY)}:{frame.f_lineno}" if frame else "a test"


@contextmanager
def unwatched():
    """For the simulation's own work. Here every tensor is a CPU tensor, and nothing is checked or counted."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(values):
    """Also those in nested lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def spoil(tensor):
    """Fill memory that holds no result yet, so that reading it shows."""
    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
