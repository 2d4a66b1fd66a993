"""GPT-2 (Radford et al. 2019). It has no RoPE: it learns a vector for each position, and adds that to the token's."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nanorl.families.family import Config, Family, refusal
from nanorl.families.layers import GeluMLP, LayerNorm, replace_norms
from nanorl.model import Block, Transformer
from nanorl.support.console import UserError

_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}


class PositionEmbedding(nn.Embedding):
    def forward(self, positions: Tensor) -> Tensor:
        if not (positions.is_cuda and torch.cuda.is_current_stream_capturing()):  # a CUDA graph cannot look at values
            self.must_hold(int(positions.max()) + 1)
        return super().forward(positions)

    def must_hold(self, tokens: int) -> None:
        if tokens > self.num_embeddings:
            raise UserError(
                f"this model has learned only {self.num_embeddings:,} positions, and a text needs {tokens:,}. "
                "Use shorter prompts, or fewer new tokens."
            )


@dataclass(frozen=True, kw_only=True)
class GPT2(Family):
    their_class = "GPT2LMHeadModel"
    their_classifier = "GPT2ForSequenceClassification"
    defaults = {"activation_function": "gelu_new", "tie_word_embeddings": True, "n_positions": 1024}
    fixed = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    fast_paths = ("packed weights", "CUDA graphs")
    their_blocks = "transformer.h"
    names = {
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }
    other_prefixes = (("transformer.", ""),)
    transposed = True

    approximate: Literal["none", "tanh"]  # its GELU

    @classmethod
    def read(cls, config: Config) -> dict[str, Any]:
        if config["activation_function"] not in _GELUS:
            raise refusal(config, f"activation_function = {config['activation_function']!r}")
        in_llamas_words = {
            "hidden_size": config["n_embd"],
            "intermediate_size": config.get("n_inner") or 4 * config["n_embd"],
            "num_hidden_layers": config["n_layer"],
            "num_attention_heads": config["n_head"],
            "max_position_embeddings": config["n_positions"],
            "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
            "attention_bias": True,
        }
        own = {"rope_share": 0.0, "approximate": _GELUS[config["activation_function"]]}
        return super().read(config | in_llamas_words) | own

    def block(self, plain: Any, layer: int) -> Block:
        plain.attention.stacked = {}  # it was published with a single qkv matrix
        plain.mlp = GeluMLP(self, self.approximate)
        return plain

    def change_layers(self, model: Transformer) -> None:
        super().change_layers(model)
        model.position_embedding = PositionEmbedding(self.context, self.width)
        replace_norms(model, LayerNorm, self)
