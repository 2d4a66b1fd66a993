"""RMSNorm and RoPE, each as one pass over its input. Their twins are in engine/fused_layers.py, with the equations.

One program handles one row of the input, in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS_OF_A_SUM = 16  # the weight's gradient is a sum over rows. A program adds up this many, and PyTorch the rest.


@triton.jit
def norm_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    inverse_rms: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_real = column < WIDTH
    values = tl.load(x + row * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values, 0) / WIDTH + eps)
    gain = tl.load(weight + column, mask=is_real, other=0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, values * scale * gain, mask=is_real)
    tl.store(inverse_rms + row, scale)


@triton.jit
def norm_backward_kernel(
    d_y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    inverse_rms: tl.tensor,
    d_x: tl.tensor,
    d_weight: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    d_gain = tl.zeros((BLOCK,), tl.float32)
    for offset in range(ROWS):
        row = program * ROWS + offset
        is_real = column < tl.where(row < rows, WIDTH, 0)
        scale = tl.load(inverse_rms + row, mask=row < rows, other=0.0)
        unit = tl.load(x + row * WIDTH + column, mask=is_real, other=0.0).to(tl.float32) * scale
        gradient = tl.load(d_y + row * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
        d_gain += gradient * unit
        d_unit = gradient * gain
        tl.store(d_x + row * WIDTH + column, scale * (d_unit - unit * tl.sum(d_unit * unit, 0) / WIDTH), mask=is_real)
    tl.store(d_weight + program * WIDTH + column, d_gain, mask=column < WIDTH)


@triton.jit
def rotate_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    y: tl.tensor,
    x_stride: int,
    direction: float,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, PAIR_BLOCK)[None, :]
    is_real = (head < HEADS) & (pair < PAIRS)
    c = tl.load(cos + token * PAIRS + pair, mask=pair < PAIRS, other=0.0)
    s = tl.load(sin + token * PAIRS + pair, mask=pair < PAIRS, other=0.0) * direction
    place = head * 2 * PAIRS + pair
    a = tl.load(x + token * x_stride + place, mask=is_real, other=0.0).to(tl.float32)
    b = tl.load(x + token * x_stride + place + PAIRS, mask=is_real, other=0.0).to(tl.float32)
    y += token * (HEADS * 2 * PAIRS)
    tl.store(y + place, a * c - b * s, mask=is_real)
    tl.store(y + place + PAIRS, b * c + a * s, mask=is_real)


def norm_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    y = x.new_empty(x.shape, dtype=weight.dtype)
    inverse_rms = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    norm_forward_kernel[(inverse_rms.numel(),)](x.contiguous(), weight, y, inverse_rms, float(eps), width, block)
    return y, inverse_rms


def norm_backward(d_y: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = inverse_rms.numel(), x.shape[-1]
    d_x = x.new_empty(x.shape)
    d_weight = x.new_empty(triton.cdiv(rows, ROWS_OF_A_SUM), width, dtype=torch.float32)
    tensors = (d_y.contiguous(), x.contiguous(), weight, inverse_rms, d_x, d_weight)
    norm_backward_kernel[(len(d_weight),)](*tensors, rows, width, triton.next_power_of_2(width), ROWS_OF_A_SUM)
    return d_x, d_weight.sum(0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    x = x if x[0].is_contiguous() else x.contiguous()
    tokens, heads, pairs = len(x), x.shape[1], cos.shape[-1]
    y = x.new_empty(x.shape)
    blocks = (triton.next_power_of_2(heads), triton.next_power_of_2(pairs))
    rotate_kernel[(tokens,)](x, cos.contiguous(), sin.contiguous(), y, x.stride(0), direction, heads, pairs, *blocks)
    return y
