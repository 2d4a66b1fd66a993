"""Putting whole observations into the KV cache, in one pass. Decoding them would take one pass for each token."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.packing import unpack
from nanorl.sampler import KVCache

_MOST_TOKENS = 8192  # in one pass, with padding


class Unread(NamedTuple):
    """Tokens that follow what a slot of the cache holds."""

    slot: int
    start: int  # the position of the first
    tokens: list[int]


def read(cache: KVCache, texts: list[Unread]) -> None:
    for batch in _batches(texts):
        _read_together(cache, batch)


def _batches(texts: list[Unread]) -> Iterator[list[Unread]]:
    """Long texts first, so that short ones are seldom padded to their length."""
    texts = sorted(texts, key=lambda text: -len(text.tokens))
    while texts:
        count = max(1, _MOST_TOKENS // len(texts[0].tokens))
        yield texts[:count]
        texts = texts[count:]


def _read_together(cache: KVCache, texts: list[Unread]) -> None:
    device = cache.slots.device
    slots, starts, lengths = torch.tensor([(t.slot, t.start, len(t.tokens)) for t in texts], device=device).T  # [rows]
    tokens = torch.tensor([token for text in texts for token in text.tokens], device=device)
    offsets = torch.arange(max(len(text.tokens) for text in texts), device=device)
    is_real = offsets < lengths[:, None]  # [rows, new]
    index = is_real.flatten().cumsum(0).view_as(is_real) - 1  # padding points at some real token, as in packing.py
    row_of_token, offset_of_token = is_real.nonzero(as_tuple=True)  # [tokens] each
    positions = starts[row_of_token] + offset_of_token
    time = max(text.start + len(text.tokens) for text in texts)
    visible = torch.arange(time, device=device) <= (starts[:, None] + offsets)[:, None, :, None]  # [rows, 1, new, time]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache.slots[layer, :, :, :, :time]
        keys[slots[row_of_token], :, positions], values[slots[row_of_token], :, positions] = k, v
        keys, values = (x[slots].repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (keys, values))
        out = F.scaled_dot_product_attention(unpack(q, index), keys, values, attn_mask=visible)
        return out[row_of_token, :, offset_of_token]

    def no_logits(hidden: Tensor, weight: Tensor) -> None:
        """The policy does not choose these tokens."""

    cache.model(tokens, positions, attend, read=no_logits)
