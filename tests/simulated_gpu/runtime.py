"""The answers of `torch.cuda` for the simulated card, and switching the simulation on and off."""

import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

from tests.simulated_gpu import kernels  # before torch._dynamo, which would import Triton for its compiler

# isort: split
import torch
import torch._dynamo  # an optimizer imports it, and as it loads it must not find a card
from torch.utils import checkpoint

from nanorl.engine import self_check
from tests.simulated_gpu import graphs
from tests.simulated_gpu.rules import Calls, Operations


@contextmanager
def installed(card, interpret):
    this_thread = threading.local()
    run_thread, run_backward = threading.Thread.run, torch.autograd._engine_run_backward

    @contextmanager
    def watching():
        """PyTorch's modes hold for one thread."""
        with Operations(card) as operations, Calls(card, operations) as this_thread.calls:
            yield

    def watched_thread(thread):
        with watching():
            run_thread(thread)

    def watched_backward(*args, **kwargs):
        """A mode is off while it handles a call. But `backward` calls Python again, for our own gradients."""
        with this_thread.calls:
            return run_backward(*args, **kwargs)

    with (
        _with_new_self_checks(),
        mock.patch.multiple(torch.cuda, **_answers(card)),
        mock.patch.multiple(
            torch._C, create=True, _cuda_clearCublasWorkspaces=_nothing, _cuda_endAllocateToPool=_nothing
        ),
        mock.patch.object(threading.Thread, "run", watched_thread),
        mock.patch.object(torch.autograd, "_engine_run_backward", watched_backward),
        # Checkpointing notes devices inside a call, where all are the CPU, and compares them outside it.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {"shape": x.shape}),
        kernels.launching_on(card, interpret),
        watching(),
    ):
        yield


def _answers(card):
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: card.capability,
        "get_device_properties": lambda device=None: SimpleNamespace(name=card.name, total_memory=card.memory),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.capability >= (8, 0),
        "mem_get_info": lambda device=None: (card.memory - card.used, card.memory),
        "memory_allocated": lambda device=None: card.used,
        "memory_reserved": lambda device=None: card.used,  # freed memory goes back at once
        "max_memory_allocated": lambda device=None: card.peak,
        "memory_snapshot": lambda: [{"segment_pool_id": handle} for handle in card.pools],
        "synchronize": lambda device=None: card.wait("synchronize"),
        "CUDAGraph": type("CUDAGraph", (graphs.Graph,), {"card": card}),
        "graph": graphs.capture,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: card.thread.graph is not None,
        "StreamContext": nullcontext,
        **dict.fromkeys(["set_device", "current_stream", "empty_cache", "manual_seed_all", "_lazy_init"], _nothing),
    }


def _nothing(*args, **kwargs):
    pass


@contextmanager
def _with_new_self_checks():
    """The engine checks each fast path once for a device. But the next `cuda:0` may be another card."""

    def forget():
        for name, module in list(sys.modules.items()):
            if name.startswith("nanorl.engine."):
                for function in vars(module).values():
                    if hasattr(function, "cache_clear"):
                        function.cache_clear()

    forget()
    try:
        with mock.patch.object(self_check, "failed", set()):
            yield
    finally:
        forget()
