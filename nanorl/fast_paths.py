"""The Triton kernels are used only after they have matched plain PyTorch on the device at hand."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from nanorl.console import warn

_Function = Callable[..., Any]


@functools.cache
def fused_or(forward: _Function, backward: _Function, device: torch.device) -> tuple[_Function, _Function]:
    """The fused versions of these two functions where they apply and work; otherwise the two themselves."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return forward, backward
    try:
        from nanorl.kernels import log_softmax as fused

        logits = 5 * torch.arange(3 * 5000, device=device, dtype=torch.float32).sin().view(3, 5000)
        inputs = (logits, torch.tensor([0, 17, 4999], device=device), 0.7)
        logp, entropy, log_z = forward(*inputs)
        torch.testing.assert_close(fused.softmax_forward(*inputs), (logp, entropy, log_z), atol=1e-4, rtol=1e-4)
        saved = (*inputs, entropy, log_z, logits[:, 1], logits[:, 2])
        torch.testing.assert_close(fused.softmax_backward(*saved), backward(*saved), atol=1e-4, rtol=1e-4)
    except Exception as error:  # no Triton, no compiler, an old card or a wrong result: all have one remedy
        reason = str(error).strip().partition("\n")[0]
        warn(f"the Triton kernels are not usable here ({type(error).__name__}: {reason}). Using plain PyTorch.")
        return forward, backward
    return fused.softmax_forward, fused.softmax_backward
