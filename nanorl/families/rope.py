"""Ways to stretch RoPE over longer texts than a model first learned from. Each maps the pairs' frequencies to new ones.

A pair that turned only a little in the old context would meet new angles in a longer one, so it is slowed by `factor`.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanorl.support.console import UserError


@dataclass(frozen=True)
class Linear:
    """Position interpolation (Chen et al. 2023): every pair is slowed."""

    factor: float

    def __call__(self, frequency: Tensor) -> Tensor:
        return frequency / self.factor


@dataclass(frozen=True)
class Llama3:
    """Pairs that made over `high` turns in the old context are kept. Those under `low` are slowed, the rest blended."""

    factor: float
    low: float
    high: float
    old_context: int

    def __call__(self, frequency: Tensor) -> Tensor:
        kept = ((self.old_context * frequency / (2 * math.pi) - self.low) / (self.high - self.low)).clamp(0, 1)
        return kept * frequency + (1 - kept) * frequency / self.factor


@dataclass(frozen=True)
class YaRN:
    """Peng et al. 2023. The blend is linear in the pair's number, and q and k grow by `gain` to sharpen attention."""

    factor: float
    gain: float
    theta: float
    old_context: int
    turns: tuple[float, float]  # in the old context: of the last pair that is kept, and the first that is all slowed
    whole_pairs: bool

    def __call__(self, frequency: Tensor) -> Tensor:
        # Pair i makes old_context * theta^(-i / pairs) / 2 pi turns. Solve that for i.
        pairs = len(frequency)
        first, last = (pairs * math.log(self.old_context / (2 * math.pi * turns), self.theta) for turns in self.turns)
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        pair = torch.arange(pairs, device=frequency.device, dtype=frequency.dtype)
        slowed = ((pair - first) / (last - first or 0.001)).clamp(0, 1)
        return frequency.lerp(frequency / self.factor, slowed)


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Architecture` that concern positions."""
    given, context = settings_in(config), config.get("max_position_embeddings", 2048)
    kind = given.get("rope_type", given.get("type", "default"))
    theta = given.get("rope_theta") or config.get("rope_theta", 10_000.0)
    old_context = given.get("original_max_position_embeddings") or context
    scaling: Linear | Llama3 | YaRN | None = None
    if kind == "linear":
        scaling = Linear(given["factor"])
    elif kind == "llama3":
        scaling = Llama3(given["factor"], given["low_freq_factor"], given["high_freq_factor"], old_context)
    elif kind == "yarn":
        old_context = config.get("original_max_position_embeddings") or old_context
        factor = given.get("factor") or context / old_context
        turns = (given.get("beta_fast") or 32, given.get("beta_slow") or 1)
        scaling = YaRN(factor, _gain(given, factor), theta, old_context, turns, given.get("truncate", True))
        context = max(context, int(factor * old_context))  # Qwen has its users add YaRN, and leave the context as it is
    elif kind != "default":
        raise UserError(f"this model has rope type {kind!r}, which is not supported. Use a model without.")
    return {"context": context, "rope_theta": theta, "rope_scaling": scaling}


def _gain(given: dict[str, Any], factor: float) -> float:
    """The paper's is 1 + 0.1 ln(factor). A config may give its own, or DeepSeek's ratio of two such terms."""
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("attention_factor") is not None:
        return given["attention_factor"]
    if given.get("mscale") and given.get("mscale_all_dim"):
        return (1 + given["mscale"] * growth) / (1 + given["mscale_all_dim"] * growth)
    return 1 + growth
