"""The inside of train.py's loop, for every algorithm: from a scored batch to advantages, a loss, and new weights.

    batch = source.collect(model)   # collect.py
    trainer.step(batch)             # this file

A step learns from one batch, and an epoch is one pass over that batch. The batch is split into mini-batches, and
each gives one update of the weights. Micro-batches only save memory: `_map_rows(function, batch)` has the result
of `function(batch)`, but computes it a few rows at a time, and shares those between the ranks.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nanorl import checks
from nanorl.engine import batching
from nanorl.hyperparameters import Hyperparameters
from nanorl.learner import Learner
from nanorl.logprobs import sequence_scores, token_logprobs, token_values
from nanorl.lora import adapters_off
from nanorl.losses import Algorithm, grpo, ppo
from nanorl.model import Transformer
from nanorl.rollouts import Rollouts, on_last_action
from nanorl.support.clock import Clock


def with_advantages(algorithm: Algorithm, batch: Rollouts, hp: Hyperparameters) -> Rollouts:
    """From one score for each row, to a reward and an advantage for each token."""
    reward = batch.placed_score()
    if hp.kl_coef and hp.kl_in == "reward":
        reward = reward - ppo.kl_penalty(batch, hp)
    batch = replace(batch, reward=reward, ignored=batch.score.isnan())  # no score is not a score of 0
    if algorithm.shape:
        batch = checks.shaped(algorithm.shape, batch, hp)
    if algorithm.critic:
        batch = replace(batch, recorded_value_target=ppo.value_targets(batch, hp))
    return replace(batch, advantage=algorithm.advantages(batch, hp))


def weighted_loss(
    algorithm: Algorithm, logp: Tensor, entropy: Tensor, batch: Rollouts, hp: Hyperparameters
) -> Tensor:  # [rows, time]: the objective is the sum
    loss = checks.per_token("token_loss", algorithm.token_loss(logp, batch, hp), batch)
    loss = loss * ppo.sampler_correction(batch, hp)
    if hp.kl_coef and hp.kl_in == "loss":
        loss = loss + grpo.kl_loss(logp, batch, hp)
    if hp.entropy_coef:
        loss = loss - hp.entropy_coef * entropy
    return batch.weight * loss


class Update(NamedTuple):
    """What one optimizer step saw, for the metrics."""

    batch: Rollouts
    logp: Tensor
    entropy: Tensor
    loss: float
    grad_norm: float  # not finite if the step was skipped
    value_loss: float | None = None
    value_grad_norm: float | None = None
    idle: Tensor | None = None  # [rows]: those that took no backward pass
    kl_coef: float = 0.0


@dataclass
class Trainer:
    algorithm: Algorithm
    hp: Hyperparameters
    policy: Learner  # or the reward model, if that is what the algorithm trains
    reference: Transformer | None = None  # with LoRA, the policy's own model will do
    critic: Learner | None = None
    clock: Clock = field(default_factory=Clock)
    steps: int = 0  # batches learned from so far
    teacher: Transformer | None = None

    def __post_init__(self) -> None:
        self.hp = self.algorithm.with_defaults(self.hp)

    @property
    def learners(self) -> dict[str, Learner]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    def set_lr(self, factor: float) -> None:
        """For a schedule: the next updates use this share of each learner's peak learning rate."""
        for learner in self.learners.values():
            learner.lr = learner.peak_lr * factor

    def sampling_model(self) -> Transformer:
        """The current policy, for `source.collect`. A sampler needs it whole, with any adapters merged in."""
        if self.algorithm.source != "samples":
            return self.policy.model
        with self.clock("sample"):
            return self.policy.unsharded()

    def step(self, batch: Rollouts) -> list[list[Update]]:
        """Learn from one scored batch. Returns the updates of each epoch."""
        self.steps += 1
        if not batch:
            return []
        checks.models_fit(self.algorithm, self.hp, self.policy, self.reference, self.critic, self.teacher)
        checks.batch_fits(self.algorithm, self.hp, batch)
        with self.clock("weigh"):
            batch = self.compute_advantages(replace(batch, step=self.steps))
            mini_batches = batch.split(self.hp.mini_batches)
        epochs = []
        with self.clock("update"):
            for _ in range(self.hp.epochs):
                epochs.append([self.update(mini_batch) for mini_batch in mini_batches])
        if self.hp.kl_target:
            kl = sum(float((update.batch.old_logp - update.batch.ref_logp).sum()) for update in epochs[0])
            self.hp = replace(self.hp, kl_coef=ppo.adapted_kl_coef(kl / len(batch), len(batch), self.hp))
        return epochs

    @torch.no_grad()
    def compute_advantages(self, batch: Rollouts) -> Rollouts:
        """Record what the models say before any update, and then turn the scores into advantages."""
        if self.needs_old_logp:
            logp, entropy = self._record(partial(forward, self.policy.model, self.hp), batch).unbind(-1)
            batch = replace(batch, old_logp=logp, recorded_entropy=entropy)
        if self.reference is not None:
            logp = self._record(partial(self.reference_logp, self.reference), batch)
            batch = replace(batch, recorded_ref_logp=logp)
        if self.teacher is not None:
            logp = self._record(partial(teacher_logprobs, self.teacher, self.hp), batch)
            batch = replace(batch, recorded_teacher_logp=logp)
        if self.critic is not None:
            batch = replace(batch, recorded_old_value=self._record(partial(token_values, self.critic.model), batch))
        batch = with_advantages(self.algorithm, batch, self.hp)
        checks.per_token("shaped reward", batch.reward, batch)
        return replace(batch, advantage=checks.per_token("advantages", batch.advantage, batch))

    def reference_logp(self, reference: Transformer, batch: Rollouts) -> Tensor:  # [rows, time]
        with adapters_off(reference) if reference is self.policy.model else nullcontext():
            return forward(reference, self.hp, batch)[..., 0]

    def update(self, batch: Rollouts) -> Update:
        """One optimizer step. The loss weights are set before the batch is cut up, so no cut changes the gradient."""
        batch = replace(batch, weight=checks.per_token("weights", self.algorithm.weights(batch, self.hp), batch))
        # If the old log-probs had their own pass, skip no rows: other micro-batches would round differently.
        idle = None if self.needs_old_logp else idle_rows(self.algorithm, batch, self.hp)
        logp, entropy, loss = self._map_rows(self._policy_backward, batch, no_grad=idle).unbind(-1)
        grad_norm = self.policy.step(loss.sum())
        batch = self._with_old_policy(batch, logp, entropy)
        update = Update(batch, logp, entropy, float(loss.sum()), grad_norm, idle=idle, kl_coef=self.hp.kl_coef)
        if self.critic is None:
            return update
        value_loss = self._map_rows(partial(self._critic_backward, self.critic), batch).sum()
        return update._replace(value_loss=float(value_loss), value_grad_norm=self.critic.step(value_loss))

    def _policy_backward(self, batch: Rollouts) -> Tensor:  # [rows, time, 3]
        """Add these rows' gradient to the policy's. The results are stacked, since `_map_rows` joins one tensor."""
        if torch.is_grad_enabled() or batch.sampler_entropy is None:
            logp, entropy = forward(self.policy.model, self.hp, batch).unbind(-1)
        else:  # idle rows only feed the metrics, and the sampler has recorded what those need
            logp, entropy = batch.sampler_logp, batch.sampler_entropy
        batch = self._with_old_policy(batch, logp, entropy)
        loss = weighted_loss(self.algorithm, logp, entropy, batch, self.hp)
        if loss.requires_grad:  # idle rows are run without gradients
            self.policy.backward(loss.sum())
        return torch.stack([logp, entropy, loss], dim=-1)

    def _critic_backward(self, critic: Learner, batch: Rollouts) -> Tensor:  # [rows, time]
        loss = batch.weight * ppo.value_loss(token_values(critic.model, batch), batch, self.hp)
        critic.backward(self.hp.value_coef * loss.sum())
        return loss

    # Where the loss's old log-probs come from. Always from the trainer: in bf16 the sampler's differ enough to
    # trip the clip. With a single update they are that update's own log-probs, detached, and cost nothing.

    @property
    def needs_old_logp(self) -> bool:
        """Whether they need a pass of their own: for a second update, or because the advantages depend on them."""
        several_updates = self.hp.epochs * self.hp.mini_batches > 1
        kl_in_reward = self.reference is not None and self.hp.kl_in == "reward"
        return several_updates or kl_in_reward or self.algorithm.needs_entropy or self.algorithm.teacher

    def _with_old_policy(self, batch: Rollouts, logp: Tensor, entropy: Tensor) -> Rollouts:
        if self.needs_old_logp:
            return batch
        return replace(batch, old_logp=logp.detach(), recorded_entropy=entropy.detach())

    def _record(self, function: Callable[[Rollouts], Tensor], batch: Rollouts) -> Tensor:
        """With the same cuts as the updates. They then round the same way, and the first ratio is exactly 1."""
        return torch.cat([self._map_rows(function, mini_batch) for mini_batch in batch.split(self.hp.mini_batches)])

    def _map_rows(
        self, function: Callable[[Rollouts], Tensor], batch: Rollouts, no_grad: Tensor | None = None
    ) -> Tensor:
        together = batch.by_group(batch.length).shape[1] if self.algorithm.keeps_groups_whole else 1
        alone = not self.policy.sharded  # the ranks can only share the work of a model that they share
        return batching.map_rows(function, batch, self.hp.micro_batch_tokens, no_grad, together, alone)


