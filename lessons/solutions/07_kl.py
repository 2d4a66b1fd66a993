"""Solutions to lesson 07. Each function takes the place of the one with its name."""

from torch import Tensor

from lessons import lab
from nanorl import Hyperparameters, Rollouts
from nanorl.learner import Learner
from nanorl.losses.ppo import whiten
from nanorl.losses.reinforce import reward_to_go
from nanorl.model import Transformer


def exact_kl(logits: Tensor, ref_logits: Tensor) -> Tensor:
    logp, ref_logp = logits.log_softmax(-1), ref_logits.log_softmax(-1)
    return (logp.exp() * (logp - ref_logp)).sum(-1)


def set_up(start: Transformer) -> tuple[Learner, Transformer]:
    """The bug: .eval() returns the model itself, so the policy was its own reference. The learner has a copy."""
    return lab.learner(start, lr=5e-4), start


def global_advantages(batch: Rollouts, hp: Hyperparameters) -> Tensor:
    return whiten(reward_to_go(batch.reward, batch.mask, hp.gamma), batch.mask)
