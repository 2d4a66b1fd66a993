"""A fast path that needs more than plain PyTorch first checks itself against it, and falls back with one warning."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nanorl.support.console import warn

SMALL_WIDTH = 256  # in a model narrower than this, launching the work costs more than doing it
SHORT_ROW = 128  # tokens. Up to this length, such a model loses little to padding.
failed: set[str] = set()


def has_triton(device: torch.device) -> bool:
    """Whether to try the kernels. Triton's interpreter runs them on a CPU, slowly, for tests."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def waves(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An input for a check: numbers from -1 to 1 without a simple pattern. Random ones would move the user's seed."""
    return torch.arange(math.prod(shape), device=device, dtype=torch.float32).pow(1.5).sin().view(shape).to(dtype)


@contextmanager
def with_gradients() -> Iterator[None]:
    """A check's first use may be anywhere: in the sampler's inference mode, or in a block that is checkpointed."""
    own_tensors = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), own_tensors:
        yield


@contextmanager
def falling_back(name: str, advice: str = "") -> Iterator[None]:
    """An error in the block becomes a warning, and the code after the block runs."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package or compiler, old hardware or a wrong result: all have one remedy
        reason = str(error).strip().partition("\n")[0]
        warn(f"{name} are not usable here ({type(error).__name__}: {reason}). Using plain PyTorch. {advice}".strip())
        failed.add(name)
