"""Putting a model's weights where they are needed: whole on one device, sharded over ranks, or offloaded."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanorl.engine import parallel
from nanorl.model import Architecture, Transformer

Weights = Callable[[str], Tensor]  # a parameter's name -> its value


def build(
    arch: Architecture,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    *,
    sharded: bool = False,
    offload: bool = False,
    compute_dtype: torch.dtype | None = None,
) -> Transformer:
    """A model filled one tensor at a time, so that no rank ever holds more than its piece and one tensor."""
    with torch.device("meta"):
        model = Transformer(arch).to(dtype)
    if sharded or offload:
        parallel.shard(model, device, compute_dtype or dtype, offload)
    model.to_empty(device="cpu" if offload else device)
    for name, parameter in model.named_parameters():
        parallel.piece(parameter).copy_(weights(name).detach()[parallel.piece_rows(parameter)])
    return model


def recompute_activations(model: Transformer) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
