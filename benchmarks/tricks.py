"""What each trick is worth: `python benchmarks/tricks.py` takes one away at a time from the step of step.py.

A trick is timed on the phase that it touches. The update is timed on half of the batch, and counted twice.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from turns import CPU, DTYPE, GROUP, KL, MODEL, NEW_TOKENS, PROMPTS, conclude, flags, questions, spread

from nanorl import Hyperparameters, Rollouts, logprobs, model, sampler
from nanorl.engine import attention, decode_attention, fused_layers, packed_weights, scheduler
from nanorl.engine.decode_attention import PAGE, Slots, keys_and_values
from nanorl.engine.paged_cache import Text
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses.grpo import GRPO
from nanorl.packing import Packing
from nanorl.pretrained import Pretrained
from nanorl.run import hardware


def copying_pages(memory: Tensor, slots: Slots, heads: int) -> model.Attend:
    """The plain way to read a cache in pages: copy them into rows, for SDPA."""
    table = slots.page_table[:, : int(slots.newest.max()) // PAGE + 1]
    page, slot = table.gather(1, slots.newest[:, None] // PAGE)[:, 0], slots.newest % PAGE
    time = torch.arange(table.shape[1] * PAGE)
    visible = (time >= slots.first[:, None, None, None]) & (time <= slots.newest[:, None, None, None])

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = keys_and_values(memory[layer])
        keys[page, :, :, slot], values[page, :, slot] = k.float(), v.float()
        keys, values = (x[table].transpose(1, 2).flatten(2, 3) for x in (keys.mT, values))
        out = F.scaled_dot_product_attention(q.float().unflatten(1, (k.shape[1], -1)), keys, values, visible)
        return out.flatten(1, 2).to(q.dtype)

    return attend


def own_prompt(self: Any, episode: Any) -> Text:
    return Text(gap=(1 - len(episode.prompt)) % PAGE)


@contextmanager
def plain_layers() -> Iterator[None]:
    with (
        patch.object(fused_layers.FusedNorm, "forward", model.Norm.forward),
        patch.object(fused_layers.FusedAttention, "forward", model.Attention.forward),
        patch.object(fused_layers.FusedMLP, "forward", model.MLP.forward),
    ):
        yield


def unshared(batch: Rollouts, length: Tensor) -> Packing:
    return Packing(replace(batch, group=torch.arange(len(batch))), length)


def without() -> dict[str, dict[str, AbstractContextManager[Any]]]:
    """For each phase, what takes each trick away."""
    return {
        "sample": {
            "Weights packed for oneDNN": patch.object(packed_weights, "for_few_rows", lambda net: net),
            "A group's prompt read and stored once": patch.object(scheduler._Scheduler, "_start_of_text", own_prompt),
            "Attention that copies no pages": patch.object(decode_attention, "in_pytorch", copying_pages),
            "Fused norm, rotation and gate": plain_layers(),
        },
        "update": {
            "A group's prompt computed once": patch.object(logprobs, "Packing", unshared),
            "Attention in buckets": patch.object(attention, "without_padding", lambda packing, *_: packing.attend),
            "Plain products for attention in bf16": patch.object(attention, "_LONGEST_PLAIN", 0),
            "Fused norm, rotation and gate": plain_layers(),
            "No pass for old log-probs with one update": patch.object(Trainer, "needs_old_logp", True),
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
    medians = {
        f"{phase}: {trick}" if trick else phase: statistics.median(taken) for (phase, trick), taken in seconds.items()
    }
    conclude(f"With every trick, the step takes {sum(plain.values()):.1f} s", medians, given.json)


if __name__ == "__main__":
    main()
