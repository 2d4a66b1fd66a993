"""The text model of Gemma 3 (Gemma Team 2025). Five layers in six are *local*: they have a sliding window.

A local layer has a RoPE of its own, whose pairs turn faster. Each layer's output is normed too, and not only its input.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.families import rope
from nanorl.families.family import EVERY_FAST_PATH, Config, Family, WindowedBlock
from nanorl.families.layers import OffsetNorm, ScaledEmbedding, replace_norms, with_score_scale
from nanorl.model import MLP, Attend, Block, Norm, Transformer


class GeluGatedMLP(MLP):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(F.gelu(gate, approximate="tanh") * up)


class GemmaBlock(WindowedBlock):
    def __init__(self, arch: "Gemma3", layer: int) -> None:
        super().__init__(arch, layer)
        self.score_scale = arch.score_scale
        self.mlp = GeluGatedMLP(arch)
        self.after_attention_norm = Norm(arch.width, arch)
        self.after_mlp_norm = Norm(arch.width, arch)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        which = 1 if self.window else 0  # of the two RoPEs
        attend = with_score_scale(self.within_window(attend), self.score_scale)
        x = x + self.after_attention_norm(self.attention(self.attention_norm(x), cos[which], sin[which], attend))
        return x + self.after_mlp_norm(self.mlp(self.mlp_norm(x)))


@dataclass(frozen=True, kw_only=True)
class Gemma3(Family):
    their_class = "Gemma3ForCausalLM"
    their_classifier = "Gemma3TextForSequenceClassification"
    defaults = {  # the larger models' configs leave these out
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    }
    fixed = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }
    fast_paths = EVERY_FAST_PATH
    known_types = ("full_attention", "sliding_attention")
    names = {
        **Family.names,
        "after_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "after_mlp_norm": "post_feedforward_layernorm",
    }
    other_prefixes = (
        ("model.", "language_model.model."),
        ("model.", "model.language_model."),
        ("lm_head.", "language_model.lm_head."),
    )
    loads_with_vision = True

    score_scale: float
    local_theta: float
    local_scaling: Callable[[Tensor], Tensor] | None

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        by_type = config.get("rope_parameters") or {}
        far = by_type.get("full_attention", {}) | (config.get("rope_scaling") or {})
        local = rope.read(
            {"rope_theta": config["rope_local_base_freq"], "rope_scaling": by_type.get("sliding_attention")}
        )
        return super().read(config | {"rope_scaling": far}) | {
            "qk_norm": True,
            "score_scale": config["query_pre_attn_scalar"] ** -0.5,
            "local_theta": local["rope_theta"],
            "local_scaling": local["rope_scaling"],
        }

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        return "sliding_attention" if (layer + 1) % config.get("sliding_window_pattern", 6) else "full_attention"

    def block(self, plain: Any, layer: int) -> Block:
        return GemmaBlock(self, layer)

    def change_layers(self, model: Transformer) -> None:
        super().change_layers(model)
        model.embedding = ScaledEmbedding(self, self.width**0.5)
        replace_norms(model, OffsetNorm, self)

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:  # [2, tokens, 1, pairs] each
        local = replace(self, rope_theta=self.local_theta, rope_scaling=self.local_scaling)
        cos, sin = zip(*(Family.rotation(arch, positions, dtype) for arch in (self, local)), strict=True)
        return torch.stack(cos), torch.stack(sin)
