"""The MLP's gate, silu(gate) * up, as one pass in each direction. Its twins are in engine/fused_layers.py.

A row of x holds the gate, and then `up`. One program handles a block of each, in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def forward_kernel(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = column < WIDTH
    gate = tl.load(x + 2 * row * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=is_real)


@triton.jit
def backward_kernel(d_y: tl.tensor, x: tl.tensor, d_x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = column < WIDTH
    gate = tl.load(x + 2 * row * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
    gradient = tl.load(d_y + row * WIDTH + column, mask=is_real, other=0.0).to(tl.float32)
    s = tl.sigmoid(gate)  # silu(g) = g s, and its slope is s (1 + g (1 - s))
    tl.store(d_x + 2 * row * WIDTH + column, gradient * up * s * (1 + gate * (1 - s)), mask=is_real)
    tl.store(d_x + (2 * row + 1) * WIDTH + column, gradient * gate * s, mask=is_real)


def gate_forward(x: Tensor) -> Tensor:  # [tokens, 2 * width] -> [tokens, width]
    tokens, width = len(x), x.shape[1] // 2
    y = x.new_empty(tokens, width)
    forward_kernel[tokens, triton.cdiv(width, BLOCK)](x.contiguous(), y, width, BLOCK)
    return y


def gate_backward(d_y: Tensor, x: Tensor) -> Tensor:
    tokens, width = d_y.shape
    d_x = x.new_empty(x.shape)
    backward_kernel[tokens, triton.cdiv(width, BLOCK)](d_y.contiguous(), x.contiguous(), d_x, width, BLOCK)
    return d_x
