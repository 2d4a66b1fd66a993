"""Small layers that several families have in place of model.py's."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.model import Architecture, Attend, Norm, precise


class LayerNorm(Norm):
    """Ba et al. 2016. Unlike RMSNorm, it first takes off the mean, and at the end it adds a bias."""

    def __init__(self, size: int, arch: Architecture) -> None:
        super().__init__(size, arch)
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        x = F.layer_norm(precise(x), self.weight.shape, precise(self.weight), precise(self.bias), self.eps)
        return x.to(self.weight.dtype)


class OffsetNorm(Norm):
    """RMSNorm that multiplies by 1 + w. The sum is made in float32: near 1, bf16 would round a small w away."""

    def __init__(self, size: int, arch: Architecture) -> None:
        super().__init__(size, arch)
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(precise(x), self.weight.shape, 1 + precise(self.weight), self.eps).to(self.weight.dtype)


def replace_norms(module: nn.Module, kind: Callable[[int, Architecture], Norm], arch: Architecture) -> None:
    for name, layer in list(module.named_modules()):
        if type(layer) is Norm:
            module.set_submodule(name, kind(len(layer.weight), arch))


class GeluMLP(nn.Module):
    """The MLP of the first transformers, which has no gate."""

    def __init__(self, arch: Architecture, approximate: Literal["none", "tanh"]) -> None:
        super().__init__()
        self.approximate = approximate
        self.up = nn.Linear(arch.width, arch.mlp_width)
        self.down = nn.Linear(arch.mlp_width, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate=self.approximate))


class ScaledEmbedding(nn.Embedding):
    def __init__(self, arch: Architecture, scale: float) -> None:
        super().__init__(arch.vocab, arch.width)
        self.scale = scale

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * precise(super().forward(tokens))


def with_score_scale(attend: Attend, scale: float) -> Attend:
    """softmax(scale q k^T) v. Every `attend` divides by sqrt(head_dim), so q makes up the difference."""
    return lambda layer, q, k, v: attend(layer, q * (scale * q.shape[-1] ** 0.5), k, v)
