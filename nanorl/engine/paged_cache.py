"""`sampler.KVCache` in pages (Kwon et al. 2023). A row takes a page when it needs one, and not its full length at once.

A text that goes on from another borrows that one's full pages. It gets a copy of the last, unfinished page, so no text
ever writes to a page that it shares.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanorl.engine import attention, costs, decode_attention, graphs, packed_weights, recurrent
from nanorl.engine.decode_attention import PAGE, keys_and_values
from nanorl.model import Transformer

PREFILL_TOKENS = 8192  # in one pass, unless a single text is longer
LOGIT_BYTES = 20  # without the kernel, drawing a token makes about five float32 copies of its logits
_KEY_COST = 1 / 8  # a pass copies its texts' earlier keys. Each takes at most this share of a new token's memory.
_COPIED_PAGES = 32  # at once. They pass through memory outside the cache.
_FREE_SHARE = 0.8  # of a GPU's free memory. The rest is for the prefill's activations.


@dataclass
class Text:
    """The part of the cache for one row, or for a prefix of several."""

    pages: list[int] = field(default_factory=list)
    borrowed: int = 0  # so many of the first pages belong to its prefix
    length: int = 0  # the tokens whose keys and values are there
    state: recurrent.TextState = field(default_factory=recurrent.TextState)  # after those tokens

    def pages_short_of(self, length: int) -> int:
        return max(0, pages_for(length) - len(self.pages))


class Unread(NamedTuple):
    """Tokens that follow what the cache holds of a text."""

    text: Text
    tokens: Sequence[int]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@contextmanager
def allocated(model: Transformer, least: int, most: int, rows: int) -> Iterator["PagedCache"]:
    """A cache of `most` pages, or on a GPU of as many as fit. Afterwards, its memory is free for the update."""
    arch, weight = model.arch, model.norm.weight
    dtype = decode_attention.cache_dtype(arch, weight.device, weight.dtype)
    page_bytes = max(1, PAGE * costs.token_numbers(arch) * dtype.itemsize)
    seats = graphs.round_up(rows) if graphs.can_record(weight.device) else rows
    state_bytes = recurrent.COPIES * seats * costs.state_bytes(arch)
    # PyTorch keeps freed blocks. A large cache needs those of the update, and its own must not be cut up later.
    is_large = weight.is_cuda and most * page_bytes + state_bytes > torch.cuda.mem_get_info(weight.device)[0] / 4
    if is_large:
        torch.cuda.empty_cache()
        most = min(most, room(torch.cuda.mem_get_info(weight.device)[0] - state_bytes, rows, arch.vocab) // page_bytes)
    cache = PagedCache(model, max(least, most), dtype, seats)
    try:
        yield cache
    finally:
        del cache.memory
        cache.states.memory.clear()
        if is_large:
            torch.cuda.empty_cache()


def room(free_bytes: float, rows: int, vocab: int) -> int:
    """The bytes that the cache may take of a GPU."""
    return int(_FREE_SHARE * free_bytes) - rows * vocab * LOGIT_BYTES


class PagedCache:
    def __init__(self, model: Transformer, pages: int, dtype: torch.dtype, seats: int = 0) -> None:
        arch = model.arch
        self.model = packed_weights.for_few_rows(model)
        self.dtype = model.norm.weight.dtype
        self.device = model.norm.weight.device
        # Page 0 belongs to no row: padding points at it. A CPU pays for no page until it is written.
        shape = (len(costs.windows(arch)), 2, 1 + pages, arch.kv_heads, PAGE * arch.head_dim)
        self.memory = torch.empty(shape, dtype=dtype, device=self.device)
        self.states = recurrent.Seats(model, seats)
        self.free = list(range(pages, 0, -1))
        self._dirty = [0]
        self.key_cost = _KEY_COST if self.device.type == "cuda" else 0  # only a GPU's cache takes the free memory

    def grow(self, text: Text, length: int) -> None:
        for _ in range(text.pages_short_of(length)):
            page = self.free.pop()
            self._dirty.append(page)
            text.pages.append(page)

    def release(self, text: Text) -> None:
        self.states.release(text.state)
        self.free += text.pages[text.borrowed :]

    def copy(self, pairs: list[tuple[Text, Text]]) -> None:
        """The second text of each pair now holds what the first does. It has the pages for that already."""
        self._clear_new_pages()
        moves = []
        for source, text in pairs:
            columns = range(text.borrowed, pages_for(source.length))
            moves += [(source.pages[column], text.pages[column]) for column in columns]
            text.length = source.length
            self.states.copy(source.state, to=text.state)
        for start in range(0, len(moves), _COPIED_PAGES):
            sources, targets = torch.tensor(moves[start : start + _COPIED_PAGES], device=self.device).T
            self.memory.index_copy_(2, targets, self.memory.index_select(2, sources))

    def _clear_new_pages(self) -> None:
        """Attention multiplies unused slots by 0, and stray memory may hold NaN."""
        if self._dirty:
            self.memory.index_fill_(2, torch.tensor(self._dirty, device=self.device), 0)
            self._dirty = []

    def page_table(self, texts: list[Text], columns: int) -> Tensor:  # [texts, columns]
        table = np.zeros((len(texts), columns), dtype=np.int64)
        for row, text in enumerate(texts):
            table[row, : len(text.pages)] = text.pages
        return torch.from_numpy(table).to(self.device)

    def read(self, unread: list[Unread]) -> None:
        """Run prompts and observations through the model, in order, and keep their keys and values."""
        self._clear_new_pages()
        batch: list[Unread] = []
        count = 0.0
        for each in unread:
            cost = len(each.tokens) + self.key_cost * each.text.length
            if batch and count + cost > PREFILL_TOKENS:
                self._read_together(batch)
                batch, count = [], 0
            batch.append(each)
            count += cost
        if batch:
            self._read_together(batch)

    def _read_together(self, unread: list[Unread]) -> None:
        texts = [text for text, _ in unread]
        spans = [attention.Span(text.length, text.length + len(tokens)) for text, tokens in unread]
        table = self.page_table(texts, max(len(text.pages) for text in texts))
        start, stop = table.new_tensor(spans).T[..., None]
        time = torch.arange(max(span.stop for span in spans), device=self.device)
        slots = time.minimum(stop - 1)  # [texts, time]
        places = table.gather(1, slots // PAGE) * PAGE + slots % PAGE
        is_new = (time >= start) & (time < stop)
        new_page, new_slot = places[is_new] // PAGE, places[is_new] % PAGE  # [tokens] each

        @functools.cache
        def planned(window: int | None) -> tuple[attention.Unpadded | attention.Bundles, Tensor, Tensor]:
            plan = attention.plan(spans, places, self.dtype, self.memory.shape[-1] // PAGE, window)
            return plan, plan.keys // PAGE, plan.keys % PAGE

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
            plan, page, slot = planned(window)
            keys, values = keys_and_values(self.memory[layer])
            keys[new_page, :, :, new_slot], values[new_page, :, new_slot] = k.to(keys.dtype), v.to(keys.dtype)
            k, v = keys[page, :, :, slot], values[page, :, slot]
            return plan.attend(q, k.to(q.dtype).contiguous(), v.to(q.dtype).contiguous())

        def no_logits(hidden: Tensor, weight: Tensor) -> None:
            """The policy does not choose these tokens."""

        tokens = table.new_tensor([token for each in unread for token in each.tokens])
        reading = self.states.reading(attend, [text.state for text in texts], [len(each.tokens) for each in unread])
        self.model(tokens, time.expand_as(is_new)[is_new], reading, read=no_logits)
        for text, span in zip(texts, spans, strict=True):
            text.length = span.stop
