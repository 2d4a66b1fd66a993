"""A random model of each family, with odd sizes. It is wide enough for the fast paths, and its windows are short."""

from random import Random

import torch

from nanorl import Env, Sampling, Step, play
from nanorl.families.family import skeleton
from nanorl.families.layers import OffsetNorm
from nanorl.pretrained import Pretrained
from nanorl.support.files import read_json, write_json
from tests.support import random_model

NARROW = {"hidden_size": 24}
_SIZES = {
    "vocab_size": 259,
    "hidden_size": 264,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "rms_norm_eps": 1e-4,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
CONFIGS = {
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "mamba_n_heads": 2,
        "shared_intermediate_size": 52,
        "position_embedding_type": "rope",
        "tie_word_embeddings": True,
    },
    "smollm3": {"no_rope_layers": [0, 1], "rope_scaling": _YARN},
    "gpt2": {"n_layer": 2, "n_head": 3, "n_inner": 44, "n_positions": 150, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 7, "head_dim": 24},
    "gemma3_text": {
        "sliding_window": 37,
        "sliding_window_pattern": 2,
        "head_dim": 24,
        "query_pre_attn_scalar": 19,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "head_dim": 24,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "head_dim": 24,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 14,
    },
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 12},
}


def random_family(path, kind, **changes):
    """A model folder with the byte tokenizer. Its matrices keep the size of their inputs, so that no layer is idle."""
    config = {"model_type": kind, "architectures": None} | _SIZES | CONFIGS.get(kind, {}) | changes
    random_model(path)
    config = read_json(path / "config.json") | config
    if kind == "gpt2":  # it has other names for its sizes
        width = config.pop("hidden_size")
        llamas = ("num_", "intermediate_size", "max_position", "rope_")
        config = {key: value for key, value in config.items() if not key.startswith(llamas)} | {"n_embd": width}
    write_json(path / "config.json", config)
    (path / "model.safetensors").unlink()
    blank, generator = Pretrained(path), torch.Generator().manual_seed(0)

    def weight(name):
        noise = torch.randn(blank.shapes[name], generator=generator)
        if name == "embedding.weight":  # small, or a tied model would only repeat its last token
            noise /= 4
        if noise.ndim > 1:
            return noise * noise.shape[-1] ** -0.5
        layer = skeleton(blank.arch).get_submodule(name.rpartition(".")[0])
        is_gain = name.endswith("norm.weight") and not isinstance(layer, OffsetNorm)
        return 0.2 * noise + is_gain - 3 * name.endswith("log_rate")  # a slow decay, so that old tokens matter

    blank.save(path, weight)
    return path


class Turns(Env):
    """Turns of the given lengths. Between two of them comes an observation of 0 to 3 tokens."""

    def __init__(self, prompt, lengths, slow=False):
        self.prompt, self.lengths, self.slow = prompt, list(lengths), slow

    def reset(self):
        return self.prompt

    def ends_turn(self, action):
        return len(action) == self.lengths[0]

    def step(self, action):
        return Step(
            observation=[1, 2, 3][: self.lengths.pop(0) % 4], reward=action[-1] % 2, terminated=not self.lengths
        )


def episodes_of_many_lengths(net, slow=False, **settings):
    """Some prompts and some completions are longer than a window, a page and a recurrence's chunk."""
    prompts = [Random(length).choices(range(257), k=length) for length in (70, 1, 9)]
    turns = [[[1], [5, 19, 4, 2], [8]], [[3, 3], [66], [1]], [[2, 1], [21, 14], [7, 8]]]
    groups = [[Turns(prompt, lengths, slow) for lengths in group] for prompt, group in zip(prompts, turns, strict=True)]
    return play(net, groups, range(3), Sampling(max_new_tokens=70, **settings))
