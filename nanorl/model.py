"""A decoder-only transformer, as in Llama and Qwen3. Each file in families/ holds what another family changes.

Every layer but attention treats each token on its own, so the model reads a flat list of tokens, with no
batch axis and no padding. Who may look at whom is up to the caller's `attend`: packing.py has the one
for training, and sampler.py the one with a KV cache.

Matrix products run in the dtype of the weights. The residual stream, the norms and the rotations are
at least float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Attend = Callable[..., Tensor]  # (layer, q, k, v) -> [tokens, heads, head_dim]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int  # several query heads may share one key and value head
    head_dim: int
    mlp_width: int
    context: int = 2048  # the longest text that the model was built for
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_share: float = 1.0  # the part of each head that is rotated
    rope_scaling: Callable[[Tensor], Tensor] | None = None  # it slows the rotations down, for longer texts
    tied: bool = False  # the embedding doubles as the output matrix
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # Qwen3
    scalar_head: bool = False  # one number per token in place of logits: a critic or a reward model
    score_shift: float = 0.0  # taken off that number

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        angles = rope_angles(positions, self, dtype)
        return angles.cos(), angles.sin()

    def change_layers(self, model: "Transformer") -> None:
        """A family puts its own layers into the new model here."""


def precise(x: Tensor) -> Tensor:
    """At least float32. Float64 stays float64, which the identity tests rely on."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rope_angles(positions: Tensor, arch: Architecture, dtype: torch.dtype) -> Tensor:
    """RoPE (Su et al. 2021): pair i of a head's features turns by position * theta^(-2i / dims)."""
    dims = int(arch.head_dim * arch.rope_share)
    frequency = 1 / arch.rope_theta ** (torch.arange(0, dims, 2, device=positions.device, dtype=dtype) / dims)
    if arch.rope_scaling:
        frequency = arch.rope_scaling(frequency)
    return positions[:, None, None] * frequency  # [tokens, 1, dims / 2]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # x: [tokens, heads, head_dim]
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, size: int, arch: Architecture) -> None:
        super().__init__()
        self.eps = arch.norm_eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        x = F.rms_norm(precise(x), self.weight.shape, precise(self.weight), self.eps)
        return x.to(self.weight.dtype)  # ready for the matrix product that follows


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.heads = [arch.heads, arch.kv_heads, arch.kv_heads]
        self.stacked = {"qkv": [heads * arch.head_dim for heads in self.heads]}  # three matrices in one product
        self.qkv = nn.Linear(arch.width, sum(self.heads) * arch.head_dim, bias=arch.qkv_bias)
        self.q_norm = Norm(arch.head_dim, arch) if arch.qk_norm else nn.Identity()
        self.k_norm = Norm(arch.head_dim, arch) if arch.qk_norm else nn.Identity()
        self.out = nn.Linear(arch.heads * arch.head_dim, arch.width, bias=arch.out_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), sum(self.heads), -1).split(self.heads, dim=1)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return self.out(attend(self.layer, q, k, v).flatten(1))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.stacked = {"up": [arch.mlp_width, arch.mlp_width]}
        self.up = nn.Linear(arch.width, 2 * arch.mlp_width, bias=arch.mlp_bias)
        self.down = nn.Linear(arch.mlp_width, arch.width, bias=arch.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.attention_norm = Norm(arch.width, arch)
        self.attention = Attention(arch, layer)
        self.mlp_norm = Norm(arch.width, arch)
        self.mlp = MLP(arch)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, attend)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = nn.Embedding(arch.vocab, arch.width)
        self.position_embedding: nn.Module | None = None  # GPT-2 has this in place of RoPE
        self.blocks = nn.ModuleList(Block(arch, layer) for layer in range(arch.layers))
        self.norm = Norm(arch.width, arch)
        outputs = 1 if arch.scalar_head else arch.vocab
        self.head = None if arch.tied else nn.Linear(arch.width, outputs, bias=False)
        arch.change_layers(self)

    def forward(
        self,
        tokens: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]: each token's place in its own text
        attend: Attend,
        read: Callable[[Tensor, Tensor], Any] = F.linear,
    ) -> Any:
        """The logits, [tokens, vocab].

        The full logits are large, so a caller may pass its own `read(hidden, output_matrix)` function that
        computes only what it needs.
        """
        x = precise(self.embedding(tokens))  # [tokens, width]
        if self.position_embedding:
            x = x + self.position_embedding(positions)
        cos, sin = self.arch.rotation(positions, x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin, attend)
        return read(self.norm(x), (self.head or self.embedding).weight)
