"""Read these in order: reinforce.py, ppo.py, grpo.py, dapo.py. Each file holds only what its paper changed.

The others stand beside that ladder. gspo.py and cispo.py change the clip, sft.py and rejection.py imitate,
bradley_terry.py and dpo.py learn from pairs, and distill.py learns from a teacher.

Every objective is sum(weight * token_loss), so an algorithm is three functions, and a list of what it needs.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from torch import Tensor

from nanorl.defaults import settle
from nanorl.hyperparameters import Hyperparameters
from nanorl.rollouts import Rollouts
from nanorl.support.console import UserError, brief
from nanorl.support.settings import defaults_of

_TokenLoss = TypeVar("_TokenLoss", bound=Callable[[Tensor, Rollouts, Hyperparameters], Tensor])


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
    keep: Callable[[Rollouts, Hyperparameters], Tensor] | None = None  # [prompts]: new prompts replace the others
    metrics: Callable[[Tensor, Rollouts, Hyperparameters], Mapping[str, Any]] | None = None  # logged as algo/NAME

    # What it needs.
    source: Literal["samples", "demonstrations", "pairs"] = "samples"  # where its rows come from
    compares_in_group: bool = False  # a group size of at least 2
    whole_groups: bool = False  # `token_loss` must see all the rows of a group together
    needs_entropy: bool = False  # `old_entropy` and the exact `old_logp`, before the advantages
    reference: bool = False  # `ref_logp`, even without a KL term
    critic: bool = False  # a critic, and its `old_value`
    teacher: bool = False  # a teacher, and its `teacher_logp`. A reward is then optional.
    greedy_baseline: bool = False  # `greedy_score`
    scalar_head: bool = False  # it trains a reward model: `token_loss` gets scores in place of log-probs

    # Settings. Flags override both kinds.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # its defaults for nanorl's settings
    settings: Mapping[str, Any] = field(default_factory=dict)  # its own, with their defaults. Read as hp.set[NAME].

    def __post_init__(self) -> None:
        if self.source not in ("samples", "demonstrations", "pairs"):
            raise UserError(f"an Algorithm's source is samples, demonstrations or pairs, not {brief(self.source)}.")

    def with_defaults(self, hp: Hyperparameters) -> Hyperparameters:
        """`hp`, with this algorithm's default for each setting that the user did not give."""
        names = defaults_of(Hyperparameters)  # an algorithm also has defaults for a run, such as `lr`
        changed_by_a_subclass = {name: x for name, x in defaults_of(type(hp)).items() if x != names.get(name)}
        given = (self.defaults, changed_by_a_subclass, hp._settled())
        layers = [{name: layer[name] for name in layer if name in names} for layer in given]
        values = settle(Hyperparameters, layers, self.settings, self.source)
        if self.source != "samples":  # there is no sampler, so nothing to match and nothing to correct for
            values |= {"temperature": 1.0, "importance_cap": 0.0, "group_size": 2 if self.source == "pairs" else 1}
        completed = copy.copy(hp)  # `replace` would count the defaults as given
        vars(completed).update(values)
        return completed

    @property
    def keeps_groups_whole(self) -> bool:
        return self.whole_groups or self.source == "pairs"

    @property
    def may_skip_rows(self) -> bool:
        marked = getattr(self.token_loss, "zero_without_advantage", None)
        return marked is self.token_loss and not self.keeps_groups_whole


def zero_without_advantage(token_loss: _TokenLoss) -> _TokenLoss:
    """Promise that this loss has no gradient in a row whose advantages are all 0. Such rows then skip the backward.

    The promise is about this one function. A loss that calls it, wraps it or replaces it does not inherit it.
    """
    vars(token_loss)["zero_without_advantage"] = token_loss
    return token_loss
