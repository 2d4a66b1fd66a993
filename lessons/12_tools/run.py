"""A tool knows the answer. Does the policy learn to ask, and what does a price on each call do to that?"""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch

from lessons import lab
from lessons.worlds import CPU, Oracle
from nanorl import Episode, Rollouts, Transformer, token_logprobs
from nanorl.losses.grpo import DR_GRPO
from nanorl.losses.reinforce import RLOO


def taught(world: Oracle, steps: int) -> Transformer:
    """SFT on episodes that are right, of which one in five or so has asked."""
    student, teacher = lab.learner(world.start, lr=3e-3), world.start
    for step in range(steps):
        batch, secret = world.play(teacher, f"shown/{step}", size=1, groups=256)
        shown = batch[world.outcome(batch, secret)[0] == 1]
        loss = -token_logprobs(student.model, shown)[0].sum() / len(shown)
        loss.backward()
        student.step(loss)
    return student.model


def unmasked(batch: Rollouts) -> Rollouts:
    """The mistake: everything after the prompt counts as the policy's own."""
    time = torch.arange(batch.tokens.shape[1])
    return replace(batch, acted=(time >= batch.prompt_length[:, None]) & (time < batch.length[:, None]))


def main(options: lab.Options) -> None:
    seed, results = options.seed, dict[str, float]()
    asks, accuracy, errors = lab.panels(
        ("A price can stop the calls early...", "step", "call rate"),
        ("...and with it the learning", "step", "accuracy"),
        ("Training on the tool's tokens adds bias", "episodes averaged", "relative error of the gradient"),
    )
    fresh = Oracle(seed).start
    warm = taught(Oracle(seed), options.count(40))
    runs = {"free": (0.0, fresh), "price 0.4": (0.4, fresh), "price 0.4, after SFT": (0.4, warm)}
    for name, (price, start) in (runs | {"price 0.9, after SFT": (0.9, warm)}).items():
        world = Oracle(seed, price)
        world.start = start
        rows = lab.train(world, DR_GRPO, steps=options.count(80), lr=1e-3, seed=seed, mini_batches=1)
        lab.plot(asks, rows, "asks", name)
        lab.plot(accuracy, rows, "accuracy", name)
        results |= {f"{name}, final call rate": rows[-1]["asks"], f"{name}, final accuracy": rows[-1]["accuracy"]}

    # J is a sum over few episodes: for each secret, say it at once, or ask and then say it.
    world = Oracle(seed)
    winners = [[secret] for secret in range(4)] + [[world.ASK, secret, secret] for secret in range(4)]
    texts = Rollouts.of([Episode([0], 0, y, told={1}) for y in winners], CPU)
    truth = lab.gradient(token_logprobs(warm, texts)[0].sum(-1).exp().sum() / 4, warm)
    batches = [world.write(warm, f"gradient/{n}", size=8, groups=64) for n in range(options.count(64))]
    for name, change in {"masked": lambda batch: batch, "unmasked": unmasked}.items():
        sums = torch.stack([lab.estimate(warm, RLOO, change(batch)) for batch in batches]).cumsum(0)
        distances = [lab.error([total / count], truth) for count, total in enumerate(sums, 1)]
        errors.loglog([512 * count for count in range(1, len(sums) + 1)], distances, label=f"reply {name}")
        results[f"reply {name}, relative error"] = distances[-1]
    lab.finish(options, asks, results)


if __name__ == "__main__":
    main(lab.options())
