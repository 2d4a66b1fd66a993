"""The ladder: reinforce.py, ppo.py, grpo.py, dapo.py. Each holds what its paper changed in the one before.

Every objective is sum(weight * token_loss), so an algorithm is three functions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nanorl.hyperparameters import Hyperparameters
from nanorl.rollouts import Rollouts


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    # How much better than expected was each token? Sees the whole batch. Gives [rows, time].
    advantages: Callable[[Rollouts, Hyperparameters], Tensor]
    # What share of the loss does each token get? Sees a whole mini-batch. Gives [rows, time].
    weights: Callable[[Rollouts, Hyperparameters], Tensor]
    # What does a token cost, given its log-prob now? Sees a few whole rows. Gives [rows, time].
    token_loss: Callable[[Tensor, Rollouts, Hyperparameters], Tensor]

    # Optional parts.
    shape: Callable[[Rollouts, Hyperparameters], Rollouts] | None = None  # changes `reward` or `ignored`
    keep: Callable[[Rollouts, Hyperparameters], Tensor] | None = None  # [prompts]: the others are replaced
    critic: bool = False  # train a critic, and fill in `old_value`
    greedy_baseline: bool = False  # fill in `greedy_score`
    compares_in_group: bool = False  # needs a group size of at least 2
    defaults: Mapping[str, Any] = field(default_factory=dict)  # its own settings; flags override them
