"""IBM's Granite: Llama with four constant multipliers. They let hyperparameters carry over between sizes (muP).

x = embedding_scale * embedding(token)
x = x + residual_scale * layer(norm(x))      for attention, whose scores are score_scale * q k^T, and for the MLP
logits = output_matrix norm(x) / logit_divisor
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanorl.families.family import EVERY_FAST_PATH, Config, Family, refusal
from nanorl.families.layers import ScaledEmbedding, with_score_scale
from nanorl.model import Attend, Block, Norm, Transformer


class GraniteBlock(Block):
    def __init__(self, arch: "Granite", layer: int) -> None:
        super().__init__(arch, layer)
        self.score_scale, self.residual_scale = arch.score_scale, arch.residual_scale

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attended = self.attention(self.attention_norm(x), cos, sin, with_score_scale(attend, self.score_scale))
        x = x.add(attended, alpha=self.residual_scale)
        return x.add(self.mlp(self.mlp_norm(x)), alpha=self.residual_scale)


class DividingNorm(Norm):
    """Dividing the last hidden state divides the logits, whichever of them a caller computes."""

    def __init__(self, arch: "Granite") -> None:
        super().__init__(arch.width, arch)
        self.divisor = arch.logit_divisor

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) / self.divisor


@dataclass(frozen=True, kw_only=True)
class Granite(Family):
    their_class = "GraniteForCausalLM"
    fast_paths = EVERY_FAST_PATH

    embedding_scale: float
    score_scale: float
    residual_scale: float
    logit_divisor: float

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config) | {
            "mlp_bias": config.get("mlp_bias", False),
            "embedding_scale": config.get("embedding_multiplier", 1.0),
            "score_scale": config.get("attention_multiplier", 1.0),
            "residual_scale": config.get("residual_multiplier", 1.0),
            "logit_divisor": config.get("logits_scaling", 1.0),
        }

    def block(self, plain: Any, layer: int) -> Block:
        return GraniteBlock(self, layer)

    def change_layers(self, model: Transformer) -> None:
        super().change_layers(model)
        model.embedding = ScaledEmbedding(self, self.embedding_scale)
        if not self.scalar_head:
            model.norm = DividingNorm(self)


class Granite4(Granite):
    """Its config has room for Mamba layers and for experts. We read the models that have neither."""

    their_class = "GraniteMoeHybridForCausalLM"
    names = {**Granite.names, "mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"}
    known_types = ("attention", "full_attention")

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        if {"mamba", "linear_attention"} & set(config.get("layer_types") or ["mamba"]):
            raise refusal(config, "Mamba layers")
        if config.get("num_local_experts", 8):
            raise refusal(config, "a mixture of experts")
        return super().read(config) | {
            "mlp_width": config.get("shared_intermediate_size", 1024),
            "mlp_bias": False,
            "rope_share": 1.0 if config.get("position_embedding_type") == "rope" else 0.0,
        }

    def block(self, plain: Any, layer: int) -> Block:
        block = super().block(plain, layer)
        block.mlp.stacked = {}  # it was published with the gate and `up` in a single matrix
        return block
