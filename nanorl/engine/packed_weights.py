"""Faster decoding on a CPU, with oneDNN.

A CPU rearranges a matrix for every product. With few rows, that takes as long as the product itself.
So we rearrange (pack) each matrix once, and use that copy for all the tokens of a batch.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.engine.edits import is_edited, is_plain
from nanorl.engine.experts import GroupedMatrices
from nanorl.engine.self_check import SMALL_WIDTH, falling_back
from nanorl.families.family import allows
from nanorl.model import Architecture, Transformer

_MAX_PACKED_BYTES = 3e9  # a second copy of a larger model might not fit in a laptop


def packs(arch: Architecture, weight_bytes: float) -> bool:
    return allows(arch, "packed weights") and arch.width >= SMALL_WIDTH and weight_bytes <= _MAX_PACKED_BYTES


def for_few_rows(model: Transformer) -> Callable[..., Any]:
    """The model as it is now, for decoding. On a CPU, that is a copy with packed matrices."""
    output = (model.head or model.embedding).weight
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    if not (output.is_cpu and packs(model.arch, weight_bytes) and packing_works(output.dtype)):
        return model
    if is_edited("model"):  # it may now use its matrices in other ways
        return model
    # deepcopy takes these objects as already copied. So the copy shares the norms, and gets packed linear layers.
    substitutes: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.blocks.modules():
        if isinstance(module, nn.Linear) and is_plain(module, nn.Linear):
            substitutes[id(module)] = PackedLinear(module.weight, module.bias)
        elif is_plain(module, GroupedMatrices):
            substitutes[id(module)] = PackedMatrices(module.get_parameter("weight"))
    head = PackedLinear(output)
    return functools.partial(copy.deepcopy(model, substitutes), read=lambda hidden, _: head(hidden))


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class PackedMatrices(nn.Module):
    def __init__(self, weight: Tensor) -> None:  # [experts, outputs, inputs]
        super().__init__()
        self.experts = [PackedLinear(matrix) for matrix in weight]

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        shares = x.tensor_split(ends[:-1].tolist())
        return torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True) if len(share)])


@functools.cache
def packing_works(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    if dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        with falling_back("packed weights"):
            weight = torch.arange(70 * 96, device="cpu").sin().view(70, 96).to(dtype)
            x, bias = weight[:3], weight[:, 0].clone()
            torch.testing.assert_close(PackedLinear(weight, bias)(x), F.linear(x, weight, bias), atol=1e-2, rtol=1e-2)
            return True
    return False
