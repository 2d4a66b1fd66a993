"""Liquid AI's LFM2. In most layers, a gated short convolution takes the place of attention.

b, c, u = three projections of x
y = c * convolution(b * u)
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nanorl.families.family import EVERY_FAST_PATH, Config, Family
from nanorl.families.recurrence import ShortConvolution
from nanorl.model import Attend, Block


class GatedConvolution(nn.Module):
    def __init__(self, arch: "LFM2") -> None:
        super().__init__()
        self.into = nn.Linear(arch.width, 3 * arch.width, bias=arch.convolution_bias)
        self.convolution = ShortConvolution(arch.width, arch.taps, arch.convolution_bias)
        self.back = nn.Linear(arch.width, arch.width, bias=arch.convolution_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        b, c, u = self.into(x)[:, None].chunk(3, dim=-1)  # [tokens, 1, width] each
        return self.back((c * self.convolution(attend, b * u))[:, 0])


@dataclass(frozen=True, kw_only=True)
class LFM2(Family):
    their_class = "Lfm2ForCausalLM"
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6}
    fixed = {}
    fast_paths = EVERY_FAST_PATH
    known_types = ("full_attention", "conv")
    names = {
        **Family.names,
        "norm": "model.embedding_norm",
        "attention_norm": "operator_norm",
        "attention.q_norm": "self_attn.q_layernorm",
        "attention.k_norm": "self_attn.k_layernorm",
        "attention.out": "self_attn.out_proj",
        "attention.into": "conv.in_proj",
        "attention.convolution": "conv.conv",
        "attention.back": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "mlp.up": "feed_forward.w1 feed_forward.w3",
        "mlp.down": "feed_forward.w2",
    }

    convolves: tuple[bool, ...]  # for each layer
    taps: int
    convolution_bias: bool

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config | {"intermediate_size": _mlp_width(config), "attention_bias": False}) | {
            "qk_norm": True,
            "norm_eps": config.get("norm_eps", 1e-5),
            "tied": config.get("tie_embedding", True) and config.get("tie_word_embeddings", True),
            "convolves": tuple(kind == "conv" for kind in cls.layer_types(config)),
            "taps": config.get("conv_L_cache", 3),
            "convolution_bias": config.get("conv_bias", False),
        }

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        attending = config.get("full_attn_idxs")
        return "full_attention" if attending is None or layer in attending else "conv"

    def block(self, plain: Any, layer: int) -> Block:
        if self.convolves[layer]:
            plain.attention = GatedConvolution(self)
        return plain


def _mlp_width(config: Config) -> int:
    """The config gives the width of an MLP without a gate. Two thirds of it have as many weights with one."""
    width = config.get("block_ff_dim") or config["intermediate_size"]
    if not config.get("block_auto_adjust_ff_dim", True):
        return width
    width = int((config.get("block_ffn_dim_multiplier") or 1) * (2 * width // 3))
    unit = config.get("block_multiple_of", 256)
    return unit * -(-width // unit)
