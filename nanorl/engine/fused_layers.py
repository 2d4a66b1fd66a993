"""model.py's norm, rotation and gate, with their gradients written by hand.

Autograd makes a new tensor for every step of these formulas, and keeps many of them for the backward pass. Here they
take fewer passes over memory, and keep only their inputs. On a GPU, each is one Triton kernel.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nanorl import model as plain
from nanorl.engine.edits import is_edited, is_plain
from nanorl.engine.experts import GroupedMatrices
from nanorl.engine.self_check import SMALL_WIDTH, falling_back, has_triton, waves
from nanorl.families.family import allows
from nanorl.families.qwen3_moe import Matrices
from nanorl.model import MLP, Architecture, Attend, Attention, Block, Norm, Transformer, precise


def applies_to(arch: Architecture) -> bool:
    return arch.width >= SMALL_WIDTH and allows(arch, "fused layers") and not is_edited("model")


def fuse(model: Transformer) -> None:
    """Change only how the layers compute. Their weights and their names stay, and so do a family's own layers."""
    fused: dict[type, type] = {Norm: FusedNorm, MLP: FusedMLP, Block: FusedBlock, Matrices: GroupedMatrices}
    if model.arch.rope_share == 1:  # the fused rotation turns whole heads
        fused[Attention] = FusedAttention
    for layer in model.modules():
        if type(layer) in fused:
            layer.__class__ = fused[type(layer)]


def _plain_code() -> tuple[Any, ...]:
    return Norm.forward, Attention.forward, MLP.forward, Block.forward, plain.rotate


def _is_patched() -> bool:
    """A notebook may replace a method after its model was built."""
    return _plain_code() != _AS_IMPORTED


_AS_IMPORTED = _plain_code()


class FusedNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        if _is_patched():
            return super().forward(x)
        return _run(_Norm, x, self.weight, self.eps)


class FusedAttention(Attention):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, onto: Tensor | None = None) -> Tensor:
        if _is_patched():
            return super().forward(x, cos, sin, attend)
        heads, kv_heads, _ = self.heads
        qk, v = self.qkv(x).view(len(x), sum(self.heads), -1).split([heads + kv_heads, kv_heads], dim=1)
        if not (is_plain(self.q_norm, nn.Identity) and is_plain(self.k_norm, nn.Identity)):
            q, k = qk.split([heads, kv_heads], dim=1)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], dim=1)
        q, k = _run(_Rotation, qk, cos, sin).split([heads, kv_heads], dim=1)
        return _output(self.out, attend(self.layer, q, k, v).flatten(1), onto)


class FusedMLP(MLP):
    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        if _is_patched():
            return super().forward(x)
        return _output(self.down, _run(_Gate, self.up(x)), onto)


class FusedBlock(Block):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        adds_in_place = x.is_cuda and torch.is_inference_mode_enabled()
        is_ours = is_plain(self.attention, FusedAttention) and is_plain(self.mlp, FusedMLP) and not _is_patched()
        if not (adds_in_place and is_ours):
            return super().forward(x, cos, sin, attend)
        x = self.attention(self.attention_norm(x), cos, sin, attend, onto=x)
        return self.mlp(self.mlp_norm(x), onto=x)


def _output(layer: nn.Linear, x: Tensor, onto: Tensor | None) -> Tensor:
    """While a GPU samples, the matrix product adds itself `onto` the residual stream, in place. That saves a kernel."""
    if onto is None:
        return layer(x)
    if is_plain(layer, nn.Linear) and layer.bias is None and adds_in_float32(x.device, x.dtype):
        return torch.addmm(onto, x, layer.weight.T, out_dtype=torch.float32, out=onto)
    return onto + layer(x)


