"""All that a Trainer remembers: what a checkpoint holds of it, and how a step that failed halfway is undone."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from nanorl.engine import parallel
from nanorl.engine.loss_scale import LossScale
from nanorl.loop import Trainer
from nanorl.storage.packed import pack, unpack
from nanorl.support.console import UserError

_MOST_UNDO_BYTES = 2**31  # of a rank's weights and optimizer state. More is too costly to copy before every step.


def tensors(trainer: Trainer) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for role, learner in trainer.learners.items():
        found |= {f"{role}/{name}": tensor for name, tensor in learner.tensors().items()}
    return found


def weights(trainer: Trainer) -> dict[str, Tensor]:
    """`tensors`, without the optimizers' state."""
    roles = trainer.learners.items()
    return {f"{role}/{name}": weight for role, learner in roles for name, weight in learner.trained().items()}


def own_optimizers(trainer: Trainer) -> dict[str, Any]:
    """What `tensors` lacks of the optimizers that a user's loop has added."""
    added = {role: learner.optimizers for role, learner in trainer.learners.items() if learner.optimizers.own}
    return {role: (optimizers.outline(), optimizers.other_state()) for role, optimizers in added.items()}


def set_own_optimizers(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Call this before writing to the tensors."""
    for role, learner in trainer.learners.items():
        outline, state = saved.get(role, ({}, []))
        if list(outline.items()) != list(learner.optimizers.outline().items()):
            raise UserError(
                f"the {role} was trained with {' and '.join(outline) or 'AdamW alone'}, and this loop's optimizers "
                "differ. Resume with the script that began the run. It must call use_optimizer before run.steps()."
            )
        learner.optimizers.set_other_state(state)


def numbers(trainer: Trainer) -> dict[str, Any]:
    """The rest, as JSON can hold it."""
    roles = trainer.learners.items()
    return {
        "trainer_steps": trainer.steps,
        "kl_coef": trainer.hp.kl_coef,
        "optimizer_steps": {role: learner.steps for role, learner in roles},
        "loss_scales": {role: learner.loss_scale for role, learner in roles if learner.loss_scale},
    }


def set_numbers(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Call this after writing to the tensors. A run may have changed its dtype, and so gained or lost a loss scale."""
    trainer.steps = saved["trainer_steps"]
    trainer.hp = replace(trainer.hp, kl_coef=saved["kl_coef"])
    for role, learner in trainer.learners.items():
        learner.changed(saved["optimizer_steps"][role])
        if learner.loss_scale:
            learner.loss_scale = LossScale(*saved["loss_scales"].get(role, ()))


class LastWholeStep:
    """The trainer as it was when the last step ended."""

    def __init__(self, trainer: Trainer, may_fail_halfway: bool) -> None:
        self.trainer = trainer
        self.may_fail_halfway = may_fail_halfway
        self.remember()

    def remember(self) -> None:
        self.numbers = numbers(self.trainer)
        self.copies: dict[str, Tensor] = {}  # of this rank's pieces
        now = tensors(self.trainer) if self.may_fail_halfway else {}
        if now and sum(tensor.nbytes for tensor in now.values()) / parallel.size() <= _MOST_UNDO_BYTES:
            self.copies = {name: parallel.piece(tensor).to("cpu", copy=True) for name, tensor in now.items()}
            self.own_optimizers = pack(own_optimizers(self.trainer))

    def is_behind(self) -> bool:
        """Whether the trainer has begun to learn from another batch."""
        now = numbers(self.trainer)
        return any(now[kind] != self.numbers[kind] for kind in ("trainer_steps", "optimizer_steps"))

    def go_back(self) -> bool:
        """Returns whether that was possible."""
        if numbers(self.trainer)["optimizer_steps"] != self.numbers["optimizer_steps"]:
            if not self.copies:
                return False
            set_own_optimizers(self.trainer, unpack(self.own_optimizers, self.trainer.policy.device))
            for name, tensor in tensors(self.trainer).items():
                parallel.piece(tensor).copy_(self.copies[name])
        set_numbers(self.trainer, self.numbers)
        return True

    def unchanged_learners(self) -> list[str]:
        """Those that have neither taken an update since then, nor lowered their loss scale to try again."""
        now = numbers(self.trainer)
        return [
            role
            for role in self.trainer.learners
            if all(now[kind].get(role) == self.numbers[kind].get(role) for kind in ("optimizer_steps", "loss_scales"))
        ]
