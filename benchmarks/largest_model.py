"""The largest model that fits each of three GPU set-ups, by the estimate of --dry-run: the table `what-fits`."""

from collections.abc import Iterator
from typing import Any

from nanorl import Config
from nanorl.model import Architecture
from nanorl.run import memory

# Qwen2.5's sizes: width, layers, heads, key and value heads, MLP width, tied embeddings.
SHAPES = [
    (896, 24, 14, 2, 4864, True),
    (1536, 28, 12, 2, 8960, True),
    (2048, 36, 16, 2, 11008, True),
    (3584, 28, 28, 4, 18944, False),
    (5120, 48, 40, 8, 13824, False),
    (5120, 64, 40, 8, 27648, False),
    (8192, 80, 64, 8, 29568, False),
]
# A name -> its ranks, and each card's gigabytes. Each computes in 16 bits: a T4 in float16, and the others in bf16.
SETUPS = {"T4, 16 GB": (1, 16), "RTX 4090, 24 GB": (1, 24), "8 × H100, 80 GB": (8, 80)}
FLAGS: dict[str, dict[str, Any]] = {
    "none": {},
    "`--lora-rank 8`": {"lora_rank": 8},
    "both offloads": {"offload_optimizer": True, "offload_reference": True},
}


def largest(config: Config, ranks: int, capacity: int) -> str:
    best = "none"
    for width, layers, heads, kv_heads, mlp_width, tied in SHAPES:
        arch = Architecture(
            vocab=151_936,
            width=width,
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=width // heads,
            mlp_width=mlp_width,
            tied=tied,
        )
        need = memory.estimate(config, arch, device="cuda", itemsize=2, ranks=ranks, prompt=512, sampler_rows=32)
        if need.fits(capacity * memory.GB):
            on_host = ranks * need.host_total / memory.GB
            best = f"{memory.parameter_count(arch) / 1e9:.1f}B ({on_host:.0f})"
    return best


def rows() -> Iterator[list[str]]:
    yield ["`--algo`", "More flags", *SETUPS]
    for algo in ("grpo", "ppo"):
        for label, flags in FLAGS.items():
            sizes = {"prompts_per_step": 64, "max_new_tokens": 1024, "kl_coef": 0.001, "activation_checkpointing": True}
            config = Config(algo=algo, model="any", task="gsm8k", **sizes, **flags)
            yield [f"`{algo}`", label, *(largest(config, *setup) for setup in SETUPS.values())]
