"""Count the work that the two large recipes would give a GPU: `python benchmarks/gpu_work.py`. It needs no GPU.

The real scheduler and attention run for one of 8 ranks on cards of 80 GB. The model is replaced by a counter, and
each episode follows a script of lengths. So these are counts and the host's seconds, and say nothing of a GPU's speed.
"""

import argparse
import json
import math
import pickle
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from random import Random
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl import Config, Env, Episode, Rollouts, Sampling, Step, play
from nanorl.collect import Attempt, as_batch
from nanorl.engine import attention, batching, decoder, graphs, paged_cache, parallel, scheduler
from nanorl.engine.decode_attention import PAGE
from nanorl.model import Architecture, Transformer
from nanorl.packing import Packing
from nanorl.run import hardware, memory

RANKS, CARD = 8, 80 * memory.GB
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Workload:
    """A model's shape, and the mean lengths in tokens."""

    arch: Architecture
    prompt: int
    actions: int  # over all the turns of an episode
    observation: int = 0


LLAMA_1B = Architecture(
    vocab=128_256, width=2048, layers=16, heads=32, kv_heads=8, head_dim=64, mlp_width=8192, tied=True
)
QWEN_3B = Architecture(
    vocab=151_936, width=2048, layers=36, heads=16, kv_heads=2, head_dim=128, mlp_width=11008, tied=True
)
WORKLOADS = {
    "gsm8k-llama-1b": Workload(LLAMA_1B, prompt=107, actions=183),  # as in verl's public run
    "tool-math": Workload(QWEN_3B, prompt=300, actions=2200, observation=100),  # assumed
}


def some_length(random: Random, mean: float, spread: float = 0.7) -> int:
    """Log-normal, so a few are many times as long as the mean."""
    return math.ceil(mean * random.lognormvariate(-(spread**2) / 2, spread))


class Scripted(Env):
    """Its turns and observations have lengths that were drawn beforehand. It answers at once."""

    def __init__(self, prompt: list[int], workload: Workload, most_turns: int, random: Random) -> None:
        self.prompt = prompt
        turns = random.randint(1, most_turns) if workload.observation else 1
        self.turn_length = math.ceil(some_length(random, workload.actions) / turns)
        self.observations = [[1000] * some_length(random, workload.observation) for _ in range(turns - 1)]

    def reset(self) -> list[int]:
        return self.prompt

    def ends_turn(self, action: list[int]) -> bool:
        return len(action) == self.turn_length

    def step(self, action: list[int]) -> Step:
        return Step(observation=self.observations.pop()) if self.observations else Step(terminated=True)


