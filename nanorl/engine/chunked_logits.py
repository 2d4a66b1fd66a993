"""`logprobs.project`, for logits that are too large to hold.

Logits are [tokens, vocab]: 10 GB for 16,384 tokens of Qwen. We need two numbers per token from them, so
they are made a chunk at a time, thrown away, and made again for the backward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanorl.engine.self_check import falling_back, has_triton, waves
from nanorl.model import precise

CHUNK_LOGITS = 2**21  # how many logits exist at once: few enough to stay in a CPU's cache
GPU_CHUNK_LOGITS = 2**27  # the Triton kernels make no copies of a chunk, so a GPU's can be larger
MIN_CHUNK_WIDTH = 512  # narrower matrix products are slow
_Function = Callable[..., Any]


def project(hidden: Tensor, weight: Tensor, chosen: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    return _ChunkedProjection.apply(hidden, weight, chosen, temperature)


class _ChunkedProjection(torch.autograd.Function):
    """A chunk is a part of the vocabulary, for all tokens. So each row of the output matrix is used in one go."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chosen: Tensor, temperature: float) -> Any:
        forward, ctx.logits_gradient = fused_or(softmax_forward, softmax_backward, hidden.device)
        fits = (GPU_CHUNK_LOGITS if hidden.is_cuda else CHUNK_LOGITS) // max(1, len(hidden))
        size = 1 << max(fits, MIN_CHUNK_WIDTH).bit_length() - 1  # a power of two: Triton compiles for each size
        ctx.chunks = [slice(start, start + size) for start in range(0, len(weight), size)]
        # Made beforehand: small results that land between the chunks would keep their memory from being reused.
        logps, entropies, log_zs = precise(hidden.new_empty(3, len(ctx.chunks), len(hidden)))  # [chunks, n] each
        for i, c in enumerate(ctx.chunks):
            column = (chosen - c.start).clamp(0, len(weight[c]) - 1)
            logps[i], entropies[i], log_zs[i] = forward(hidden @ weight[c].T, column, temperature)
        # Choosing a token is choosing its chunk, and then the token within the chunk.
        log_z = log_zs.logsumexp(0)
        log_share = log_zs.log_softmax(0)
        logp = (log_share + logps)[chosen // size, torch.arange(len(chosen), device=chosen.device)]
        entropy = (log_share.exp() * (entropies - log_share)).sum(0)
        ctx.save_for_backward(hidden, weight, chosen, entropy, log_z)
        ctx.temperature = temperature
        return logp, entropy

    @staticmethod
    def backward(ctx: Any, d_logp: Tensor, d_entropy: Tensor) -> Any:
        hidden, weight, chosen, entropy, log_z = ctx.saved_tensors
        d_hidden = torch.zeros_like(precise(hidden))
        d_weight = torch.empty_like(weight) if weight.requires_grad else None  # None if the matrix is frozen
        for c in ctx.chunks:
            d_logits = ctx.logits_gradient(
                hidden @ weight[c].T, chosen - c.start, ctx.temperature, entropy, log_z, d_logp, d_entropy
            )
            d_hidden += d_logits @ weight[c]
            if d_weight is not None:
                d_weight[c] = d_logits.T @ hidden
        return d_hidden, d_weight, None, None


# The plain PyTorch twins of kernels/log_softmax.py. With z = logits / temperature and p = softmax(z):


def softmax_forward(logits: Tensor, chosen: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """log p[chosen], H = -sum(p log p), and log Z = log sum(exp z), which the backward pass reuses."""
    z = precise(logits) / temperature  # [n, vocab]
    top = z.amax(-1)
    picked = z.gather(-1, chosen[:, None])[:, 0] - top
    shifted = z.sub_(top[:, None]).clamp_(min=-1e4)  # exp gives exactly 0 there, and 0 * -inf would be NaN
    weight = shifted.exp()
    total = weight.sum(-1)
    moment = weight.mul_(shifted).sum(-1)
    return picked - total.log(), total.log() - moment / total, top + total.log()


def softmax_backward(
    logits: Tensor,
    chosen: Tensor,
    temperature: float,
    entropy: Tensor,
    log_z: Tensor,
    d_logp: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    """d log p[chosen] / dz = onehot(chosen) - p, and dH / dz = -p (log p + H). `chosen` may lie in another chunk."""
    logp = torch.add(-log_z[:, None], logits, alpha=1 / temperature)
    d_logp, d_entropy = d_logp / temperature, d_entropy / temperature  # z = logits / temperature
    p = logp.clamp_(min=-1e4).exp()
    d_z = logp.add_(entropy[:, None]).mul_(-d_entropy[:, None]).sub_(d_logp[:, None]).mul_(p)
    column = chosen.clamp(0, logits.shape[-1] - 1)
    d_z.scatter_add_(-1, column[:, None], d_logp.where(column == chosen, 0.0)[:, None])
    return d_z.to(logits.dtype)


@functools.cache
def fused_or(forward: _Function, backward: _Function, device: torch.device) -> tuple[_Function, _Function]:
    """The Triton versions of these two functions where they apply and work; otherwise the two themselves."""
    if has_triton(device):
        with falling_back("the Triton kernels"):
            from nanorl.kernels import log_softmax as fused

            logits = 5 * waves(3, 5000, device=device)
            chosen = torch.tensor([0, 17, 4999], device=device)
            expected = forward(logits, chosen, 0.7)
            torch.testing.assert_close(fused.softmax_forward(logits, chosen, 0.7), expected, atol=1e-4, rtol=1e-4)
            saved: Any = (logits, chosen - 5, 0.7, *expected[1:], logits[:, 1], logits[:, 2])
            torch.testing.assert_close(fused.softmax_backward(*saved), backward(*saved), atol=1e-4, rtol=1e-4)
            return fused.softmax_forward, fused.softmax_backward
    return forward, backward
