"""Llama, Qwen2, Qwen3 and Mistral. They are model.py as it is, but for biases, norms on q and k, and windows."""

from typing import Any

from nanorl.families.family import EVERY_FAST_PATH, Config, Family


class Llama(Family):
    their_class = "LlamaForCausalLM"
    fast_paths = EVERY_FAST_PATH

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config) | {"mlp_bias": config.get("mlp_bias", False)}


class Qwen(Family):
    """Qwen2.5 names a window and leaves it switched off. When on, it covers the layers from `max_window_layers` up."""

    fast_paths = EVERY_FAST_PATH
    known_types = ("full_attention", "sliding_attention")

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        slides = cls.window(config) and layer >= config.get("max_window_layers", 28)
        return "sliding_attention" if slides else "full_attention"

    @classmethod
    def window(cls, config: Config) -> int | None:
        return config.get("sliding_window", 4096) if config.get("use_sliding_window") else None


class Qwen2(Qwen):
    their_class = "Qwen2ForCausalLM"

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config) | {"qkv_bias": True, "out_bias": False}


class Qwen3(Qwen):
    their_class = "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config) | {"qk_norm": True}


class Mistral(Family):
    """Jiang et al. 2023. The first Mistral has a window in every layer, and the later ones have none."""

    their_class = "MistralForCausalLM"
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
    fast_paths = EVERY_FAST_PATH
    known_types = ("full_attention", "sliding_attention")

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        return "sliding_attention" if cls.window(config) else "full_attention"

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        return super().read(config) | {"qkv_bias": False, "out_bias": False}
