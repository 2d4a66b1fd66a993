"""What a model costs in memory and in arithmetic. It is read off the model's layers, so it holds for every family."""

import functools
import math

from torch import Tensor, nn

from nanorl.engine.recurrent import recurrences
from nanorl.families.family import skeleton
from nanorl.families.qwen3_moe import Experts
from nanorl.families.recurrence import Recurrence
from nanorl.model import Architecture, Attention, Norm


@functools.cache
def windows(arch: Architecture) -> list[int | None]:
    """Of each layer that keeps keys and values: every one that has no recurrence."""
    attending = [block for block in skeleton(arch).blocks if not recurrences(block)]
    return [getattr(block, "window", None) for block in attending]


def token_numbers(arch: Architecture) -> int:
    """In the keys and values of one token."""
    return 2 * len(windows(arch)) * arch.kv_heads * arch.head_dim


@functools.cache
def state_bytes(arch: Architecture) -> int:
    """Of the recurrences' states for one text."""
    return 4 * sum(math.prod(layer.state_shape) for layer in recurrences(skeleton(arch)))


@functools.cache
def activations(arch: Architecture, itemsize: int) -> list[int]:
    """The bytes that each block keeps for the backward pass, for one token."""
    return [sum(_kept(part, arch, itemsize) for part in block.children()) for block in skeleton(arch).blocks]


def _kept(part: nn.Module, arch: Architecture, itemsize: int) -> int:
    if isinstance(part, Norm):
        return len(part.weight) * (4 + 4 + itemsize)
    if isinstance(part, Attention):
        return 5 * part.heads[0] * arch.head_dim * itemsize
    if isinstance(part, Experts):  # each chosen expert has a copy of the input, and an output of its own
        return part.used * 2 * (part.up.weight.shape[1] + arch.width) * itemsize
    # Like an MLP, it keeps its widest product, and as much again of what is made from that.
    widest = max((layer.out_features for layer in part.modules() if isinstance(layer, nn.Linear)), default=arch.width)
    return 2 * widest * itemsize + 4 * sum(layer.kept for layer in recurrences(part))


def block_flops(arch: Architecture, positions: Tensor) -> int:
    """For tokens at these positions: 2 for each weight that a token meets, and 4 for each feature of a key it sees."""
    seen = {window: int(positions.clamp(max=window or 2**31).sum()) for window in set(windows(arch))}
    attention = 4 * arch.heads * arch.head_dim * sum(seen[window] for window in windows(arch))
    return 2 * _products(arch) * len(positions) + attention


@functools.cache
def _products(arch: Architecture) -> int:
    total = 0
    for layer in skeleton(arch).blocks.modules():
        if isinstance(layer, nn.Linear):
            total += layer.weight.numel()
        elif isinstance(layer, Experts):
            total += layer.router.numel() + layer.used * (layer.up.weight[0].numel() + layer.down.weight[0].numel())
        elif isinstance(layer, Recurrence):  # it reads and writes its state
            total += 2 * math.prod(layer.state_shape)
    return total