def scripted_groups(config: Config, workload: Workload) -> list[list[Scripted]]:
    random, groups = Random(0), []
    for _ in range(config.prompts_per_step // RANKS):
        prompt = random.choices(range(workload.arch.vocab), k=some_length(random, workload.prompt, spread=0.3))
        groups.append([Scripted(prompt, workload, config.max_turns or 1, random) for _ in range(config.group_size)])
    return groups


@dataclass
class Counter:
    """It stands in for the decoder and for the prefill."""

    vocab: int
    in_pages: bool
    decode_steps: int = 0
    keys_read: int = 0  # in one layer and head
    tokens_prefilled: int = 0
    own_seconds: float = 0.0

    def steps(self, tokens: Tensor, positions: Tensor, gaps: Tensor, table: Tensor, uniform: Tensor) -> list[Any]:
        began = time.perf_counter()
        rows, count = uniform.shape
        lengths = positions[:, None] + 1 + torch.arange(count)  # [rows, count]
        if self.in_pages:  # the kernel reads whole pages, and one for each row that pads the CUDA graph
            pages = int((gaps[:, None] + lengths + PAGE - 1).floor_divide(PAGE).sum())
            self.keys_read += PAGE * (pages + count * (graphs._round_up(rows) - rows))
        else:  # every row attends as far as the longest
            self.keys_read += rows * int(lengths.amax(0).sum())
        self.decode_steps += count
        drawn = list(zip((uniform.T * (self.vocab - 1)).long(), uniform.T.log(), uniform.T, strict=True))
        self.own_seconds += time.perf_counter() - began
        return drawn

    def prefill(self, unread: list[paged_cache.Unread]) -> None:
        for text, tokens in unread:
            text.length += len(tokens)
            self.tokens_prefilled += len(tokens)


def cache_size(config: Config, arch: Architecture, longest_prompt: int, in_pages: bool) -> tuple[int, float]:
    """How many rows may be in flight, and how many pages there are."""
    token_bytes = 2 * arch.layers * arch.kv_heads * arch.head_dim * torch.bfloat16.itemsize
    if not in_pages:
        return CARD // 5 // (token_bytes * (longest_prompt + config.max_new_tokens)), math.inf
    with patch.object(hardware, "capacity", return_value=CARD):
        rows = memory.rows_that_fit(arch, longest_prompt, config.max_new_tokens, 2, torch.device("cuda"))
    need = memory.estimate(
        config, arch, device="cuda", itemsize=2, ranks=RANKS, prompt=longest_prompt, sampler_rows=rows
    )
    return rows, paged_cache.room(CARD - sum(need.held.values()), rows, arch.vocab) // (PAGE * token_bytes)


def sample(config: Config, workload: Workload, in_pages: bool) -> tuple[list[Episode], dict[str, float]]:
    """One rank's episodes for one training step. Without pages, each row has a slot of the full length."""
    groups, counter = scripted_groups(config, workload), Counter(workload.arch.vocab, in_pages)
    max_rows, pages = cache_size(config, workload.arch, max(len(group[0].prompt) for group in groups), in_pages)
    stand_in = Transformer(Architecture(vocab=2, width=2, layers=1, heads=1, kv_heads=1, head_dim=2, mlp_width=2))

    def allocated(model: Transformer, least: int, most: int, rows: int) -> Any:
        return nullcontext(paged_cache.PagedCache(model, int(min(most, pages)), torch.float32))

    with (
        patch.object(scheduler, "is_needed", return_value=True),
        patch.object(graphs, "can_record", return_value=True),
        patch.object(decoder, "Decoder", return_value=counter),
        patch.object(paged_cache, "allocated", allocated),
        patch.object(paged_cache.PagedCache, "_read_together", counter.prefill),
    ):
        began = time.perf_counter()
        sampling = Sampling(max_new_tokens=config.max_new_tokens, max_rows=max_rows)
        episodes = play(stand_in, groups, range(len(groups)), sampling)
        seconds = time.perf_counter() - began - counter.own_seconds
    return episodes, {
        "rows_at_once": min(max_rows, len(episodes)),
        "decode_steps": counter.decode_steps,
        "keys_read": counter.keys_read,
        "keys_read_over_needed": counter.keys_read / sum(map(keys_needed, episodes)),
        "tokens_prefilled": counter.tokens_prefilled,
        "scheduler_seconds": seconds,
    }


def keys_needed(episode: Episode) -> int:
    """To choose a token, attention reads one key for each token before it."""
    return sum(len(episode.prompt) + position for position, acted in enumerate(episode.acted) if acted)


@contextmanager
def counting_pairs() -> Iterator[list[int]]:
    """For each call of an attention kernel, the pairs of a query and a key that it sees, padding included."""
    pairs = []

    def flash(q: Tensor, k: Tensor, v: Tensor, query_edges: Tensor, key_edges: Tensor, *_: Any, **__: Any) -> Any:
        queries, keys = query_edges.diff().long(), key_edges.diff().long()
        pairs.append(int((queries * keys - queries * (queries - 1) // 2).sum()))
        return [q]

    def sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None, **_: Any) -> Tensor:
        queries = q.shape[2]
        pairs.append(len(q) * (queries * (queries + 1) // 2 if visible is None else int(visible.sum())))
        return q

    with (
        patch.object(torch.ops.aten, "_flash_attention_forward", flash),
        patch.object(F, "scaled_dot_product_attention", sdpa),
    ):
        yield pairs


def padded_share(episodes: list[Episode], config: Config, width: int, way: str) -> float:
    """Of attention's pairs in the update. `way` is flash, buckets or plain."""
    needed = 0
    with counting_pairs() as pairs, patch.object(attention, "flash_works", return_value=way == "flash"):
        for batch in Rollouts.of(episodes, CPU).split(config.mini_batches):
            lengths, groups, budget = batch.length.tolist(), batch.group.tolist(), config.micro_batch_tokens
            for rows in batching.micro_batches(lengths, range(len(batch)), budget, groups, padded=way == "plain"):
                packing = Packing(batch[rows], batch.length[rows] - 1)
                needed += int((packing.positions + 1).sum())
                attend = attention.without_padding(packing, batch.prompt_length[rows], width)
                x = torch.zeros(len(packing.tokens), 1, 1)
                (packing.attend if way == "plain" else attend)(0, x, x, x)
    return 1 - needed / sum(pairs)


def batch_seconds(episodes: list[Episode]) -> float:
    """A rank sends its attempts, receives those of all the ranks, and pads them into one batch."""
    no_question: Any = None
    mine = [Attempt(no_question, replace(e), "abcd" * len(e.completion), 1.0, {"correct": 1.0}) for e in episodes]
    began = time.perf_counter()
    with patch.object(parallel, "size", return_value=RANKS):
        for attempt in mine:
            parallel.prepare_to_gather(attempt.episode)
    sent = pickle.dumps(mine)
    attempts = [attempt for _ in range(RANKS) for attempt in pickle.loads(sent)]
    as_batch(attempts, torch.device("meta"))  # `meta` does nothing, so what a card would do is left out
    return time.perf_counter() - began


def count(config: Config, workload: Workload, rounds: int) -> dict[str, Any]:
    _, in_slots = sample(config, workload, in_pages=False)
    episodes, in_pages = sample(config, workload, in_pages=True)
    ways = ("flash", "buckets", "plain")
    return {
        "slots": in_slots,
        "pages": in_pages,
        "padded_share": {way: padded_share(episodes, config, workload.arch.width, way) for way in ways},
        "rows": RANKS * len(episodes),
        "batch_seconds": [batch_seconds(episodes) for _ in range(rounds)],
    }


def show(recipe: str, figures: dict[str, Any]) -> None:
    print(f"\n| {recipe} | Rows at once | Decode steps | Keys read | Against those needed | Tokens prefilled |")
    print("|---|---|---|---|---|---|")
    for cache, label in {"pages": "Pages", "slots": "Full-length slots in a fifth of the card"}.items():
        print(
            "| {label} | {rows_at_once:,} | {decode_steps:,} | {keys_read:,} | {keys_read_over_needed:.2f} | "
            "{tokens_prefilled:,} |".format(label=label, **figures[cache])
        )
    shares = ", ".join(f"{way} {share:.1%}" for way, share in figures["padded_share"].items())
    print(f"\nPadding in the update's attention: {shares}.")
    seconds = figures["batch_seconds"]
    spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    print(f"The host takes {spread} to gather and pad {figures['rows']:,} rows.")
    print(f"Its scheduler takes {figures['pages']['scheduler_seconds']:.2f} s between the decode steps.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with one JSON object")
    parser.add_argument("--rounds", type=int, default=5, help="of gathering and padding")
    given, figures = parser.parse_args(), {}
    for recipe, workload in WORKLOADS.items():
        data: dict[str, Any] = {"data": "unread", "eval_data": "unread"} if workload.observation else {}
        with parallel.quick_garbage_collection():  # as on each rank
            figures[recipe] = count(Config(recipe=recipe, **data), workload, given.rounds)
        show(recipe, figures[recipe])
    if given.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
