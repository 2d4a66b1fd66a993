"""One decode step for many rows: run their newest tokens, and draw the next. It uses each device's fast paths."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanorl.drawing import Sampling, draw
from nanorl.engine import chunked_logits, costs, decode_attention, experts, graphs
from nanorl.engine.decode_attention import Slots
from nanorl.engine.edits import is_edited
from nanorl.engine.paged_cache import PagedCache
from nanorl.engine.self_check import falling_back, has_triton, waves
from nanorl.families.family import allows
from nanorl.model import Transformer


class Drawn(NamedTuple):
    tokens: Tensor  # [rows] for one step, or [rows, steps]
    logp: Tensor
    entropy: Tensor


def run_ahead(model: Transformer) -> int:
    """Reading a token makes Python wait for a GPU. So there, this many are drawn before any is read.

    Those after the end of a turn are dropped. A recurrence's state could not forget them, so it takes one at a time.
    """
    return graphs.RUN_AHEAD if _is_recordable(model) and not costs.state_bytes(model.arch) else 1


def _is_recordable(model: Transformer) -> bool:
    is_allowed = graphs.can_record(model.norm.weight.device) and allows(model.arch, "CUDA graphs")
    return is_allowed and experts.never_wait(model)


class Decoder:
    def __init__(self, model: Transformer, cache: PagedCache, sampling: Sampling) -> None:
        self.heads = model.arch.heads
        self.last_position = model.arch.context - 1 if model.position_embedding else None
        self.cache = cache
        self.choice = (sampling.temperature, sampling.top_k, sampling.top_p)
        self.has_kernel = decode_attention.kernel_works(model.arch, cache.device, cache.dtype)
        self.addresses = decode_attention.addresses_of(cache.memory)
        # Only the kernel can be recorded: the shapes of its twin change with the rows' lengths.
        is_recorded = self.has_kernel and _is_recordable(model)
        self.recordings = graphs.recordings_of(model, cache.states.memory) if is_recorded else None
        self.takes_twins = cache.device.type == "cpu" and not self.recordings and run_ahead(model) == 1

    def steps(self, tokens: Tensor, positions: Tensor, page_table: Tensor, uniform: Tensor, twins: list[int]) -> Drawn:
        """One step for each column of `uniform` [rows, steps]. Each takes the tokens that the one before has drawn.

        The other inputs have one entry for each text, and `twins` says how many rows have that text.
        """
        rows = len(uniform)
        if rows > len(tokens):
            logits = self._logits(self.addresses, tokens, positions, page_table)
            text_of_row = torch.arange(len(twins)).repeat_interleave(torch.tensor(twins))
            return Drawn(*(x[:, None] for x in draw_for_twins(logits, text_of_row, uniform[:, 0], *self.choice)))
        step = self._step
        if self.recordings:
            step = functools.partial(self.recordings.replay, self._step, self.choice)
            tokens, positions, page_table, uniform = map(graphs.padded, (tokens, positions, page_table, uniform))
        drawn = []
        for ahead, numbers in enumerate(uniform.unbind(1)):
            drawn.append(step(self.addresses, tokens, positions + ahead, page_table, numbers))
            tokens = drawn[-1][0]
        return Drawn(*(torch.stack(column, dim=1)[:rows] for column in zip(*drawn, strict=True)))

    def _step(self, addresses: Tensor, tokens: Tensor, positions: Tensor, page_table: Tensor, uniform: Tensor) -> Drawn:
        logits = self._logits(addresses, tokens, positions, page_table)
        temperature, top_k, top_p = self.choice
        if temperature and not top_k and top_p >= 1 and draw_kernel_works(logits.device, logits.dtype):
            return draw_in_triton(logits, uniform, temperature)
        return draw_in_pytorch(logits, uniform, *self.choice)

    def _logits(self, addresses: Tensor, tokens: Tensor, positions: Tensor, page_table: Tensor) -> Tensor:
        slots = Slots(page_table, torch.zeros_like(positions), positions.contiguous())
        if self.has_kernel:
            attend_to = functools.partial(decode_attention.in_triton, addresses)
        else:
            attend_to = functools.partial(decode_attention.in_pytorch, self.cache.memory, heads=self.heads)
        attend = self.cache.states.stepping(decode_attention.with_windows(attend_to, slots))
        if self.last_position is not None:  # only a token that will be dropped can lie beyond it
            positions = positions.clamp(max=self.last_position)
        return self.cache.model(tokens, positions, attend)  # [rows, vocab]


def draw_in_pytorch(logits: Tensor, uniform: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Drawn:
    return Drawn(*draw(logits, uniform, temperature, top_k, top_p), _entropy(logits, temperature))


def draw_for_twins(logits: Tensor, text_of_row: Tensor, uniform: Tensor, temperature: float, *top: Any) -> Drawn:
    return Drawn(*draw(logits[text_of_row], uniform, temperature, *top), _entropy(logits, temperature)[text_of_row])


def _entropy(logits: Tensor, temperature: float) -> Tensor:  # [rows]
    softmax, _ = chunked_logits.fused_or(chunked_logits.softmax_forward, chunked_logits.softmax_backward, logits.device)
    return softmax(logits, logits.new_zeros(len(logits), dtype=torch.long), temperature or 1.0)[1]


def draw_in_triton(logits: Tensor, uniform: Tensor, temperature: float) -> Drawn:
    from nanorl.kernels import draw as kernel

    return Drawn(*kernel.draw(logits, uniform, temperature))


@functools.cache
def draw_kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    if not has_triton(device) or dtype == torch.float64 or is_edited("draw"):
        return False
    with falling_back("the Triton kernels for drawing tokens"):
        logits = waves(3, 5000, device=device, dtype=dtype)
        logits[:, ::500] += 12  # ten tokens take nearly everything, so that rounding cannot change the draw
        inputs = (logits, torch.tensor([0.001, 0.5, 0.999], device=device), 0.7)
        torch.testing.assert_close(draw_in_triton(*inputs), draw_in_pytorch(*inputs), atol=1e-4, rtol=1e-4)
        return True
    return False
