"""Use each batch once, and then eight times: with the clip, and without it."""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

from lessons import lab
from lessons.worlds import Puzzles
from nanorl.losses.ppo import clipped_loss
from nanorl.losses.reinforce import RLOO

# PPO's loss with lesson 04's advantages, so that no critic can take the credit or the blame.
CLIPPED = replace(RLOO, token_loss=clipped_loss)
ARMS: dict[str, dict[str, Any]] = {
    "1 update": {"epochs": 1},
    "8 updates, clipped": {"epochs": 4, "mini_batches": 2},
    "8 updates, no clip": {"epochs": 4, "mini_batches": 2, "clip_low": 1.0, "clip_high": 1e9},
}


def main(options: lab.Options) -> None:
    seed = options.seed
    results: dict[str, float] = {}
    accuracy, drift = lab.panels(
        ("Reusing a batch helps, if it is clipped", "batches sampled", "held-out accuracy"),
        ("The clip keeps the policy near the old one", "batches sampled", "drift: mean of (log ratio)² / 2"),
    )
    world = Puzzles(seed, options.warm)
    for name, settings in ARMS.items():
        rows = lab.train(world, CLIPPED, prompts_per_step=96, steps=options.count(50), lr=5e-4, seed=seed, **settings)
        lab.plot(accuracy, rows, "accuracy", name)
        lab.plot(drift, rows, "drift/k2", name)
        results |= lab.accuracies(name, rows)
        results[f"{name}, median drift"] = median(row["drift/k2"] for row in rows[1:])
    for other in ("1 update", "8 updates, no clip"):
        lead = results["8 updates, clipped, final accuracy"] - results[f"{other}, final accuracy"]
        results[f"lead of the clipped run over {other}"] = lead
    lab.finish(options, accuracy, results)


if __name__ == "__main__":
    main(lab.options())
