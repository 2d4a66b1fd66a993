"""Solutions to lesson 02. Each function takes the place of the one with its name."""

import torch
from torch import Tensor

from lessons import lab
from nanorl.model import Transformer


def attend_next(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = torch.cat([keys, k[None]]), torch.cat([values, v[None]])
    return (keys @ q / len(q) ** 0.5).softmax(-1) @ values, keys, values


@torch.no_grad()
def write(model: Transformer, rows: int, length: int, seed: int) -> Tensor:
    """The bug: one random number was broadcast to every row, so a batch held one text 32 times."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.zeros(rows, 1, dtype=torch.long)
    for uniform in torch.rand(length, rows, generator=generator):
        tokens = torch.cat([tokens, draw(lab.logits(model, tokens)[:, -1], uniform)[:, None]], dim=1)
    return tokens


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """This was right as it came."""
    edges = logits.softmax(-1).cumsum(-1)
    return (uniform[..., None] >= edges[:, :-1]).sum(-1)


def min_p(logits: Tensor, share: float) -> Tensor:
    p = logits.softmax(-1)
    p = p * (p >= share * p.amax(-1, keepdim=True))
    return p / p.sum(-1, keepdim=True)
