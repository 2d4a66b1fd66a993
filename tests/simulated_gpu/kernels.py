"""Triton's kernels. The interpreter is slow, so each has a stand-in here, which fills the same outputs with PyTorch.

A stand-in takes the kernel's arguments by their names. A kernel that has none runs in the interpreter.
"""

import functools
import importlib
import os
from pathlib import Path
from unittest import mock

import torch

from nanorl.engine import chunked_logits, decoder, fused_layers
from tests.simulated_gpu.card import LIBRARY, tensors_in, unwatched

# Triton chooses its interpreter at import. Afterwards the variable must go, or CPU tensors would get the kernels too.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton.experimental.gluon  # noqa: F401  (the interpreter would import it later)
    from triton.runtime.interpreter import InterpretedFunction

    for path in Path(LIBRARY, "kernels").glob("*.py"):
        importlib.import_module(f"nanorl.kernels.{path.stem}")


def launching_on(card, interpret):
    """A context in which `kernel[grid](...)` runs on the card."""
    in_interpreter = InterpretedFunction.run

    def run(kernel, grid, **arguments):
        # The decode kernel finds the cache through bare addresses, and nothing but this would notice a stale one.
        addresses = arguments["addresses"].tolist() if "addresses" in arguments else []
        cache = [card.at_address(address, arguments["q"].dtype) for address in addresses]
        card.before_writing(tensors_in([*arguments.values(), cache]))
        stand_in = STAND_INS.get(f"{kernel.fn.__module__.removeprefix('nanorl.kernels.')}.{kernel.__name__}")
        if interpret or not stand_in:
            in_interpreter(kernel, grid=grid, warmup=False, **arguments)
        else:
            stand_in(**arguments, cache=cache)

    def launch(kernel, *args, grid, warmup, **kwargs):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        function = functools.partial(run, kernel, grid)
        with card.stream, unwatched(), torch.inference_mode():
            if not all(map(card.allocation, tensors_in(arguments.values()))):
                raise card.error(f"{kernel.__name__} cannot read a tensor on the cpu")
            function(**arguments)
            card.launch(function, (), arguments)

    return mock.patch.object(InterpretedFunction, "run", launch)


def _fill(outputs, values):
    for output, value in zip(outputs, values, strict=True):
        output.copy_(value)


def softmax_forward(logits, chosen, logp, entropy, log_z, temperature, **_):
    _fill((logp, entropy, log_z), chunked_logits.softmax_forward(logits, chosen, temperature))


def softmax_backward(logits, chosen, entropy, log_z, d_logp, d_entropy, d_logits, temperature, **_):
    d_logits.copy_(chunked_logits.softmax_backward(logits, chosen, temperature, entropy, log_z, d_logp, d_entropy))


def draw(logits, uniform, chosen, logp, entropy, temperature, **_):
    # The extra rows of a graph have 0, and the kernel never draws a token that has no probability.
    _fill((chosen, logp, entropy), decoder.draw_in_pytorch(logits, uniform.clamp(min=1e-30), temperature))


def norm_forward(x, weight, y, inverse_rms, eps, **_):
    _fill((y, inverse_rms), fused_layers.norm_forward(x, weight, eps))


def norm_backward(d_y, x, weight, inverse_rms, d_x, d_weight, **_):
    """The caller adds up the rows of `d_weight`."""
    _fill((d_x, d_weight.zero_()[0]), fused_layers.norm_backward(d_y, x, weight, inverse_rms))


def attend(q, new_k, new_v, cache, page_table, first, newest, out, log_z, scale, PAGE, **_):
    """Each split gets the whole result, so `merge` may take any of them."""
    rows, kv_heads, head_dim = new_k.shape
    numbers = (int(page_table.max()) + 1) * kv_heads * PAGE * head_dim
    keys = cache[0][:numbers].view(-1, kv_heads, head_dim, PAGE)
    values = cache[1][:numbers].view(-1, kv_heads, PAGE, head_dim)
    newest_page = page_table[torch.arange(rows), newest // PAGE]
    keys[newest_page, :, :, newest % PAGE], values[newest_page, :, newest % PAGE] = new_k, new_v

    # Rows of the same length in pages go together. Like the kernel, they read their pages whole, and no others.
    for length in (newest // PAGE + 1).unique().tolist():
        row = (newest // PAGE + 1 == length).nonzero()[:, 0]
        pages, slot = page_table[row, :length], torch.arange(length * PAGE)
        k = keys[pages].float()  # [rows, pages, kv_heads, head_dim, PAGE]
        v = values[pages].transpose(1, 2).flatten(2, 3).float()  # [rows, kv_heads, slots, head_dim]
        queries = q[row].float().view(len(row), 1, kv_heads, -1, head_dim)
        scores = (queries @ k * scale).permute(0, 2, 3, 1, 4).flatten(3)  # [rows, kv_heads, queries, slots]
        hidden = (slot < first[row, None]) | (slot > newest[row, None])
        result = scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(-1) @ v
        out.view(*log_z.shape, head_dim)[row] = result.flatten(1, 2)[:, :, None].to(out.dtype)


STAND_INS = {
    "log_softmax.forward_kernel": softmax_forward,
    "log_softmax.backward_kernel": softmax_backward,
    "draw.blocks_kernel": lambda **_: None,  # `draw` does not need its sums
    "draw.draw_kernel": draw,
    "norm_and_rope.norm_forward_kernel": norm_forward,
    "norm_and_rope.norm_backward_kernel": norm_backward,
    "norm_and_rope.rotate_kernel": lambda x, cos, sin, y, direction, **_: y.copy_(
        fused_layers.rotate(x, cos, sin, direction)
    ),
    "gate.forward_kernel": lambda x, y, **_: y.copy_(fused_layers.gate_forward(x)),
    "gate.backward_kernel": lambda d_y, x, d_x, **_: d_x.copy_(fused_layers.gate_backward(d_y, x)),
    "paged_attention.attend_kernel": attend,
    "paged_attention.merge_kernel": lambda parts, out, **_: out.copy_(parts[:, :, 0]),
}
