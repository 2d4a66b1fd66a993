"""What Hugging Face's config keys and tensor names mean in terms of model.py."""

import re
from typing import Any

import torch
from torch import Tensor

from nanorl.model import Architecture
from nanorl.support.console import UserError

# Our module -> theirs. Several of theirs are stacked into one of ours, for one larger matrix product.
_LLAMA = {
    "embedding": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}
_NEOX = {
    "embedding": ["gpt_neox.embed_in"],
    "norm": ["gpt_neox.final_layer_norm"],
    "head": ["embed_out"],
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["attention.query_key_value"],
    "attention.out": ["attention.dense"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.dense_h_to_4h"],
    "mlp.down": ["mlp.dense_4h_to_h"],
}


def architecture(config: dict[str, Any]) -> Architecture:
    """Read a config.json. Whatever model.py would compute differently is refused by name."""
    kind = config.get("model_type")
    if kind not in ("llama", "qwen2", "qwen3", "gpt_neox"):
        raise UserError(f"the architecture {kind!r} is not supported. Use a llama, qwen2, qwen3 or gpt_neox model.")
    neox = kind == "gpt_neox"
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    activation = "gelu" if neox else "silu"
    unsupported = {
        f"rope type {rope_type!r}": rope_type not in ("default", "llama3"),
        f"activation {config.get('hidden_act')!r}": config.get("hidden_act", activation) != activation,
        "a sliding window": _slides(config),
        "quantized weights": bool(config.get("quantization_config")),
    }
    for feature, used in unsupported.items():
        if used:
            raise UserError(f"this {kind} model has {feature}, which is not supported. Use a model without.")

    width, heads = config["hidden_size"], config["num_attention_heads"]
    bias = config.get("attention_bias", neox)
    classifier = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])
    scaling = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return Architecture(
        vocab=config["vocab_size"],
        width=width,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or (128 if kind == "qwen3" else width // heads),
        mlp_width=config["intermediate_size"],
        context=config.get("max_position_embeddings", 2048),
        norm_eps=config.get("layer_norm_eps", 1e-5) if neox else config.get("rms_norm_eps", 1e-6),
        rope_theta=rope.get("rope_theta") or config.get("rotary_emb_base" if neox else "rope_theta", 10_000.0),
        rope_share=rope.get("partial_rotary_factor", config.get("rotary_pct", 0.25)) if neox else 1.0,
        rope_scaling=tuple(rope[key] for key in scaling) if rope_type == "llama3" else None,
        tied=config.get("tie_word_embeddings", False) and not classifier,
        qkv_bias=kind == "qwen2" or bias,
        out_bias=kind != "qwen2" and bias,
        mlp_bias=neox or (kind == "llama" and config.get("mlp_bias", False)),
        qk_norm=kind == "qwen3",
        neox=neox,
        parallel_residual=neox and config.get("use_parallel_residual", True),
        scalar_head=classifier,
        score_shift=config.get("score_shift", 0.0),
    )


def as_classifier(config: dict[str, Any]) -> dict[str, Any]:
    """The config of this model's body under a scalar head, as transformers knows it."""
    family = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "gpt_neox": "GPTNeoX"}[config["model_type"]]
    return config | {
        "architectures": [f"{family}ForSequenceClassification"],
        "id2label": {"0": "reward"},
        "label2id": {"reward": 0},
        "tie_word_embeddings": False,
        "pad_token_id": None,  # transformers scores the last token that is no pad, and the pad is often the stop token
    }


def _slides(config: dict[str, Any]) -> bool:
    if config.get("layer_types"):
        return "sliding_attention" in config["layer_types"]
    # Qwen2.5 names a window and leaves it switched off. When on, it covers the layers from this one up.
    return bool(config.get("use_sliding_window")) and config.get("max_window_layers", 28) < config["num_hidden_layers"]


def their_names(name: str, arch: Architecture) -> list[str]:
    if arch.scalar_head and name == "head.weight":
        return ["score.weight"]
    module, _, kind = re.sub(r"^blocks\.\d+\.", "", name).rpartition(".")
    layers = "gpt_neox.layers" if arch.neox else "model.layers"
    prefix = f"{layers}.{name.split('.')[1]}." if name.startswith("blocks.") else ""
    return [f"{prefix}{theirs}.{kind}" for theirs in (_NEOX if arch.neox else _LLAMA)[module]]


def stand_ins(arch: Architecture) -> list[tuple[str, str]]:
    """Pairs of their names, in order. If the first is not stored, transformers reads the second in its place."""
    pairs = [("embed_out.weight", "lm_head.weight")] if arch.neox else []
    if arch.tied:
        pairs.append((their_names("embedding.weight", arch)[0], their_names("head.weight", arch)[0]))
    return pairs


def to_ours(name: str, theirs: list[Tensor], arch: Architecture) -> Tensor:
    if arch.neox and ".qkv." in name:  # they keep q, k, v for head 0, then for head 1; we keep every q first
        return theirs[0].unflatten(0, (arch.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    return torch.cat(theirs) if len(theirs) > 1 else theirs[0]


def to_theirs(name: str, ours: Tensor, arch: Architecture) -> dict[str, Tensor]:
    names = their_names(name, arch)
    if ".qkv." not in name:
        parts = ours.chunk(len(names))
    elif arch.neox:
        parts = (ours.unflatten(0, (3, arch.heads, -1)).transpose(0, 1).flatten(0, 2),)
    else:
        parts = ours.split([heads * arch.head_dim for heads in (arch.heads, arch.kv_heads, arch.kv_heads)])
    return dict(zip(names, parts, strict=True))
