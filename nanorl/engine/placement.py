"""Putting a model's weights where they are needed: whole on one device, sharded over ranks, or offloaded."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanorl.engine import fused_layers, parallel
from nanorl.lora import LoRA, LoRALinear, add_adapters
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
    lora: LoRA | None = None,
) -> Transformer:
    """A model filled one tensor at a time, so that no rank ever holds more than its piece and one tensor."""
    with torch.device("meta"):
        model = Transformer(arch).to(dtype)
    if fused_layers.applies_to(arch):
        fused_layers.fuse(model)
    if lora:
        add_adapters(model, lora)
    adapters = {name: parameter.clone() for name, parameter in model.named_parameters() if not parameter.is_meta}
    if sharded or offload:
        parallel.shard(model, device, compute_dtype or dtype, offload)
    model.to_empty(device="cpu" if offload else device)
    if list(model.buffers()):  # only an edited model.py has any. No file holds them, so they must be computed.
        for name, buffer in Transformer(arch).named_buffers():
            model.get_buffer(name).copy_(buffer)
    for name, parameter in model.named_parameters():
        value = adapters[name] if name in adapters else weights(name)
        parallel.piece(parameter).copy_(value.detach()[parallel.piece_rows(parameter)])
    return model


def whole_weight(model: Transformer, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One of model.py's parameters, gathered from all ranks, and with its adapter merged in if it has one."""
    weight = parallel.whole(model.get_parameter(name), dtype, device)
    layer = model.get_submodule(name.rpartition(".")[0])
    if not (isinstance(layer, LoRALinear) and name.endswith(".weight")):
        return weight
    a, b = (parallel.whole(factor, factor.dtype, device) for factor in (layer.lora_a, layer.lora_b))
    return layer.merged(weight, a, b).to(dtype)


def keeps_merged_copy(device_type: str, weight_bytes: float) -> bool:
    """With LoRA, a new copy for each batch needs new CUDA graphs. But the update needs the memory of a large one."""
    return device_type == "cuda" and weight_bytes <= 3e9


def has_adapters(model: Transformer) -> bool:
    return any(isinstance(layer, LoRALinear) for layer in model.modules())


def recompute_activations(model: Transformer) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
