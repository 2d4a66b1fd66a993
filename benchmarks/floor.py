"""The floor of a training step: the time of its matrix products alone, at the best rate that this CPU reaches."""

import functools
import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch
from turns import DTYPE, MODEL

from nanorl import Episode
from nanorl.engine import packed_weights
from nanorl.pretrained import Pretrained
from nanorl.run import hardware, memory


def matrix_rate(rows: int, dtype: torch.dtype) -> float:
    """FLOP/s of the model's widest product, by the faster of PyTorch's two ways, with the matrix in the cache."""
    x, weight = torch.randn(rows, 576).to(dtype), torch.randn(3072, 576).to(dtype)
    products: list[Any] = [functools.partial(torch.nn.functional.linear, weight=weight)]
    products += [packed_weights.PackedLinear(weight)] if packed_weights.packing_works(dtype) else []

    def seconds(product: Any) -> float:
        began = time.perf_counter()
        product(x)
        return time.perf_counter() - began

    return 2 * rows * weight.numel() / min(statistics.median(seconds(p) for _ in range(50)) for p in products)


def distinct_prefixes(episodes: Iterable[Episode]) -> tuple[int, int]:
    """The tokens that must go through the model: those whose logits nobody needs, and those before an action."""
    needs_logits: dict[tuple[int, ...], bool] = {}
    for episode in episodes:
        tokens = episode.prompt + episode.completion
        acted = [False] * len(episode.prompt) + episode.acted
        for length in range(1, len(tokens)):
            prefix = tuple(tokens[:length])
            needs_logits[prefix] = needs_logits.get(prefix, False) or acted[length]
    decoded = sum(needs_logits.values())
    return len(needs_logits) - decoded, decoded


def floor(
    prefilled: float, decoded: float, rows: int, passes: int, critic_passes: int = 0, dtype: torch.dtype = DTYPE
) -> float:
    """Seconds to sample `rows` at once, and then to make that many passes over the same tokens.

    A backward pass counts as two passes, or as one if the weights are frozen. A critic has no output matrix.
    """
    hardware.reuse_freed_memory()
    arch = Pretrained(MODEL).arch
    weights = memory.parameter_count(arch)
    block_weights = weights - arch.vocab * arch.width
    prefill, decode = 2 * block_weights * prefilled, 2 * weights * decoded  # FLOPs
    critic = 2 * block_weights * (prefilled + decoded)
    large_products = prefill + passes * (prefill + decode) + critic_passes * critic
    return decode / matrix_rate(rows, dtype) + large_products / matrix_rate(2048, dtype)
