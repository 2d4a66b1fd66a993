"""What each trick is worth: `python benchmarks/tricks.py` takes one away at a time from the step of step.py.

A trick is timed on the phase that it touches. The update is timed on half of the batch, and counted twice.
"""

import statistics
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from turns import CPU, DTYPE, GROUP, KL, MODEL, NEW_TOKENS, PROMPTS, conclude, flags, questions, spread

from nanorl import Hyperparameters, Rollouts, logprobs, sampler
from nanorl.engine import attention, batching, chunked_logits, packed_weights
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses.grpo import GRPO
from nanorl.packing import Packing
from nanorl.pretrained import Pretrained
from nanorl.run import hardware

sdpa, prefill, micro_batches = F.scaled_dot_product_attention, sampler.KVCache.prefill, batching.micro_batches


def repeated_heads(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if "attn_mask" not in options:  # the prefill
        return sdpa(q, k, v, **options)
    k, v = (x.repeat_interleave(q.shape[2], dim=1) for x in (k, v))
    return sdpa(q.flatten(1, 2)[:, :, None], k, v, **options).view_as(q)


def prefill_every_row(cache: sampler.KVCache, episodes: list[Any], first_slot: int = 0) -> Tensor:
    return prefill(cache, [replace(episode, group=row) for row, episode in enumerate(episodes)], first_slot)


def unshared(batch: Rollouts, length: Tensor) -> Packing:
    return Packing(replace(batch, group=torch.arange(len(batch))), length)


def without() -> dict[str, dict[str, AbstractContextManager[Any]]]:
    """For each phase, what takes each trick away."""
    return {
        "sample": {
            "Weights packed for oneDNN": patch.object(packed_weights, "for_few_rows", lambda model: model),
            "One prefill for a group": patch.object(sampler.KVCache, "prefill", prefill_every_row),
            "Query heads folded onto their key head": patch.object(F, "scaled_dot_product_attention", repeated_heads),
        },
        "update": {
            "A group's prompt computed once": patch.object(logprobs, "Packing", unshared),
            "Its queries asked once too": patch.object(attention, "_MAX_MASKED_TIME", 0),
            "No pass for old log-probs with one update": patch.object(Trainer, "needs_old_logp", True),
            "Micro-batches end where a group does": patch.object(
                batching, "micro_batches", lambda *given: micro_batches(*given[:3])
            ),
            "Chunks of logits that fit the CPU's cache": patch.object(chunked_logits, "CHUNK_LOGITS", 2**40),
        },
    }


def main() -> None:
    given, source = flags(__doc__).parse_args(), Pretrained(MODEL)
    hp = Hyperparameters(kl_coef=KL, kl_in="loss", kl_estimator="k3", mini_batches=1)
    trainer = Trainer(GRPO, hp, Learner(source.arch, source.weight, CPU, DTYPE, lr=0.0), source.load(DTYPE))
    prompts = [source.tokenizer.encode_prompt(question) for question in questions(given.data)[:PROMPTS]]
    settings: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "stop_ids": source.tokenizer.stop_ids, "samples": GROUP}

    def sample() -> list[Any]:
        return sampler.generate(trainer.policy.model, prompts, range(PROMPTS), **settings)

    half = Rollouts.of(sample()[: PROMPTS * GROUP // 2], CPU)
    half = replace(half, score=torch.arange(len(half)).float())
    phases: dict[str, Any] = {"sample": (sample, 1), "update": (lambda: trainer.step(half), 2)}
    trainer.step(half)  # to warm up
    seconds: dict[tuple[str, str], list[float]] = {}

    def measure(phase: str, trick: str) -> None:
        (work, times), began = phases[phase], time.perf_counter()
        work()
        seconds.setdefault((phase, trick), []).append(times * (time.perf_counter() - began))

    for _ in range(given.rounds):  # first, because there is no way back to glibc's defaults
        measure("update", "Freed memory kept for reuse")
    hardware.reuse_freed_memory()
    trainer.step(half)
    for _ in range(given.rounds):
        for phase, tricks in without().items():
            for trick, removed in ({"": nullcontext()} | tricks).items():
                with removed:
                    measure(phase, trick)

    plain = {phase: statistics.median(seconds[phase, ""]) for phase in phases}
    print("| Without | Phase | Seconds, median (range) | The step is longer by |\n|---|---|---|---|")
    for (phase, trick), taken in seconds.items():
        longer = f"{(statistics.median(taken) - plain[phase]) / sum(plain.values()):.0%}" if trick else ""
        print(f"| {trick or '(with every trick)'} | {phase} | {spread(taken)} | {longer} |")
    medians = {trick or phase: statistics.median(taken) for (phase, trick), taken in seconds.items()}
    conclude(f"With every trick, the step takes {sum(plain.values()):.1f} s", medians, given.json)


if __name__ == "__main__":
    main()
