"""Sampling: the policy writes, one token at a time.

`take_turns` is the loop between agent and environment, and `sample_turn` is the loop over the tokens of one turn.
A token's keys and values never change once they are computed. So we keep them in a KV cache: the prompt is run
once (the prefill), and after that each new token costs one pass for itself alone (decoding).
"""

from collections.abc import Callable, Collection, Sequence
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.drawing import Row, Sampling, draw
from nanorl.engine import recurrent, scheduler
from nanorl.env import Env, OneTurn
from nanorl.limits import charge_cut_off
from nanorl.model import Transformer
from nanorl.packing import Packing, unpack
from nanorl.rollouts import Episode, Rollouts


def generate(
    model: Transformer,
    prompts: Sequence[list[int]],
    seeds: Sequence[int | str],  # one for each prompt
    *,
    max_new_tokens: int,
    stop_ids: Collection[int],
    samples: int = 1,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    **scheduling: Any,
) -> list[Episode]:
    """`samples` completions of each prompt, in order. Each ends with one of the `stop_ids`, or at the limit."""
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, **scheduling)
    groups = [[OneTurn(prompt, stop_ids) for _ in range(samples)] for prompt in prompts]
    return play(model, groups, seeds[: len(groups)], sampling)


@torch.inference_mode()
def play(
    model: Transformer, groups: Sequence[Sequence[Env]], seeds: Sequence[int | str], sampling: Sampling
) -> list[Episode]:
    """One episode in each environment, in order. There is one seed for each group."""
    rows = []
    for group, (envs, seed) in enumerate(zip(groups, seeds, strict=True)):
        for sample, env in enumerate(envs):
            episode = Episode(env.reset(), group, temperature=sampling.temperature or 1.0)
            rows.append(Row(env, episode, Random(f"{seed}/{sample}")))
    if scheduler.is_needed(model, rows, sampling):
        scheduler.play(model, rows, sampling)  # the same episodes, sooner
    else:
        take_turns(model, rows, sampling)
    episodes = [row.episode for row in rows]
    charge_cut_off(episodes)
    return episodes


def take_turns(model: Transformer, rows: list[Row], sampling: Sampling) -> None:
    """The policy writes, and the environment answers, until every episode is over."""
    live = rows
    while live:
        sample_turn(model, live, sampling)
        for row in live:
            if row.turn_ended:
                step = row.env.step(row.action)
                row.end_turn(step)
                if not row.done:
                    row.episode.append_observation(list(step.observation[: row.tokens_left(sampling)]))
        live = [row for row in live if not row.done and row.tokens_left(sampling) > 0]


def sample_turn(model: Transformer, rows: list[Row], sampling: Sampling) -> None:
    """Each row writes until its turn ends or its tokens run out: prefill once, then repeat: draw, decode."""
    device = model.norm.weight.device
    longest_prompt = max(len(row.episode.prompt) for row in rows)
    cache = KVCache(model, len(rows), longest_prompt + sampling.max_new_tokens)
    logits = cache.prefill([row.episode for row in rows])  # [rows, vocab]
    while True:
        # These lie in (0, 1], so a token with a probability of 0 is never drawn.
        uniform = torch.tensor([1 - row.random.random() for row in rows], device=device)
        tokens, logps = draw(logits, uniform, sampling.temperature, sampling.top_k, sampling.top_p)
        for row, token, logp in zip(rows, tokens.tolist(), logps.tolist(), strict=True):
            row.act(token, logp)

        goes_on = [not row.turn_ended and row.tokens_left(sampling) > 0 for row in rows]
        if not any(goes_on):
            return
        kept = cache.keep(goes_on)
        rows = [rows[slot] for slot in kept]
        lengths = [len(row.episode.prompt) + len(row.episode.completion) for row in rows]
        logits = cache.decode(tokens[kept], torch.tensor(lengths, device=device) - 1, max(lengths))


class KVCache:
    """The keys and values of every layer. Each row owns one slot, and the slots in use come first."""

    def __init__(self, model: Transformer, rows: int, time: int) -> None:
        arch = model.arch
        self.model: Callable[..., Tensor] = model
        self.time = time
        # Zeros, because attention multiplies the unused positions by 0, and stray memory may hold NaN.
        self.slots = model.norm.weight.new_zeros(arch.layers, 2, rows, arch.kv_heads, time, arch.head_dim)
        self.states = recurrent.States(model, rows)  # for layers that keep a state in place of keys and values

    def prefill(self, episodes: list[Episode]) -> Tensor:  # -> logits [rows, vocab]
        """Run the text that each episode has so far. What several of them start with is run once."""
        batch = Rollouts.of([Episode(e.prompt + e.completion) for e in episodes], self.slots.device)
        packing = Packing(batch, batch.length)
        index = packing.index  # [rows, time]
        last = index.gather(1, batch.length[:, None] - 1)[:, 0]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
            keys, values = self.slots[layer, :, : len(index), :, : index.shape[1]]
            keys[:], values[:] = unpack(k, index), unpack(v, index)
            return packing.attend(layer, q, k, v, window=window)

        def read_last_tokens(hidden: Tensor, weight: Tensor) -> Tensor:
            return hidden[last] @ weight.T

        reading = self.states.prefilling(attend, packing, last)
        return self.model(packing.tokens, packing.positions, reading, read_last_tokens)

    def decode(self, tokens: Tensor, positions: Tensor, time: int) -> Tensor:  # [rows] each -> logits [rows, vocab]
        """Run the newest token of each row, against all that its slot holds. No row is longer than `time`."""
        row = torch.arange(len(tokens), device=tokens.device)
        age = positions[:, None, None, None] - torch.arange(time, device=tokens.device)  # of each key

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
            visible = (age >= 0) & (age < window) if window else age >= 0
            keys, values = self.slots[layer, :, : len(row), :, :time]
            keys[row, :, positions], values[row, :, positions] = k, v
            # The query heads that share a key head act as several queries to it, so the cache is read once.
            q = q.unflatten(1, (k.shape[1], -1))  # [rows, kv_heads, queries, head_dim]
            return F.scaled_dot_product_attention(q, keys, values, attn_mask=visible).flatten(1, 2)

        return self.model(tokens, positions, self.states.stepping(attend))

    def keep(self, wanted: list[bool]) -> list[int]:
        """Free the other slots, and move rows from the end into the holes. Returns each kept row's former slot."""
        former = list(range(sum(wanted)))
        holes = [slot for slot in former if not wanted[slot]]
        movers = [slot for slot in range(len(former), len(wanted)) if wanted[slot]]
        for hole, mover in zip(holes, movers, strict=True):
            self.slots[:, :, hole] = self.slots[:, :, mover]
            self.states.move(mover, hole)
            former[hole] = mover
        return former
