"""Drawing a token, with its log-prob and the entropy, in one pass over the logits. Its twin is in engine/decoder.py.

Drawing a token is drawing a block of the vocabulary, and then a token within that block. The first kernel finds
log_softmax.py's three numbers for every block. The second joins them, and reads only the drawn block again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def scaled_block(
    logits: tl.tensor, block: tl.tensor, temperature: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    column = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + column, mask=column < VOCAB, other=-float("inf")).to(tl.float32) / temperature


@triton.jit
def land(weight: tl.tensor, landing: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Lay the weights end to end. In which does `landing` lie, and how far in? Rounding never picks a weight of 0."""
    index, edge = tl.arange(0, SIZE), tl.cumsum(weight, 0)
    last = tl.max(tl.where(weight > 0, index, 0), 0)
    found = tl.min(tl.where((edge >= landing) & (weight > 0), index, last), 0)
    return found, landing - tl.sum(tl.where(index == found, edge - weight, 0.0), 0)


@triton.jit
def blocks_kernel(
    logits: tl.tensor, sums: tl.tensor, temperature: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    z = scaled_block(logits + row * VOCAB, block, temperature, VOCAB, BLOCK)
    top = tl.maximum(tl.max(z, 0), -1e30)  # finite, so that a block of -inf never computes inf - inf
    shifted = tl.where(z - top < -1e4, -1e4, z - top)  # exp gives 0 there; 0 * -inf would be NaN
    weight = tl.exp(shifted)
    sums += 3 * (row * tl.num_programs(1) + block)
    tl.store(sums, top)
    tl.store(sums + 1, tl.sum(weight, 0))
    tl.store(sums + 2, tl.sum(weight * shifted, 0))


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    sums: tl.tensor,
    uniform: tl.tensor,
    chosen: tl.tensor,
    logp: tl.tensor,
    entropy: tl.tensor,
    temperature: float,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    row, block, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS), tl.cdiv(VOCAB, BLOCK)
    logits += row * VOCAB
    sums += 3 * (row * blocks + block)
    tops = tl.load(sums, mask=block < blocks, other=-1e30)
    top = tl.max(tops, 0)
    rescale = tl.exp(tops - top)  # each block's sums were relative to its own top
    totals = rescale * tl.load(sums + 1, mask=block < blocks, other=0.0)
    moments = rescale * tl.load(sums + 2, mask=block < blocks, other=0.0) + (tops - top) * totals
    total = tl.sum(totals, 0)

    drawn_block, rest = land(totals, tl.load(uniform + row) * total, PADDED_BLOCKS)
    offset, _ = land(tl.exp(scaled_block(logits, drawn_block, temperature, VOCAB, BLOCK) - top), rest, BLOCK)
    token = drawn_block * BLOCK + offset
    tl.store(chosen + row, token)
    tl.store(logp + row, tl.load(logits + token).to(tl.float32) / temperature - top - tl.log(total))
    tl.store(entropy + row, tl.log(total) - tl.sum(moments, 0) / total)


def draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    logits, (rows, vocab) = logits.contiguous(), logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    sums = logits.new_empty(rows, blocks, 3, dtype=torch.float32)
    chosen, logp, entropy = sums.new_empty(rows, dtype=torch.int64), sums.new_empty(rows), sums.new_empty(rows)
    shared = (float(temperature), vocab, BLOCK)
    blocks_kernel[rows, blocks](logits, sums, *shared)
    tensors = (logits, sums, uniform.contiguous(), chosen, logp, entropy)
    draw_kernel[(rows,)](*tensors, *shared, triton.next_power_of_2(blocks))
    return chosen, logp, entropy
