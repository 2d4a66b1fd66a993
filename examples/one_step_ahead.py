"""Asynchronous training: a thread samples and scores the next batch, while the trainer learns from this one.

That hides the wait for a slow reward, such as a judge or a test suite. In return, each batch comes from the weights of
one step earlier. The sampler correction makes up for that: the trainer multiplies each token's loss by
min(pi_old / pi_sampler, --importance-cap), and clips around its own pi_old. The metric gap/mean shows the lag.

It is for one process, and has been tested only on a CPU.

python examples/one_step_ahead.py
"""

import copy
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import nanorl


def collect(source: Any, model: nanorl.Transformer) -> tuple[Any, nanorl.Rollouts]:
    """From a copy of the source: `run.log` reads `run.source`, which must still describe the batch that it logs."""
    source = copy.copy(source)
    return source, source.collect(model)


def train(config: nanorl.Config) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise nanorl.UserError("this example needs a single process: two threads cannot both talk to the other ranks.")
    with nanorl.Run(config) as run, ThreadPoolExecutor(1) as thread:
        trainer = run.trainer
        sampler = copy.deepcopy(trainer.sampling_model())
        if "sampler" in run.state:  # a resumed run samples its first batch with the older weights too
            sampler.load_state_dict(run.state["sampler"])
        run.state["sampler"] = dict(sampler.state_dict())  # these tensors change with the sampler's
        ahead = None
        for step in run.steps():
            run.source, batch = ahead.result() if ahead else collect(run.source, sampler)
            sampler.load_state_dict(trainer.sampling_model().state_dict())
            ahead = thread.submit(collect, run.source, sampler)
            trainer.set_lr(nanorl.lr_factor(step, config, run.budget_spent))
            updates = trainer.step(batch)
            wait([ahead])  # so the step's time is all logged, and no evaluation calls the reward at the same time
            run.log(batch, updates)
            if run.is_due(config.eval_every):
                run.evaluate()
            if run.is_due(config.save_every):
                run.save()


if __name__ == "__main__":
    with nanorl.command_line() as config:
        train(config)
