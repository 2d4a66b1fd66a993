"""SmolLM3: Llama, where every fourth layer has no RoPE (NoPE, Kazemnejad et al. 2023).

Such a layer matches a query to a key by content alone, however far apart they are. That helps with long texts.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanorl.families.family import EVERY_FAST_PATH, Config, Family, WindowedBlock, refusal
from nanorl.model import Attend, Block


class UnrotatedBlock(WindowedBlock):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        return super().forward(x, torch.ones_like(cos), torch.zeros_like(sin), attend)  # every angle is 0


@dataclass(frozen=True, kw_only=True)
class SmolLM3(Family):
    their_class = "SmolLM3ForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    fast_paths = EVERY_FAST_PATH
    known_types = ("full_attention", "sliding_attention")

    rotates: tuple[bool, ...]  # for each layer

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        if 0 < len(config.get("no_rope_layers") or []) < config["num_hidden_layers"]:
            raise refusal(config, "fewer no_rope_layers than layers")
        rotates = tuple(_rotates(config, layer) for layer in range(config["num_hidden_layers"]))
        return super().read(config) | {"mlp_bias": config.get("mlp_bias", False), "rotates": rotates}

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        slides = config.get("use_sliding_window") and cls.window(config) and not _rotates(config, layer)
        return "sliding_attention" if slides else "full_attention"

    def block(self, plain: Any, layer: int) -> Block:
        return super().block(plain, layer) if self.rotates[layer] else UnrotatedBlock(self, layer)


def _rotates(config: Config, layer: int) -> bool:
    if config.get("no_rope_layers"):
        return bool(config["no_rope_layers"][layer])  # in spite of its name, 1 means that RoPE is used
    return (layer + 1) % config.get("no_rope_layer_interval", 4) != 0
