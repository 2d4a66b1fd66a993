"""Attention for one new token of each row, over a KV cache in pages. Its twin is in engine/decode_attention.py.

One program takes one row and one key head, with all the query heads that share it. It walks along the pages that
the row sees, with the same online softmax as log_softmax.py. Few rows would leave most of a GPU idle, so then several
programs split a row's pages between them (Flash-Decoding, Dao et al. 2023).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BUSY_PROGRAMS = 512  # about enough to fill a large GPU
MAX_SPLITS = 16
OPTIONS = {"num_warps": 2, "num_stages": 5}  # tuned on an H100. The stages load pages ahead of their use.


@triton.jit
def attend_kernel(
    q: tl.tensor,
    new_k: tl.tensor,
    new_v: tl.tensor,
    addresses: tl.tensor,
    page_table: tl.tensor,
    first: tl.tensor,
    newest: tl.tensor,
    out: tl.tensor,
    log_z: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    table_stride: int,
    scale: float,
    PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    # The compiler cannot see that these addresses are aligned, and would read one number at a time.
    keys = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(q.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(q.dtype.element_ty)), 16)
    first_slot, newest_slot = tl.load(first + row).to(tl.int32), tl.load(newest + row).to(tl.int32)
    query, feature, offset = tl.arange(0, QUERIES), tl.arange(0, FEATURES), tl.arange(0, PAGE)
    head = kv_head * GROUP + query
    is_feature = feature < HEAD_DIM
    is_real = (query < GROUP)[:, None] & is_feature[None, :]
    queries = tl.load(q + row * q_stride + head[:, None] * HEAD_DIM + feature[None, :], mask=is_real, other=0.0)

    skipped = first_slot // PAGE  # the pages that lie before a sliding window. Columns and slots count from there.
    pages = page_table + row * table_stride + skipped
    first_slot, newest_slot = first_slot - skipped * PAGE, newest_slot - skipped * PAGE
    newest_column = newest_slot // PAGE
    if newest_column % splits == split:  # the program that will read the new key and value stores them
        block = (tl.load(pages + newest_column) * kv_heads + kv_head) * (PAGE * HEAD_DIM)
        key = tl.load(new_k + row * k_stride + kv_head * HEAD_DIM + feature, mask=is_feature)
        value = tl.load(new_v + row * v_stride + kv_head * HEAD_DIM + feature, mask=is_feature)
        tl.store(keys + block + feature * PAGE + newest_slot % PAGE, key, mask=is_feature)
        tl.store(values + block + newest_slot % PAGE * HEAD_DIM + feature, value, mask=is_feature)
    tl.debug_barrier()  # other threads of this program read what these have written

    top = tl.full((QUERIES,), -1e30, tl.float32)  # finite, so that a split without pages never computes inf - inf
    total = tl.zeros((QUERIES,), tl.float32)
    weighted = tl.zeros((QUERIES, FEATURES), tl.float32)
    for column in range(split, newest_column + 1, splits):
        block = (tl.load(pages + column) * kv_heads + kv_head) * (PAGE * HEAD_DIM)
        k = tl.load(keys + block + feature[:, None] * PAGE + offset[None, :], mask=is_feature[:, None], other=0.0)
        v = tl.load(values + block + offset[:, None] * HEAD_DIM + feature[None, :], mask=is_feature[None, :], other=0.0)
        slot = column * PAGE + offset
        visible = (slot >= first_slot) & (slot <= newest_slot)
        scores = tl.where(visible[None, :], tl.dot(queries, k, input_precision="ieee") * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp(scores - new_top[:, None])  # [QUERIES, PAGE]
        rescale = tl.exp(top - new_top)  # the earlier sums were relative to the old top
        total = rescale * total + tl.sum(p, 1)
        weighted = rescale[:, None] * weighted + tl.dot(p.to(v.dtype), v, input_precision="ieee")
        top = new_top

    total = tl.where(total == 0, 1.0, total)  # a split without pages gives 0, and its log Z of -1e30 gives it no share
    place = (row * kv_heads * GROUP + head) * splits + split
    tl.store(out + place[:, None] * HEAD_DIM + feature[None, :], weighted / total[:, None], mask=is_real)
    tl.store(log_z + place, top + tl.log(total), mask=query < GROUP)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    log_z: tl.tensor,
    out: tl.tensor,
    HEAD_DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """For one row and head, each split counts by its share of the softmax."""
    head, feature = tl.program_id(0).to(tl.int64), tl.arange(0, FEATURES)
    place = head * SPLITS + tl.arange(0, SPLITS)
    each_log_z = tl.load(log_z + place)
    share = tl.exp(each_log_z - tl.max(each_log_z, 0))
    part = tl.load(parts + place[:, None] * HEAD_DIM + feature[None, :], mask=feature[None, :] < HEAD_DIM, other=0.0)
    merged = tl.sum(share[:, None] * part, 0) / tl.sum(share, 0)
    tl.store(out + head * HEAD_DIM + feature, merged, mask=feature < HEAD_DIM)


def attend(
    q: Tensor,  # [rows, heads, head_dim]
    k: Tensor,  # [rows, kv_heads, head_dim]: they are written to the cache first
    v: Tensor,
    addresses: Tensor,  # [2]: of this layer's keys and values
    page_table: Tensor,  # [rows, columns]
    first: Tensor,  # [rows]
    newest: Tensor,  # [rows]
    page_size: int,
) -> Tensor:
    (rows, heads, head_dim), kv_heads = q.shape, k.shape[1]
    q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (q, k, v))
    page_table, first, newest = page_table.contiguous(), first.contiguous(), newest.contiguous()
    columns, group = page_table.shape[1], heads // kv_heads
    features = max(16, triton.next_power_of_2(head_dim))  # tl.dot adds up at least 16 products
    splits = triton.next_power_of_2(max(1, min(MAX_SPLITS, columns, BUSY_PROGRAMS // (rows * kv_heads))))
    out = q.new_empty(q.shape)
    parts = q.new_empty(rows, heads, splits, head_dim, dtype=torch.float32) if splits > 1 else out
    log_z = q.new_empty(rows, heads, splits, dtype=torch.float32)
    tensors = (q, k, v, addresses, page_table, first, newest, parts, log_z)
    strides = (q.stride(0), k.stride(0), v.stride(0), columns)
    sizes = (page_size, head_dim, features, group, triton.next_power_of_2(group))
    attend_kernel[rows, kv_heads, splits](*tensors, *strides, head_dim**-0.5, *sizes, **OPTIONS)
    if splits > 1:
        merge_kernel[(rows * heads,)](parts, log_z, out, head_dim, features, splits, num_warps=1)
    return out
