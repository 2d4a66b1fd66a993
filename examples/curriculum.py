"""A curriculum: choose the problems that the policy has lately passed some of the time.

A group teaches nothing if all its answers are right, or all are wrong. At the pass rate p the reward's variance is
p (1 - p), so we draw problems in proportion to that. It can only help once a problem comes round a second time.

python examples/curriculum.py
"""

from random import Random

import torch
from torch import Tensor

import nanorl

PASS_MARK = 1.0  # the score that counts as a pass
FLOOR = 0.02  # added to every weight: a problem that was too hard may have come within reach


def choose(pass_rate: Tensor, count: int, seed: str) -> Tensor:  # [problems] -> [count]
    """The generator depends on the `seed` alone, so a resumed run makes the same choices."""
    p = pass_rate.nan_to_num(0.5)  # an untried problem gets the highest weight
    generator = torch.Generator().manual_seed(Random(seed).getrandbits(63))
    return torch.multinomial(p * (1 - p) + FLOOR, count, replacement=count > len(p), generator=generator)


def update(pass_rate: Tensor, batch: nanorl.Rollouts) -> None:
    """The newest group counts as much as all the earlier ones together, because the policy keeps changing."""
    problems = batch.by_group(batch.problem)[:, 0].cpu()
    now = batch.by_group(batch.score >= PASS_MARK).float().mean(-1).cpu()
    pass_rate[problems] = torch.stack([pass_rate[problems], now]).nanmean(0)


def train(config: nanorl.Config) -> None:
    with nanorl.Run(config) as run:
        source, trainer = run.source, run.trainer
        # Checkpoints hold `run.state`, so after a resume this key is there already. NaN marks an untried problem.
        pass_rate = run.state.setdefault("pass_rate", torch.full([len(source.dataset)], torch.nan))
        for step in run.steps():
            trainer.set_lr(nanorl.lr_factor(step, config, run.budget_spent))
            problems = choose(pass_rate, config.prompts_per_step, seed=f"{config.seed}/{step}")
            batch = source.collect(trainer.sampling_model(), problems=problems)
            if batch:  # DAPO may have dropped every group
                update(pass_rate, batch)
            run.log(batch, trainer.step(batch))
            if run.is_due(config.eval_every):
                run.evaluate()
            if run.is_due(config.save_every):
                run.save()


if __name__ == "__main__":
    with nanorl.command_line() as config:
        train(config)