@functools.cache
def adds_in_float32(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype.itemsize != 2:
        return False
    with falling_back("matrix products with a float32 result"):
        x, total = waves(16, 16, device=device, dtype=dtype), waves(16, 16, device=device)
        expected = total + x @ x.T
        torch.addmm(total, x, x.T, out_dtype=torch.float32, out=total)
        torch.testing.assert_close(total, expected, atol=0.05, rtol=0)
        return True
    return False


def _run(function: Any, *inputs: Any) -> Tensor:
    """`apply` takes as long as a decode step's norm itself, so it is skipped where no gradient is wanted."""
    return function.apply(*inputs) if torch.is_grad_enabled() else function.forward(None, *inputs)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, inverse_rms = operations(x.device, weight.dtype).norm_forward(x, weight, eps)
        if ctx:
            ctx.save_for_backward(x, weight, inverse_rms)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return *operations(d_y.device, d_y.dtype).norm_backward(d_y, *ctx.saved_tensors), None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx:
            ctx.save_for_backward(cos, sin)
        return operations(x.device, x.dtype).rotate(x, cos, sin, 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        """The transpose of a rotation is the rotation back."""
        return operations(d_y.device, d_y.dtype).rotate(d_y, *ctx.saved_tensors, -1.0), None, None


class _Gate(torch.autograd.Function):
    """silu(gate) * up, where those two are the halves of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if ctx:
            ctx.save_for_backward(x)
        return operations(x.device, x.dtype).gate_forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return operations(d_y.device, d_y.dtype).gate_backward(d_y, *ctx.saved_tensors)


# The plain PyTorch twins of kernels/norm_and_rope.py and kernels/gate.py.


def norm_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """y = weight * u, with u = x / rms(x). It also returns 1 / rms(x), which the backward pass reuses."""
    x = precise(x)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    inverse_rms = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
    return (x * inverse_rms).mul_(weight).to(weight.dtype), inverse_rms


def norm_backward(d_y: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    """d weight = sum(d_y * u), and d x = (d_u - u * mean(d_u * u)) / rms(x), with d_u = weight * d_y."""
    unit, weight, d_y = x * inverse_rms, precise(weight), precise(d_y)
    product = d_y * unit
    mean = (product @ weight)[..., None] / x.shape[-1]
    d_x = unit.mul_(-mean).addcmul_(d_y, weight).mul_(inverse_rms)
    return d_x.to(x.dtype), product.flatten(0, -2).sum(0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:  # x: [tokens, heads, head_dim]
    """Each pair (a, b) becomes (a cos - b sin, b cos + a sin). A `direction` of -1 turns it the other way."""
    halves = precise(x).unflatten(-1, (2, -1))
    turned = halves * cos[:, :, None]
    (a, b), (new_a, new_b) = halves.unbind(2), turned.unbind(2)
    new_a.addcmul_(b, sin, value=-direction)
    new_b.addcmul_(a, sin, value=direction)
    return turned.flatten(2).to(x.dtype)


def gate_forward(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def gate_backward(d_y: Tensor, x: Tensor) -> Tensor:
    d_x = torch.empty_like(x)
    (gate, up), (d_gate, d_up) = x.chunk(2, dim=-1), d_x.chunk(2, dim=-1)
    torch.ops.aten.silu.out(gate, out=d_up).mul_(d_y)
    torch.ops.aten.silu_backward.grad_input(torch.mul(d_y, up, out=d_gate), gate, grad_input=d_gate)
    return d_x


class Operations(NamedTuple):
    norm_forward: Callable[..., Any]
    norm_backward: Callable[..., Any]
    rotate: Callable[..., Any]
    gate_forward: Callable[..., Any]
    gate_backward: Callable[..., Any]


TWINS = Operations(norm_forward, norm_backward, rotate, gate_forward, gate_backward)


@functools.cache
def operations(device: torch.device, dtype: torch.dtype) -> Operations:
    """The Triton kernels where they apply and work, and otherwise their twins."""
    if has_triton(device) and dtype != torch.float64:
        with falling_back("the Triton kernels for norms, RoPE and the gate"), torch.no_grad():
            from nanorl.kernels import gate
            from nanorl.kernels.norm_and_rope import norm_backward, norm_forward, rotate

            kernels = Operations(norm_forward, norm_backward, rotate, gate.gate_forward, gate.gate_backward)
            x, angles = waves(7, 3, 24, device=device, dtype=dtype), waves(7, 1, 12, device=device)
            results = []
            for each in (kernels, TWINS):
                y, inverse_rms = each.norm_forward(x.float(), x[0, 0], 1e-5)
                gradients = each.norm_backward(x.cos(), x.float(), x[0, 0], inverse_rms)
                gated = each.gate_forward(x[0]), each.gate_backward(x[1, :, :12], x[0])
                results.append([y, *gradients, *gated, each.rotate(x, angles.cos(), angles.sin(), -1.0)])
            torch.testing.assert_close(*results, atol=0.02, rtol=0.02)
            return kernels
    return TWINS
