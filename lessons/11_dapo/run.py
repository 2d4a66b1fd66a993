"""Turn DAPO's changes on one at a time, then set a length limit that leaves no room to think."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
from torch import Tensor

from lessons import lab
from lessons.worlds import Problems, Puzzles, Words, count_ones
from nanorl import Rollouts
from nanorl.losses.dapo import DAPO
from nanorl.losses.grpo import sequence_mean
from nanorl.losses.ppo import token_mean

OFF: dict[str, Any] = {"clip_high": 0.2, "dynamic_sampling": False, "overlong_mask": False, "overlong_buffer": 0.0}
PLAIN = replace(DAPO, weights=sequence_mean)  # with everything OFF, this is GRPO
CHANGES: dict[str, dict[str, Any]] = {  # each is added to those above it
    "GRPO": {"algorithm": PLAIN, **OFF},
    "+ clip-higher": {"clip_high": 0.28},
    "+ dynamic sampling": {"dynamic_sampling": True},
    "+ token mean": {"algorithm": replace(PLAIN, weights=token_mean)},
    "+ overlong handling": {"overlong_mask": True, "overlong_buffer": 0.2},
}
REMEDIES: dict[str, dict[str, Any]] = {
    "no remedy": {},
    "clip-higher": {"clip_high": 0.28},
    "entropy bonus": {"entropy_coef": 0.45},
}
LIMITS: dict[str, dict[str, Any]] = {
    "limit 14": {"max_new_tokens": 14},
    "limit 8": {"max_new_tokens": 8},
    "limit 8, masked": {"max_new_tokens": 8, "overlong_mask": True},
}


def parity() -> tuple[Problems, Problems]:
    """Is the number of ones odd? "011010001=" is answered by ">0" alone, or after the running parity: "010011110>0"."""
    problems = []
    for bits in Random("parity").sample(list(itertools.product([0, 1], repeat=9)), 2**9):
        prompt = "".join(map(str, bits)) + "="
        working = "".join(str(total % 2) for total in itertools.accumulate(bits))
        for shown in (working, ""):
            problems.append({"prompt": prompt, "answer": working[-1], "completion": f"{shown}>{working[-1]}"})
    return problems[200:], problems[:200]


def safe_or_jackpot(batch: Rollouts) -> Tensor:
    """Each word 1 pays 0.25. The text "2 3" pays 1, but half of it pays nothing."""
    return 0.25 * count_ones(batch) + (batch.tokens[:, 1:] == torch.tensor([2, 3])).all(-1)


def main(options: lab.Options) -> None:
    seed = options.seed
    results: dict[str, float] = {}
    accuracy, guessing, entropy, reward = lab.panels(
        ("Addition: the changes matter little here", "answers sampled", "held-out accuracy"),
        ("Parity: a short limit teaches guessing", "step", "held-out accuracy, with room to think"),
        ("With no bonus, the entropy collapses...", "step", "entropy (nats a token)"),
        ("...before the jackpot is learned", "step", "reward"),
    )
    world = Puzzles(seed, options.warm)
    settings: dict[str, Any] = {}
    for name, change in CHANGES.items():
        settings |= change
        rows = lab.train(world, steps=options.count(60), lr=7e-4, decay=True, seed=seed, **settings)
        lab.plot(accuracy, rows, "accuracy", name, x="sampled")
        results |= lab.accuracies(name, rows) | {f"{name}, thousands of answers": rows[-1]["sampled"] / 1000}

    accuracy.locator_params(axis="x", nbins=5)

    world = Puzzles(seed, 0.0 if options.short else 0.33, parity(), max_new_tokens=14)
    for name, limit in LIMITS.items():
        rows = lab.train(world, DAPO, steps=options.count(20), lr=1e-4, seed=seed, prompts_per_step=16, **OFF | limit)
        lab.plot(guessing, rows, "accuracy", name)
        results |= lab.accuracies(name, rows) | {f"{name}, final length": rows[-1]["length"]}

    words = Words(seed, words=10, length=2, reward=safe_or_jackpot)
    for name, remedy in REMEDIES.items():
        sizes: dict[str, Any] = {"prompts_per_step": 4, "group_size": 32, "steps": options.count(60)}
        rows = lab.train(words, PLAIN, lr=7e-4, seed=seed, **sizes | OFF | remedy)
        lab.plot(entropy, rows, "entropy", name, linestyle="--" if name == "clip-higher" else "-")
        lab.plot(reward, rows, "reward", name, linestyle="--" if name == "clip-higher" else "-")
        results[f"{name}, entropy at step 25"] = rows[:26][-1]["entropy"]
        results[f"{name}, final reward"] = rows[-1]["reward"]
    lab.finish(options, accuracy, results)


if __name__ == "__main__":
    main(lab.options())
