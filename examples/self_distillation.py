"""On-policy self-distillation: the teacher is the policy itself, with a hint in its prompt.

    A_t = log pi(token t | prompt with the hint) - log pi(token t | prompt)

That is the advantage of --algo distill, without a second model. The policy must be able to use a hint, which the tiny
model is not. Here the hint is the gold answer.

python examples/self_distillation.py --model HuggingFaceTB/SmolLM2-135M-Instruct --task word-problems
"""

from dataclasses import replace

import torch
from torch import Tensor

import nanorl
from nanorl.losses.distill import DISTILL


def advantages(batch: nanorl.Rollouts, hp: nanorl.Hyperparameters) -> Tensor:
    return torch.where(batch.mask, batch.extras["hinted_logp"] - batch.old_logp, 0.0)


def metrics(logp: Tensor, batch: nanorl.Rollouts, hp: nanorl.Hyperparameters) -> dict[str, Tensor]:
    return {"hint_kl": -batch.advantage[batch.mask].mean()}


# With `needs_entropy`, `old_logp` is the trainer's own before the advantages, and so rounds as `hinted_logp` does.
ALGORITHM = replace(DISTILL, advantages=advantages, metrics=metrics, teacher=False, needs_entropy=True)


def with_hint(prompt: str | list[dict[str, str]], answer: str) -> str | list[dict[str, str]]:
    if isinstance(prompt, str):
        return f"Hint: the answer is {answer}.\n{prompt}"
    last = prompt[-1]
    return [*prompt[:-1], last | {"content": f"Hint: the answer is {answer}.\n{last['content']}"}]


def train(config: nanorl.Config) -> None:
    with nanorl.Run(replace(config, algo=__file__)) as run:
        source, trainer, config = run.source, run.trainer, run.config
        if any(problem.answer is None for problem in source.dataset):
            raise nanorl.UserError("the hint is the gold answer, so every row of the data needs one.")
        for step in run.steps():
            trainer.set_lr(nanorl.lr_factor(step, config, run.budget_spent))
            batch = source.collect(trainer.sampling_model())
            problems = [source.dataset[index] for index in batch.problem.tolist()]
            hinted_logp = run.reread(batch, [with_hint(problem.prompt, problem.answer) for problem in problems])
            batch = batch.with_extras(hinted_logp=hinted_logp)
            run.log(batch, trainer.step(batch))
            if run.is_due(config.eval_every):
                run.evaluate()
            if run.is_due(config.save_every):
                run.save()


if __name__ == "__main__":
    with nanorl.command_line() as config:
        train(config)
