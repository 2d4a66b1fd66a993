"""The text model of Qwen3.5. Three layers in four are Gated DeltaNets (Yang et al. 2024), a kind of linear attention.

Softmax attention keeps every key and value. Here each head keeps one matrix S, which maps keys to values. For each
token, S fades a little, and is then corrected so that the token's key gives more nearly its value (the delta rule):

    S <- a S                        a in (0, 1) is the decay
    S <- S + b k (v - S^T k)^T      b in (0, 1) is how strongly the token writes
    output = S^T q
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorl.families import rope
from nanorl.families.family import EVERY_FAST_PATH, Config, Family
from nanorl.families.layers import OffsetNorm, replace_norms
from nanorl.families.recurrence import CHUNK, Recurrence, ShortConvolution
from nanorl.model import Attend, Attention, Block, Norm, Transformer, precise, rotate


class DeltaRule(Recurrence):
    def __init__(self, heads: int, key_dim: int, value_dim: int) -> None:
        super().__init__()
        self.state_shape = (heads, key_dim, value_dim)
        self.kept = heads * (4 * key_dim + 4 * value_dim + 5 * CHUNK + key_dim * value_dim // CHUNK)

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """The three equations, arranged so that the large S is read only once before it is changed."""
        q, k, v, log_a, b = inputs
        a = log_a.exp()
        for_q, for_k = (torch.stack([q, k], dim=2) @ state).unbind(2)  # [rows, heads, value_dim] each
        written = b * (v - a * for_k)
        state.mul_(a[..., None]).addcmul_(k[..., None], written[:, :, None])
        return a * for_q + (q * k).sum(-1, keepdim=True) * written

    def scan(self, state: Tensor, length: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Matrix products in place of a loop. With A[t] = a[1] ... a[t], and u[t] for what token t writes:

            S[t] = A[t] S + sum over j <= t of (A[t] / A[j]) k[j] u[j]^T
            u[t] = b[t] (v[t] - A[t] S^T k[t] - sum over j < t of (A[t] / A[j]) (k[t] . k[j]) u[j])

        The second line is a triangular system of linear equations for u.
        """
        q, k, v, log_a, b = inputs
        is_real = (torch.arange(q.shape[2], device=q.device) < length[:, None])[:, None, :, None]
        log_a, b = log_a * is_real, b * is_real  # padding neither fades S nor writes to it
        # Each ratio is the sum of its own logs. A difference of two long sums would lose a small one to rounding.
        ratio = log_a.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2).exp().tril()  # A[t] / A[j], for j <= t
        fade = log_a.cumsum(2).exp()  # A[t]
        wanted = b * (v - fade * (k @ state))
        written = torch.linalg.solve_triangular(b * ratio * (k @ k.mT), wanted, upper=False, unitriangular=True)
        out = fade * (q @ state) + (ratio * (q @ k.mT)) @ written
        return out, fade[:, :, -1:] * state + (ratio[:, :, -1, :, None] * k).mT @ written


