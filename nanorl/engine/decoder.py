"""One decode step for many rows: run their newest tokens, and draw the next. It uses each device's fast paths."""

from typing import NamedTuple

from torch import Tensor

from nanorl.drawing import Sampling, draw
from nanorl.engine import chunked_logits, decode_attention, graphs, packed_weights
from nanorl.engine.decode_attention import Slots
from nanorl.engine.paged_cache import PagedCache
from nanorl.model import Transformer


class Drawn(NamedTuple):
    tokens: Tensor  # [rows]
    logp: Tensor
    entropy: Tensor


def run_ahead(model: Transformer) -> int:
    """Reading a token makes Python wait for a GPU. So there, this many are drawn before any is read."""
    return graphs.RUN_AHEAD if graphs.can_record(model.norm.weight.device) else 1


class Decoder:
    def __init__(self, model: Transformer, cache: PagedCache, sampling: Sampling) -> None:
        self.model = packed_weights.for_few_rows(model)
        self.heads = model.arch.heads
        self.cache = cache
        self.choice = (sampling.temperature, sampling.top_k, sampling.top_p)
        self.has_kernel = decode_attention.kernel_works(model.arch, cache.device, cache.dtype)
        self.addresses = decode_attention.addresses_of(cache.memory)
        twins = (chunked_logits.softmax_forward, chunked_logits.softmax_backward)
        self.softmax, _ = chunked_logits.fused_or(*twins, cache.device)
        # Only the kernel can be recorded: the shapes of its twin change with the rows' lengths.
        self.recorded_model = model if self.has_kernel and graphs.can_record(cache.device) else None

    def steps(
        self, tokens: Tensor, positions: Tensor, gaps: Tensor, page_table: Tensor, uniform: Tensor
    ) -> list[Drawn]:
        """One step for each column of `uniform` [rows, steps]. Each takes the tokens that the one before has drawn."""
        step = graphs.replaying(self._step, self.recorded_model, self.choice) if self.recorded_model else self._step
        drawn = []
        for ahead, numbers in enumerate(uniform.unbind(1)):
            drawn.append(Drawn(*step(self.addresses, tokens, positions + ahead, gaps, page_table, numbers)))
            tokens = drawn[-1].tokens
        return drawn

    def _step(
        self, addresses: Tensor, tokens: Tensor, positions: Tensor, gaps: Tensor, page_table: Tensor, uniform: Tensor
    ) -> Drawn:
        slots = Slots(page_table, gaps, gaps + positions)
        if self.has_kernel:
            attend = decode_attention.in_triton(addresses, slots)
        else:
            attend = decode_attention.in_pytorch(self.cache.memory, slots, self.heads)
        logits = self.model(tokens, positions, attend)  # [rows, vocab]
        chosen, logp = draw(logits, uniform, *self.choice)
        _, entropy, _ = self.softmax(logits, chosen, self.choice[0] or 1.0)
        return Drawn(chosen, logp, entropy)
