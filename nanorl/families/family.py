"""What a family has to say about itself. The answers here are Llama's, so a family gives only those that differ.

"Their" names are those of Hugging Face's files: the keys of config.json, and the names of the tensors.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from nanorl.families import rope
from nanorl.families.recurrence import Recurrence
from nanorl.model import Architecture, Attend, Attention, Block, Transformer
from nanorl.support.console import UserError

Config = dict[str, Any]  # a config.json
FastPath = Literal["fused layers", "packed weights", "CUDA graphs"]
EVERY_FAST_PATH: tuple[FastPath, ...] = ("fused layers", "packed weights", "CUDA graphs")


@dataclass(frozen=True, kw_only=True)
class Family(Architecture):
    their_class: ClassVar[str]
    their_classifier: ClassVar[str | None] = None  # if its name is not the class's with SequenceClassification
    defaults: ClassVar[Mapping[str, Any]] = {}  # for the keys that a config leaves out
    fixed: ClassVar[Mapping[str, Any]] = {"hidden_act": "silu"}  # any other value of these keys is refused
    known_types: ClassVar[tuple[str, ...]] = ("full_attention",)  # of a config's layer_types
    fast_paths: ClassVar[tuple[FastPath, ...]] = ()  # those of engine/ that its layers are known to work with
    their_blocks: ClassVar[str] = "model.layers"
    # Our module or parameter -> theirs. Several of theirs are stacked into one of ours, for one larger matrix product.
    names: ClassVar[Mapping[str, str]] = {
        "embedding": "model.embed_tokens",
        "norm": "model.norm",
        "head": "lm_head",
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    }
    other_prefixes: ClassVar[tuple[tuple[str, str], ...]] = ()  # how their names begin, and how some files have that
    transposed: ClassVar[bool] = False  # their blocks' matrices are [inputs, outputs]
    loads_with_vision: ClassVar[bool] = False  # their class for text keeps a vision tower, if the files have one

    windows: tuple[int | None, ...] = ()  # for each layer, how many tokens it sees, its own included. None is all.
    has_vision: bool = False  # its files also hold a vision tower, which we leave out

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        """The values of the fields."""
        width, heads = config["hidden_size"], config["num_attention_heads"]
        slides = [kind == "sliding_attention" for kind in cls.layer_types(config)]
        if any(slides) and not cls.window(config):
            raise refusal(config, "a sliding window without a size")
        return {
            "vocab": config["vocab_size"],
            "width": width,
            "layers": config["num_hidden_layers"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_dim": config.get("head_dim") or width // heads,
            "mlp_width": config["intermediate_size"],
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "tied": config.get("tie_word_embeddings", False),
            "qkv_bias": config.get("attention_bias", False),
            "out_bias": config.get("attention_bias", False),
            "windows": tuple(cls.window(config) if it_slides else None for it_slides in slides),
            **rope.read(config),
        }

    @classmethod
    def layer_types(cls, config: Config) -> list[str]:
        """A config may list them. Older ones have a rule instead, which each family words in its own way."""
        layers = range(config["num_hidden_layers"])
        listed = config.get("layer_types") or [cls.usual_type(config, layer) for layer in layers]
        if len(listed) < len(layers):
            raise UserError(f"this model's config has {len(layers)} layers, and only {len(listed)} layer_types.")
        for kind in listed:
            if kind not in cls.known_types:
                raise refusal(config, "a sliding window" if kind == "sliding_attention" else f"layers of type {kind!r}")
        return listed[: len(layers)]

    @classmethod
    def usual_type(cls, config: Config, layer: int) -> str:
        return "full_attention"

    @classmethod
    def window(cls, config: Config) -> int | None:
        return config.get("sliding_window")

    def change_layers(self, model: Transformer) -> None:
        for layer, block in enumerate(model.blocks):
            model.blocks[layer] = self.block(block, layer)
        for kind in (Attention, Recurrence):  # a cache has one place for each, so they are numbered without gaps
            for number, module in enumerate(each for each in model.modules() if isinstance(each, kind)):
                module.layer = number

    def block(self, plain: Any, layer: int) -> Block:
        """What this layer has in place of model.py's block."""
        return WindowedBlock(self, layer) if self.windows[layer] else plain

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        cos, sin = super().rotation(positions, dtype)
        if isinstance(self.rope_scaling, rope.YaRN):
            return self.rope_scaling.gain * cos, self.rope_scaling.gain * sin
        return cos, sin

    def their_names(self, name: str) -> list[str]:
        """Of the tensors that make up one of our parameters."""
        block = re.match(r"blocks\.(\d+)\.", name)
        prefix, name = (f"{self.their_blocks}.{block[1]}.", name[block.end() :]) if block else ("", name)
        ours = name if name in self.names else name.rpartition(".")[0]
        return [prefix + theirs + name.removeprefix(ours) for theirs in self.names[ours].split()]

    def parts_of_stacks(self) -> Iterator[tuple[str, str, Any]]:
        """Some files stack several of their tensors into one. Yields a tensor's name, its stack's, and its index."""
        yield from ()

    def join(self, name: str, theirs: list[Tensor]) -> Tensor:
        return torch.cat(theirs) if len(theirs) > 1 else theirs[0]

    def split(self, name: str, ours: Tensor) -> list[Tensor]:
        parent, _, matrix = name.rpartition(".")[0].rpartition(".")
        stacked = getattr(skeleton(self).get_submodule(parent), "stacked", {})
        return list(ours.split(stacked.get(matrix, len(ours))))


class WindowedBlock(Block):
    """Sliding-window attention (Beltagy et al. 2020): token t sees only the tokens from t - window + 1 to t.

    Each layer carries information one more window along, so the model as a whole can still see far back.
    """

    def __init__(self, arch: Family, layer: int) -> None:
        super().__init__(arch, layer)
        self.window = arch.windows[layer]

    def within_window(self, attend: Attend) -> Attend:
        return functools.partial(attend, window=self.window) if self.window else attend

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        return super().forward(x, cos, sin, self.within_window(attend))


def refusal(config: Config, feature: str) -> UserError:
    return UserError(f"this {config['model_type']} model has {feature}, which is not supported. Use a model without.")


def allows(arch: Architecture, fast_path: FastPath) -> bool:
    """The fast paths were written for model.py. A family starts on the plain code, until it lists them."""
    return fast_path in arch.fast_paths if isinstance(arch, Family) else True


@functools.cache
def skeleton(arch: Architecture) -> Transformer:
    """The model without its numbers, to read shapes from."""
    with torch.device("meta"):
        return Transformer(arch)
