"""Attention for one new token of each row, over a cache in pages. Each row reads its own pages, and no others.

A GPU has kernels/paged_attention.py for this. Here is its twin in PyTorch, which copies no key either.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.engine.self_check import falling_back, has_triton, waves
from nanorl.model import Architecture, Attend

PAGE = 32  # tokens
_ROWS_FOR_PRODUCTS = 4  # with fewer, copying their common pages costs more than it saves


class Slots(NamedTuple):
    """Where the keys and values of each row lie."""

    page_table: Tensor  # [rows, columns]: the row's pages, in order
    first: Tensor  # [rows]: the slot of the first token that it sees, counted along those pages
    newest: Tensor  # [rows]: the slot for the token that is being decoded


def with_windows(attend_to: Callable[[Slots], Attend], slots: Slots) -> Attend:
    """In a layer with a sliding window, a row's text seems to begin `window` tokens before its end."""

    @functools.cache
    def within(window: int | None) -> Attend:
        return attend_to(slots._replace(first=slots.first.maximum(slots.newest + 1 - window)) if window else slots)

    return lambda layer, q, k, v, window=None: within(window)(layer, q, k, v)


def keys_and_values(layer: Tensor) -> tuple[Tensor, Tensor]:  # [2, pages, kv_heads, PAGE * head_dim]
    """A page of keys is stored transposed, as [head_dim, PAGE], and a page of values as [PAGE, head_dim]."""
    return layer[0].unflatten(-1, (-1, PAGE)), layer[1].unflatten(-1, (PAGE, -1))


def in_pytorch(memory: Tensor, slots: Slots, heads: int) -> Attend:
    """`embedding_bag` adds up chosen lines of a matrix, each with a weight. Both of attention's products are such sums.

    The scores of a page are its lines of keys, weighted by the query. The output is the lines of values, weighted by
    the probabilities. The pages that all the rows share, as of a system prompt, take two matrix products instead.
    """
    kv_heads, head_dim = memory.shape[3], memory.shape[4] // PAGE
    arange = functools.partial(torch.arange, device=memory.device, dtype=torch.int32)
    newest_column, newest_slot = slots.newest // PAGE, slots.newest % PAGE  # [rows] each
    newest_page = slots.page_table.gather(1, newest_column[:, None])[:, 0]
    columns = int(newest_column.max()) + 1
    time = arange(columns * PAGE)
    hidden = (time < slots.first[:, None, None]) | (time > slots.newest[:, None, None])  # [rows, 1, time]

    # There is a bag for each row, head and column of the page table. It is empty if the row sees no such page.
    in_use = (arange(columns) >= slots.first[:, None] // PAGE) & (arange(columns) <= newest_column[:, None])
    table = slots.page_table[:, :columns]
    is_common = (in_use & (table == table[0])).all(0) & (len(table) >= _ROWS_FOR_PRODUCTS)  # [columns]
    common_pages = table[0, : int(is_common.cumprod(0).sum())]
    common = len(common_pages) * PAGE
    in_use[:, : len(common_pages)] = False
    in_use = in_use[:, None].expand(-1, heads, -1)
    row, head, column = in_use.nonzero(as_tuple=True)  # [bags in use] each
    query = row * heads + head
    bag = query * columns + column
    block = (slots.page_table[row, column] * kv_heads + head // (heads // kv_heads)).int()[:, None]
    key_lines = (block * head_dim + arange(head_dim)).flatten()
    value_lines = (block * PAGE + arange(PAGE)).flatten()
    bags_before = F.pad(in_use.flatten().cumsum(0), (1, -1)).int()
    key_offsets, value_offsets = bags_before * head_dim, bags_before[::columns] * PAGE

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = keys_and_values(memory[layer])
        keys[newest_page, :, :, newest_slot] = k.to(keys.dtype)
        values[newest_page, :, newest_slot] = v.to(keys.dtype)
        scaled = (q.to(keys.dtype) * head_dim**-0.5).flatten(0, 1)
        scores = _weighted_sums(keys, key_lines, key_offsets, scaled.index_select(0, query))
        scores = scores.view(len(q), kv_heads, -1, len(time))  # [rows, kv_heads, query heads of each, time]
        if common:
            queries = scaled.view(len(q), kv_heads, -1, head_dim)
            scores[..., :common] = torch.einsum("rkhd,pkds->rkhps", queries, keys[common_pages]).flatten(3)
        p = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(-1)
        out = _weighted_sums(values, value_lines, value_offsets, p.view(-1, PAGE).index_select(0, bag))
        if common:
            common_values = values[common_pages].transpose(0, 1).flatten(1, 2)
            out += torch.einsum("rkht,ktd->rkhd", p[..., :common], common_values).reshape(out.shape)
        return out.view(q.shape).to(q.dtype)

    return attend


def _weighted_sums(pages: Tensor, lines: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(lines, pages.flatten(0, 2), offsets, mode="sum", per_sample_weights=weights.flatten())


def addresses_of(memory: Tensor) -> Tensor:  # [layers, 2]
    """The kernel finds the cache through these. So a CUDA graph that holds the kernel outlives any one cache."""
    return torch.tensor([[part.data_ptr() for part in layer] for layer in memory], device=memory.device)


def in_triton(addresses: Tensor, slots: Slots) -> Attend:
    from nanorl.kernels import paged_attention

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return paged_attention.attend(q, k, v, addresses[layer], *slots, page_size=PAGE)

    return attend


def cache_dtype(arch: Architecture, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The twin's scores have the cache's dtype. bf16 would round a score of 30 by up to 0.06, so it needs float32."""
    return dtype if kernel_works(arch, device, dtype) else torch.promote_types(dtype, torch.float32)


@functools.cache
def kernel_works(arch: Architecture, device: torch.device, dtype: torch.dtype) -> bool:
    """It is compiled for each shape of head, so it is checked for each."""
    if not has_triton(device) or dtype == torch.float64:
        return False
    advice = "So sampling has no CUDA graphs, and a float32 KV cache. Triton needs a C compiler, such as gcc."
    with falling_back("the Triton kernels for decoding", advice):
        memory = waves(1, 2, 5, arch.kv_heads, PAGE * arch.head_dim, device=device, dtype=dtype)
        q = waves(2, arch.heads, arch.head_dim, device=device, dtype=dtype)
        k, v = q[:, : arch.kv_heads].cos(), q[:, : arch.kv_heads].sin()
        table, first, newest = [[3, 1, 4], [2, 0, 0]], [5, 0], [2 * PAGE + 3, 0]
        slots = Slots(*(torch.tensor(values, device=device) for values in (table, first, newest)))
        exact = memory.to(torch.float32, copy=True)
        expected = in_pytorch(exact, slots, arch.heads)(0, q, k, v)
        fused = in_triton(addresses_of(memory), slots)(0, q, k, v)
        torch.testing.assert_close((fused, memory.float()), (expected, exact), atol=0.02, rtol=0.02)
        return True
    return False