def forward(model: Transformer, hp: Hyperparameters, batch: Rollouts) -> Tensor:  # [rows, time, 2]
    """Each token's log-prob and entropy. A reward model gives its score instead, on the row's last token."""
    if model.arch.scalar_head:
        scores = on_last_action(sequence_scores(model, batch), batch.acted)
        return torch.stack([scores, torch.zeros_like(scores)], dim=-1)
    logp, entropy = token_logprobs(model, batch, hp.temperature)
    if not hp.entropy_coef:  # then it is only a metric, and needs no backward pass
        entropy = entropy.detach()
    return torch.stack([logp, entropy], dim=-1)


def teacher_logprobs(teacher: Transformer, hp: Hyperparameters, batch: Rollouts) -> Tensor:  # [rows, time]
    """Models with one tokenizer may pad its vocabulary to different sizes. An id that the teacher lacks is unlikely."""
    known = batch.tokens < teacher.arch.vocab
    logp, _ = token_logprobs(teacher, replace(batch, tokens=batch.tokens.where(known, 0)), hp.temperature)
    return torch.where(batch.acted & ~known, -50.0, logp)


def idle_rows(algorithm: Algorithm, batch: Rollouts, hp: Hyperparameters) -> Tensor | None:  # [rows]
    """The rows that have no gradient, such as those of a tied group. They can skip the backward pass."""
    if not algorithm.may_skip_rows:
        return None
    if hp.entropy_coef or (hp.kl_coef and hp.kl_in == "loss"):  # these terms have a gradient at any advantage
        return ((batch.advantage == 0) & (batch.weight == 0)).all(-1)
    return (batch.advantage == 0).all(-1)
