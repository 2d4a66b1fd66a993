"""Mistakes in a loop or an algorithm of one's own that would otherwise train on, with a wrong gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanorl.hyperparameters import Hyperparameters
from nanorl.learner import Learner
from nanorl.losses import Algorithm
from nanorl.model import Transformer
from nanorl.rollouts import MAX_REWARD, Rollouts
from nanorl.support.console import UserError, brief


def collection(algorithm: Algorithm, hp: Hyperparameters) -> dict[str, Any]:
    """What decides how a batch is collected. A source and its trainer must agree on it."""
    return {
        "source": algorithm.source,
        "temperature": hp.temperature,
        "greedy baseline": algorithm.greedy_baseline,
        "group filter": algorithm.keep is not None,
    }


def batch_fits(algorithm: Algorithm, hp: Hyperparameters, batch: Rollouts) -> None:
    for name, needed in collection(algorithm, hp).items():
        if batch.collected_with and batch.collected_with[name] != needed:
            raise UserError(
                f"this batch was collected with the {name} {batch.collected_with[name]}, and the trainer needs "
                f"{needed}. Give make_source and Trainer the same algorithm and the same hp."
            )
    if (batch.score.abs() >= MAX_REWARD).any():
        raise UserError(
            f"a score of this batch is beyond {MAX_REWARD:g}, which float32 cannot train on. Scale it down."
        )
    if algorithm.compares_in_group and batch.groups == len(batch):
        raise UserError("this algorithm compares the answers to one prompt, but each prompt has only one.")
    if algorithm.source == "pairs" and (2 * batch.groups != len(batch) or not batch.acted.any(-1).all()):
        raise UserError("a pair is two rows with the same prompt and group number, each with its own completion.")


def models_fit(
    algorithm: Algorithm, hp: Hyperparameters, policy: Any, reference: Any, critic: Any, teacher: Any
) -> None:
    if not isinstance(policy, Learner):
        raise UserError("Trainer needs a Learner as its third argument, such as policy.learner(lr).")
    if algorithm.scalar_head != policy.model.arch.scalar_head:
        raise UserError("the algorithm and the model differ in `scalar_head`: only one is for a reward model.")
    if hp.kl_coef or algorithm.reference:
        if not isinstance(reference, Transformer):
            raise UserError("this algorithm or its KL term needs a reference model, such as deepcopy(policy.model).")
        if reference is policy.model and not policy.lora:
            raise UserError("the reference is the very model that learns. Give a copy: deepcopy(policy.model).")
    if algorithm.teacher and not isinstance(teacher, Transformer):
        raise UserError("this algorithm needs a teacher, such as Trainer(..., teacher=nanorl.load(name).model).")
    if algorithm.teacher and teacher is policy.model:
        raise UserError("the teacher is the very model that learns, so it has nothing to teach. Give another.")
    if algorithm.critic and not (isinstance(critic, Learner) and critic.model.arch.scalar_head):
        raise UserError("this algorithm needs a critic with a scalar head, such as policy.critic(lr).")
    for role, model in {"reference": reference, "teacher": teacher}.items():
        weight = model.norm.weight if isinstance(model, Transformer) else None
        if type(weight) is torch.nn.Parameter and weight.device.type != policy.device.type:  # FSDP moves its own
            raise UserError(
                f"the policy is on {policy.device}, and the {role} on {weight.device}. "
                f'Put both on one device, as with nanorl.load(name, device="{policy.device}").'
            )


def shaped(shape: Callable[[Rollouts, Hyperparameters], Rollouts], batch: Rollouts, hp: Hyperparameters) -> Rollouts:
    """`shape(batch, hp)`. The reward is already made from the score, and the advantages and weights come later."""
    before = {name: getattr(batch, name).clone() for name in ("score", "advantage", "weight")}
    result = shape(batch, hp)
    if not isinstance(result, Rollouts):
        raise UserError(f"the algorithm's shape must return the batch, not {_describe(result)}.")
    for name, old in before.items():
        new = getattr(result, name)
        if new.shape != old.shape or not ((new == old) | (new.isnan() & old.isnan())).all():
            raise UserError(
                f"the algorithm's shape changed batch.{name}, which would have no effect. Change batch.reward, which "
                "is [rows, time]: nanorl.rollouts.on_last_action puts an amount on each row's last token."
            )
    return result


def per_token(part: str, result: Any, batch: Rollouts) -> Tensor:
    """What a part of an algorithm returned, as [rows, time]. Another shape might broadcast along the wrong axis."""
    rows, time = batch.acted.shape
    if not isinstance(result, Tensor) or result.shape not in ((rows, time), (rows, 1)):
        raise UserError(
            f"the algorithm's {part} must be a tensor [rows, time], here {[rows, time]}, not {_describe(result)}. "
            "batch.per_token spreads one number for each row over its tokens."
        )
    return result.expand(rows, time)


def per_group(result: Any, batch: Rollouts) -> Tensor:
    """What `keep` returned. Whole numbers would be taken for row numbers."""
    if not isinstance(result, Tensor) or result.dtype != torch.bool or result.shape != (batch.groups,):
        raise UserError(
            f"the algorithm's keep must be a tensor of {batch.groups} bools, one per group, not {_describe(result)}."
        )
    return result


def _describe(result: Any) -> str:
    return f"{list(result.shape)} of {result.dtype}" if isinstance(result, Tensor) else brief(result)
