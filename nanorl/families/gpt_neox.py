"""GPT-NeoX (Black et al. 2022) and Pythia: LayerNorm, an MLP without a gate, and RoPE on a part of each head."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanorl.families import rope
from nanorl.families.family import Config, Family
from nanorl.families.layers import GeluMLP, LayerNorm, replace_norms
from nanorl.model import Attend, Block, Transformer


class ParallelBlock(Block):
    """Attention and the MLP read the same input."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attended = x + self.attention(self.attention_norm(x), cos, sin, attend)
        return attended + self.mlp(self.mlp_norm(x))


@dataclass(frozen=True, kw_only=True)
class GPTNeoX(Family):
    their_class = "GPTNeoXForCausalLM"
    defaults = {"attention_bias": True}
    fixed = {"hidden_act": "gelu"}
    fast_paths = ("packed weights", "CUDA graphs")
    their_blocks = "gpt_neox.layers"
    names = {
        "embedding": "gpt_neox.embed_in",
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    }
    other_prefixes = (("embed_out.", "lm_head."),)

    parallel_residual: bool

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config | {"rope_theta": config.get("rotary_emb_base", 10_000.0)}) | {
            "norm_eps": config.get("layer_norm_eps", 1e-5),
            "rope_share": rope.settings_in(config).get("partial_rotary_factor", config.get("rotary_pct", 0.25)),
            "parallel_residual": config.get("use_parallel_residual", True),
        }

    def block(self, plain: Any, layer: int) -> Block:
        block: Any = ParallelBlock(self, layer) if self.parallel_residual else plain
        block.attention.stacked = {}  # it was published with a single qkv matrix
        block.mlp = GeluMLP(self, approximate="none")
        return block

    def change_layers(self, model: Transformer) -> None:
        super().change_layers(model)
        replace_norms(model, LayerNorm, self)

    # They keep q, k, v for head 0, then for head 1. We keep every q first.

    def join(self, name: str, theirs: list[Tensor]) -> Tensor:
        return _regrouped(theirs[0], self.heads, 3) if ".qkv." in name else theirs[0]

    def split(self, name: str, ours: Tensor) -> list[Tensor]:
        return [_regrouped(ours, 3, self.heads) if ".qkv." in name else ours]


def _regrouped(x: Tensor, outer: int, inner: int) -> Tensor:
    return x.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
