"""Cutting a batch up for ranks and for memory, and putting the results back together."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nanorl.engine import parallel
from nanorl.rollouts import Rollouts

ModelPass = Callable[[Rollouts], Tensor]  # gives a tensor whose first axis is the rows
LEAST_TOKENS = 8  # every row takes some memory of its own, so even a duplicate counts as this many tokens


def map_rows(
    model_pass: ModelPass,
    batch: Rollouts,
    micro_batch_tokens: int,
    no_grad: Tensor | None = None,
    together: int = 1,
    alone: bool = False,
) -> Tensor:
    """`model_pass(batch)`, detached, but computed one micro-batch at a time and shared between the ranks.

    The rows that `no_grad` marks are run apart from the others, without gradients. With `together` = 2, no cut
    separates a pair. With `alone`, this rank does all the work itself.
    """
    learns = None if no_grad is None else learning_rows(no_grad)
    if learns is None or learns.all():
        return _share_out(model_pass, batch, micro_batch_tokens, together, alone)
    learned = _share_out(model_pass, batch[learns], micro_batch_tokens, together, alone)
    results = learned.new_empty(len(batch), *learned.shape[1:])
    results[learns] = learned
    with torch.no_grad():
        results[~learns] = _share_out(model_pass, batch[~learns], micro_batch_tokens, together, alone)
    return results


def learning_rows(no_grad: Tensor) -> Tensor:  # [rows] -> [rows]
    """The rows that `map_rows` runs with gradients."""
    learns = ~no_grad
    learns[0] |= no_grad.all()  # the optimizer needs gradients, even if they are zeros
    learns[0] |= ~no_grad[1:].any()  # one row is not worth a pass of its own
    return learns


def _share_out(model_pass: ModelPass, batch: Rollouts, micro_batch_tokens: int, together: int, alone: bool) -> Tensor:
    ranks, rank = (1, 0) if alone else (parallel.size(), parallel.rank())
    plans = _plan(batch, ranks, micro_batch_tokens, together)  # for each rank, the rows of its micro-batches
    mine = plans[rank]
    results = [model_pass(batch[rows]).detach() for rows in mine]
    # Each pass of a sharded model needs every rank. One with less to do keeps up on a row that weighs nothing.
    most_passes = max(len(plan) for plan in plans)
    for _ in range(most_passes - len(mine)):
        filler = batch[batch.length.argmin().expand(together)]
        filler = replace(filler, weight=torch.zeros_like(filler.weight))
        results.append(model_pass(filler).detach()[:0])
    if alone:
        return torch.cat(results)
    return parallel.concatenate(torch.cat(results), start=mine[0].start if mine else 0, total_rows=len(batch))


def _plan(batch: Rollouts, ranks: int, micro_batch_tokens: int, together: int) -> list[list[slice]]:
    """Rows that must stay together are planned as one long row."""
    borrowed = _borrowed(batch).view(-1, together)
    lengths = (batch.length.view(-1, together).sum(-1) - borrowed[:, 1:].sum(-1)).tolist()
    groups, shared = batch.group[::together].tolist(), borrowed[:, 0].tolist()
    plans = []
    for share in balance(lengths, ranks):
        cuts = micro_batches(lengths, share, micro_batch_tokens, groups, shared)
        plans.append([slice(together * cut.start, together * cut.stop) for cut in cuts])
    return plans


def _borrowed(batch: Rollouts) -> Tensor:  # [rows]
    """The tokens that cost a row no memory if it follows the row before it: their common prefix."""
    if batch.tokens.is_cuda:  # FlashAttention takes a copy of the keys for each row
        return torch.zeros_like(batch.length)
    common = (batch.tokens == batch.tokens.roll(1, 0)).cumprod(-1).sum(-1).minimum(batch.length.roll(1))
    return common.minimum(batch.length - LEAST_TOKENS).clamp(min=0)


def balance(lengths: list[int], ranks: int) -> list[range]:
    """Runs of rows with nearly equal token counts. Neighbours stay together, to share their prompt."""
    ends = list(itertools.accumulate(lengths))
    middles = [end - length / 2 for end, length in zip(ends, lengths, strict=True)]
    cuts = [bisect.bisect_left(middles, ends[-1] * rank / ranks) for rank in range(ranks + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def micro_batches(
    lengths: list[int], rows: range, budget: int, groups: list[int] | None = None, shared: list[int] | None = None
) -> list[slice]:
    """Runs of whole rows that fit the budget. A longer row goes alone.

    `shared` says how many tokens each row has in common with the row before it. Within a run, those count once.
    A group that is cut pays for its prompt twice, so one that does not fit moves whole to the next run.
    """
    cuts = []
    start = rows.start
    while start < rows.stop:
        stop = start + 1
        total = lengths[start]
        while stop < rows.stop:
            total += lengths[stop] - (shared[stop] if shared else 0)
            if total > budget:
                break
            stop += 1
        if groups and stop < rows.stop:
            group_starts = [row for row in range(start + 1, stop + 1) if groups[row] != groups[row - 1]]
            stop = max(group_starts, default=stop)
        cuts.append(slice(start, stop))
        start = stop
    return cuts
