"""nanorl.train: the loop of train.py, which an installed package lacks. A test keeps the two equal."""

import math
from pathlib import Path

from nanorl.run.config import Config
from nanorl.run.dry_run import dry_run
from nanorl.run.run import Run


def train(config: Config) -> Path | None:
    """Do what `nanorl train` does. Returns the run folder, or None after a dry run.

    Raises UserError for a mistake in the settings or the data, and TrainingStopped when the run cannot go on.
    """
    if isinstance(config, Config) and config.dry_run:
        dry_run(config)
        return None
    with Run(config) as run:
        source, trainer = run.source, run.trainer
        for step in run.steps():
            trainer.set_lr(lr_factor(step, config, run.budget_spent))
            batch = source.collect(trainer.sampling_model())
            updates = trainer.step(batch)
            run.log(batch, updates)
            if run.is_due(config.eval_every):
                run.evaluate()
            if run.is_due(config.save_every):
                run.save()
    return run.out


def lr_factor(step: int, config: Config, budget_spent: float = 0.0) -> float:
    """For step = 1 ... config.steps: a ramp up to 1, then a decay that would reach 0 one step after the last.

    If the token budget will end the run sooner than --steps does, the decay follows the budget.
    """
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = max((step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps), budget_spent)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.lr_decay]