class DeltaNet(nn.Module):
    def __init__(self, arch: "Qwen3_5") -> None:
        super().__init__()
        self.key_dim, self.heads = arch.key_dim, arch.value_heads
        self.qkv_sizes = [arch.key_heads * arch.key_dim] * 2 + [self.heads * arch.value_dim]
        self.stacked = {"into": [sum(self.qkv_sizes), self.heads * arch.value_dim, self.heads, self.heads]}
        self.into = nn.Linear(arch.width, sum(self.stacked["into"]), bias=False)
        self.convolution = ShortConvolution(sum(self.qkv_sizes), arch.taps)
        self.log_rate = nn.Parameter(torch.zeros(self.heads))
        self.time_bias = nn.Parameter(torch.ones(self.heads))
        self.rule = DeltaRule(self.heads, arch.key_dim, arch.value_dim)
        self.head_norm = Norm(arch.value_dim, arch)
        self.back = nn.Linear(self.heads * arch.value_dim, arch.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        qkv, gate, strength, time = self.into(x).split(self.stacked["into"], dim=-1)
        q, k, v = precise(F.silu(self.convolution(attend, qkv[:, None])[:, 0])).split(self.qkv_sizes, dim=-1)
        q, k = self._unit_heads(q) * self.key_dim**-0.5, self._unit_heads(k)
        log_a = -precise(self.log_rate).exp() * F.softplus(precise(time) + self.time_bias)  # as in Mamba 2
        b = precise(strength).sigmoid()
        out = self.rule(attend, q, k, v.unflatten(1, (self.heads, -1)), log_a[..., None], b[..., None])
        return self.back(self.head_norm(out).flatten(1) * F.silu(gate))

    def _unit_heads(self, x: Tensor) -> Tensor:  # -> [tokens, heads, key_dim]
        """Keys of length 1 keep S from growing. Several value heads may share a query and a key."""
        x = x.unflatten(1, (-1, self.key_dim))
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x[:, :, None].expand(-1, -1, self.heads // x.shape[1], -1).flatten(1, 2)


class GatedAttention(Attention):
    """Qiu et al. 2025. Each head's output is multiplied by a sigmoid gate, which is stored beside its query."""

    def __init__(self, arch: "Qwen3_5", layer: int) -> None:
        super().__init__(arch, layer)
        self.heads[0] *= 2
        self.stacked["qkv"][0] *= 2
        self.qkv = nn.Linear(arch.width, sum(self.stacked["qkv"]), bias=arch.qkv_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        q_and_gate, k, v = self.qkv(x).view(len(x), sum(self.heads), -1).split(self.heads, dim=1)
        q, gate = q_and_gate.unflatten(1, (-1, 2)).unbind(2)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return self.out((attend(self.layer, q, k, v) * gate.sigmoid()).flatten(1))


@dataclass(frozen=True, kw_only=True)
class Qwen3_5(Family):
    their_class = "Qwen3_5ForCausalLM"
    their_classifier = "Qwen3_5TextForSequenceClassification"
    defaults = {"head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 32_768}
    fast_paths = EVERY_FAST_PATH
    known_types = ("full_attention", "linear_attention")
    names = {
        **Family.names,
        "attention.into": "linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.in_proj_b linear_attn.in_proj_a",
        "attention.convolution": "linear_attn.conv1d",
        "attention.log_rate": "linear_attn.A_log",
        "attention.time_bias": "linear_attn.dt_bias",
        "attention.head_norm": "linear_attn.norm",
        "attention.back": "linear_attn.out_proj",
    }
    other_prefixes = (("model.", "model.language_model."),)

    linear: tuple[bool, ...]  # for each layer, whether it is a DeltaNet
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        """Its RoPE has three axes for images. In a text they are all the position, so it is the usual RoPE."""
        return super().read(config) | {
            "qk_norm": True,
            "rope_share": (config | rope.settings_in(config)).get("partial_rotary_factor", 0.25),
            "linear": tuple(kind == "linear_attention" for kind in cls.layer_types(config)),
            "key_heads": config.get("linear_num_key_heads", 16),
            "value_heads": config.get("linear_num_value_heads", 32),
            "key_dim": config.get("linear_key_head_dim", 128),
            "value_dim": config.get("linear_value_head_dim", 128),
            "taps": config.get("linear_conv_kernel_dim", 4),
        }

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        return "linear_attention" if (layer + 1) % config.get("full_attention_interval", 4) else "full_attention"

    def block(self, plain: Any, layer: int) -> Block:
        if not self.linear[layer]:
            plain.attention = GatedAttention(self, layer)
        replace_norms(plain, OffsetNorm, self)
        if self.linear[layer]:  # its own norm is the plain one
            plain.attention = DeltaNet(self)
        return plain

    def change_layers(self, model: Transformer) -> None:
        super().change_layers(model)
        model.norm = OffsetNorm(self.width, self)
