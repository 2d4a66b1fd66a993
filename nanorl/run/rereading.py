"""`Run.reread`: what a model would have said of a batch's completions, had it been given other prompts."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from nanorl.data.messages import text_or_messages
from nanorl.engine.batching import map_rows
from nanorl.loop import Trainer, teacher_logprobs
from nanorl.pretrained.chat import Prompt
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.plan import Plan
from nanorl.support.console import UserError, brief


@torch.no_grad()
def reread(plan: Plan, trainer: Trainer, batch: Rollouts, prompts: Sequence[Prompt], role: str) -> Tensor:
    """[rows, time]. The new prompts have other lengths, but each log-prob stays where its token is in `batch`."""
    models = {"policy": trainer.policy.model, "teacher": trainer.teacher, "reference": trainer.reference}
    model = models.get(role)
    if model is None:
        present = " or ".join(repr(name) for name, each in models.items() if each is not None)
        raise UserError(f"in this run, the model that rereads must be {present}, not {brief(role)}.")
    if not isinstance(prompts, list | tuple) or len(prompts) != len(batch):
        raise UserError(f"reread takes a list with a prompt for each of the {len(batch)} rows, not {brief(prompts)}.")
    if not batch:
        return batch.old_logp
    episodes = []
    for episode, prompt in zip(_episodes(batch), prompts, strict=True):
        episode.prompt = _encoded(plan, episode.problem, prompt)
        if not 0 < len(episode.prompt) <= model.arch.context - len(episode.completion):
            raise UserError(
                f"the prompt {brief(prompt)} has {len(episode.prompt):,} tokens. It needs at least one, and the {role} "
                f"reads {model.arch.context:,}, of which the completion takes {len(episode.completion):,}."
            )
        episodes.append(episode)
    other, hp = Rollouts.of(episodes, batch.tokens.device), trainer.hp
    read = partial(trainer.reference_logp, model) if role == "reference" else partial(teacher_logprobs, model, hp)
    logp = map_rows(read, other, hp.micro_batch_tokens)
    return logp.new_zeros(batch.acted.shape).masked_scatter(batch.acted, logp[other.acted])


def _episodes(batch: Rollouts) -> Iterator[Episode]:
    """Without their prompts."""
    columns = batch.tokens, batch.acted, batch.prompt_length, batch.length, batch.group, batch.problem
    for tokens, acted, start, stop, group, problem in zip(*(column.tolist() for column in columns), strict=True):
        told = {position for position, is_action in enumerate(acted[start:stop]) if not is_action}
        yield Episode([], group, completion=tokens[start:stop], told=told, problem=problem)


def _encoded(plan: Plan, index: int, prompt: Prompt) -> list[int]:
    """With the system message, the tools and the earlier turns that this problem's own prompt has."""
    checked = text_or_messages(prompt, "a prompt for reread") if isinstance(prompt, list) else prompt
    if not isinstance(checked, str | list):
        raise UserError(f"a prompt for reread is a text or a list of messages, not {brief(prompt)}.")
    task, row = plan.task.locate(index)
    problem = task.rows[row].problem
    return problem.own_chat(task.rules.chat).encode_prompt(problem.after_history(checked))
