"""Which optimizer steps each weight, and what a checkpoint holds of their state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nanorl.engine import parallel
from nanorl.support.console import UserError, brief


class Optimizers:
    """AdamW, and any optimizers of the user's own that have taken weights over from it."""

    def __init__(self, adamw: Optimizer, weights: dict[str, Any]) -> None:
        self.adamw = adamw
        self.own: list[Optimizer] = []
        self.names = {weight: name for name, weight in weights.items()}
        for p in self.names:  # made now and not at the first step, so that a checkpoint has a place to go
            step = torch.zeros((), dtype=torch.float32, device=p.device)
            adamw.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}

    def add(self, optimizer: Optimizer, peak_lr: float) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"use_optimizer takes a torch.optim.Optimizer, not {brief(optimizer)}.")
        taken = set(_weights(optimizer))
        if not taken <= set(_weights(self.adamw)):
            raise UserError("an optimizer must get its weights from learner.trained(), and share none with another.")
        for group in self.adamw.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in taken]
        for weight in taken:
            del self.adamw.state[weight]
        for group in optimizer.param_groups:  # its learning rates become its peaks, and follow the same schedule
            group["lr_multiple"] = float(group["lr"]) / peak_lr if peak_lr else 1.0
        self.own.append(optimizer)

    def step(self, lr: float) -> None:
        for optimizer in (self.adamw, *self.own):
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_multiple", 1.0)
            optimizer.step()

    def set_adamw_steps(self, steps: int) -> None:
        for state in self.adamw.state.values():
            state["step"].fill_(steps)

    def moments(self) -> dict[str, Tensor]:
        """The state that has a number for each number of a weight. It is large, and is sharded like the weight."""
        found: dict[str, Tensor] = {}
        for optimizer in (self.adamw, *self.own):
            for weight in _weights(optimizer):
                state = optimizer.state.get(weight, {})
                found |= {f"{self.names[weight]}/{key}": x for key, x in state.items() if _is_moment(x, weight)}
        return found

    def outline(self) -> dict[str, list[str]]:
        """Each of the user's optimizers, with the names of its weights."""
        return {
            f"{type(optimizer).__name__} ({self.names[weights[0]]} ...)": [self.names[weight] for weight in weights]
            for optimizer, weights in zip(self.own, map(_weights, self.own), strict=True)
        }

    def other_state(self) -> list[dict[str, Any]]:
        """All that the user's optimizers hold besides the numbers in their `moments`."""
        states = []
        for optimizer in self.own:
            saved, weights = optimizer.state_dict(), _weights(optimizer)
            moments, rest = {}, {}
            for index, state in saved["state"].items():
                moments[index] = [key for key, x in state.items() if _is_moment(x, weights[index])]
                rest[index] = {key: x for key, x in state.items() if key not in moments[index]}
            states.append({"moments": moments, "rest": rest, "groups": saved["param_groups"]})
        return states

    def set_other_state(self, states: list[dict[str, Any]]) -> None:
        """The moments become zeros, for the caller to fill. The learning rates stay those of today's script."""
        for optimizer, saved in zip(self.own, states, strict=True):
            weights, state = _weights(optimizer), {}
            for index, rest in saved["rest"].items():
                state[index] = rest | {key: torch.zeros_like(weights[index]) for key in saved["moments"][index]}
            pairs = zip(saved["groups"], optimizer.param_groups, strict=True)
            groups = [then | {"lr_multiple": now.get("lr_multiple", 1.0)} for then, now in pairs]
            optimizer.load_state_dict({"state": state, "param_groups": groups})


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _is_moment(x: Any, weight: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == weight.shape and parallel.piece(x).shape == parallel.piece(weight).shape
