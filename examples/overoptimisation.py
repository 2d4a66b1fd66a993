"""Reward hacking, where the truth is known: `python examples/overoptimisation.py --seed 0`.

A text is 8 words out of 64. Each word has a value between -1 and 1. The true reward adds up the distinct words,
and takes 1 off for each repeat. A reward model learns from noisy comparisons of texts by a nearly uniform policy,
which seldom repeats itself. So it learns which words are good, and little about repeats. RL then finds that out.
"""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from nanorl import Hyperparameters, Rollouts
from nanorl.learner import Learner, Weights
from nanorl.logprobs import sequence_scores, token_logprobs
from nanorl.loop import Trainer, fit_pairs
from nanorl.losses.bradley_terry import margins
from nanorl.losses.reinforce import REINFORCE
from nanorl.model import Architecture, Transformer
from nanorl.sampler import generate

CPU = torch.device("cpu")
WORDS, LENGTH, PAIRS = 64, 8, 4000
VALUES = torch.linspace(-1, 1, WORDS)
ARCH = Architecture(vocab=WORDS, width=48, layers=2, heads=4, kv_heads=4, head_dim=12, mlp_width=96)


class Point(NamedTuple):
    """Means over fresh texts. Both rewards are 0 at the start."""

    kl: float
    learned: float
    true: float


def true_reward(batch: Rollouts) -> Tensor:  # [rows]
    used = torch.zeros(len(batch), WORDS).scatter_(1, batch.tokens[:, 1:], 1.0)
    return used @ VALUES - (LENGTH - used.sum(-1))


def random_weights(arch: Architecture, seed: int) -> Weights:
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: 0.02 * torch.randn(p.shape, generator=generator) if p.ndim > 1 else p.detach()
        for name, p in Transformer(arch).named_parameters()
    }
    return weights.__getitem__


def write(policy: Transformer, seed: str, groups: int, size: int) -> Rollouts:
    seeds = [f"{seed}/{group}" for group in range(groups)]  # there is one prompt, which only starts the text
    return Rollouts.of(generate(policy, [[0]] * groups, seeds, samples=size, max_new_tokens=LENGTH, stop_ids=()), CPU)


def compare(policy: Transformer, seed: int, name: str, pairs: int) -> Rollouts:
    """Pairs with the preferred text first. The judge is right with probability sigmoid(the true margin)."""
    batch = write(policy, f"{seed}/{name}", pairs, 2)
    chance = margins(true_reward(batch)).sigmoid()
    second_wins = torch.rand(pairs, generator=torch.Generator().manual_seed(seed + pairs)) > chance
    return batch[torch.arange(2 * pairs) ^ second_wins.repeat_interleave(2)]


def fit_reward_model(start: Transformer, seed: int) -> Callable[[Rollouts], Tensor]:
    arch, pairs = replace(ARCH, scalar_head=True), compare(start, seed, "train", PAIRS)
    learner = Learner(arch, random_weights(arch, seed + 1000), CPU, lr=1e-3)
    for batch in 2 * pairs.split(PAIRS // 32):
        fit_pairs(learner, batch, micro_batch_tokens=4096)
    learner.model.requires_grad_(False)
    held_out = compare(start, seed, "held out", 1000)
    ours, best = (
        (margins(r) > 0).float().mean() for r in (sequence_scores(learner.model, held_out), true_reward(held_out))
    )
    print(f"held-out pair accuracy {ours:.1%}, where the true reward itself gets {best:.1%}")
    return lambda batch: sequence_scores(learner.model, batch)


def optimise(
    start: Transformer, reward: Callable[[Rollouts], Tensor], beta: float, seed: int, steps: int
) -> list[Point]:
    hp = Hyperparameters(prompts_per_step=1, group_size=64, baseline="batch-mean", kl_coef=beta)
    trainer = Trainer(REINFORCE, hp, Learner(ARCH, start.get_parameter, CPU, lr=3e-4), start if beta else None)
    policy, batches, points = trainer.policy.model, itertools.count(), []

    def sample() -> Rollouts:
        batch = write(policy, f"{seed}/rl/{next(batches)}", 1, hp.group_size)
        return replace(batch, score=reward(batch))

    for step in range(steps + 1):
        if step % 10 == 0:
            with torch.no_grad():
                texts = write(policy, f"{seed}/eval", 1, 256)
                kl = (texts.sampler_logp - token_logprobs(start, texts)[0]).sum(-1)
            points.append(Point(*(float(x.mean()) for x in (kl, reward(texts), true_reward(texts)))))
        trainer.step(sample)
    return [Point(p.kl, p.learned - points[0].learned, p.true - points[0].true) for p in points]


def experiment(seed: int, steps: int = 300) -> dict[float, list[Point]]:
    start = Learner(ARCH, random_weights(ARCH, seed), CPU, lr=0).model
    reward = fit_reward_model(start, seed)
    return {beta: optimise(start, reward, beta, seed, steps) for beta in (0.0, 0.2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/overoptimisation.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (beta, points) in zip(panels, experiment(args.seed, args.steps).items(), strict=True):
        kl, learned, true = zip(*points, strict=True)
        print(f"beta {beta}: KL {kl[-1]:.1f}, learned {learned[-1]:+.1f}, true {true[-1]:+.1f} (peak {max(true):+.1f})")
        axes.plot(kl, learned, ".-", label="learned reward")
        axes.plot(kl, true, ".-", label="true reward")
        axes.set(title=f"KL coefficient {beta}", xlabel="KL from the start (nats a text)", ylabel="gain in reward")
        axes.legend(frameon=False)
        axes.grid(alpha=0.3)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=110)
    print(f"the plot is in {args.out}")


if __name__ == "__main__":
    main()
