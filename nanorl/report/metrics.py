"""One step's line of metrics.jsonl. docs/metrics.md says what each figure means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor

from nanorl.engine import costs, parallel
from nanorl.engine.batching import balance, learning_rows
from nanorl.hyperparameters import Hyperparameters
from nanorl.loop import Trainer, Update
from nanorl.losses import Algorithm, kl, ppo
from nanorl.losses.bradley_terry import margins
from nanorl.losses.reinforce import tied
from nanorl.model import Architecture
from nanorl.packing import Packing
from nanorl.rollouts import Episode, Rollouts
from nanorl.support.console import UserError, brief
from nanorl.tasks.envs import turn_count
from nanorl.tasks.evaluation import of_environments


def step_metrics(trainer: Trainer, epochs: list[list[Update]]) -> dict[str, Any]:
    """The figures of what `trainer.step` returned, under their names in metrics.jsonl."""
    algorithm, hp = trainer.algorithm, trainer.hp
    updates = [update for epoch in epochs for update in epoch]
    taken = [update for update in updates if math.isfinite(update.grad_norm)]
    row: dict[str, Any] = {
        "updates": len(taken),
        "updates_skipped": len(updates) - len(taken),
        "grad_norm": _mean(update.grad_norm for update in taken) if updates else 0.0,
    }
    if epochs:
        batch = batch_of(epochs[0])  # a copy of the whole padded batch, so it is made only once
        row["loss"] = _mean(update.loss for update in taken)
        row |= of_models(batch, epochs, algorithm, hp)
        if algorithm.source == "samples":
            row |= of_policy(batch, epochs, algorithm, hp)
        else:
            row |= _of_given_tasks(batch, algorithm)
        if algorithm.source == "pairs":
            scores = torch.cat([pair_scores(update.logp, update.batch) for update in epochs[0]])
            row["accuracy"] = float(pair_wins(scores).mean())
        if trainer.teacher is not None:
            row |= of_teacher(batch.old_logp - batch.teacher_logp, batch)
    if trainer.policy.loss_scale:
        row["loss_scale"] = trainer.policy.loss_scale.value
        skipped = [update for update in updates if not math.isfinite(update.grad_norm)]
        row["updates_overflowed"] = sum(math.isfinite(update.loss) for update in skipped)
    return row | of_algorithm(epochs, algorithm, hp)


def _of_given_tasks(batch: Rollouts, algorithm: Algorithm) -> dict[str, float]:
    """How well the model fitted each task's demonstrations or pairs, before this step."""
    row = {}
    for task in filter(None, dict.fromkeys(batch.task.tolist())):
        own = batch[torch.as_tensor(batch.task == task, device=batch.tokens.device)]
        row[f"tasks/{task}/share"] = len(own) / len(batch)
        if algorithm.source == "pairs":
            row[f"tasks/{task}/accuracy"] = float(pair_wins(pair_scores(own.old_logp, own)).mean())
        else:
            row[f"tasks/{task}/loss"] = -_token_mean(own.old_logp, own.acted)
    return row


def of_teacher(log_ratio: Tensor, batch: Rollouts) -> dict[str, float]:
    """On the student's own samples, the mean of log student - log teacher is KL(student || teacher)."""
    return {"teacher_kl": _token_mean(log_ratio, batch.acted), "teacher_kl/sequence": float(log_ratio.sum(-1).mean())}


def pair_scores(outputs: Tensor, batch: Rollouts) -> Tensor:  # [rows, time] -> [rows]
    """How a model ranks the rows: by a reward model's score, or by a policy's log-prob over the reference's."""
    return (outputs if batch.recorded_ref_logp is None else outputs - batch.ref_logp).sum(-1)


def pair_wins(scores: Tensor) -> Tensor:  # [rows] -> [pairs]
    return (margins(scores).sign() + 1) / 2  # a draw is half a win


def of_algorithm(epochs: list[list[Update]], algorithm: Algorithm, hp: Hyperparameters) -> dict[str, float]:
    """What the algorithm logs itself, as the mean over the step's updates."""
    if algorithm.metrics is None:
        return {}
    values = defaultdict(list)
    for epoch in epochs:
        for update in epoch:
            logged = algorithm.metrics(update.logp, update.batch, hp)
            try:
                for name, value in logged.items():
                    values[f"algo/{name}"].append(float(value))
            except (AttributeError, TypeError, ValueError, RuntimeError):
                raise UserError(
                    f"the algorithm's metrics must be a dict with one number for each name, not {brief(logged)}."
                ) from None
    return {name: _mean(x for x in numbers if not math.isnan(x)) for name, numbers in values.items()}


def _mean(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan


def _token_mean(values: Tensor, mask: Tensor) -> float:
    return float(values[mask].float().sum() / mask.sum().clamp(min=1))


def batch_of(updates: list[Update]) -> Rollouts:
    return Rollouts.join([update.batch for update in updates])


def tied_groups(episodes: Sequence[Episode], group_size: int) -> list[Sequence[Episode]]:
    groups = [episodes[start : start + group_size] for start in range(0, len(episodes), group_size)]
    scores = [[episode.reward for episode in group] for group in groups]
    return [group for group, is_tied in zip(groups, are_tied(scores), strict=True) if is_tied]


def are_tied(groups: list[list[float | None]]) -> list[bool]:
    """By the losses' own test, and in their precision."""
    scores = [[math.nan if score is None else score for score in group] for group in groups]
    return tied(torch.tensor(scores, dtype=torch.float32, device="cpu")).tolist() if groups else []


def of_samples(episodes: Sequence[Episode], batch: Rollouts, hp: Hyperparameters) -> dict[str, Any]:
    """Over all that was sampled, and not only what `batch` has kept: a filter must not flatter the reward."""
    row = {"groups_dropped": len(episodes) // hp.group_size - batch.groups} | _of_episodes(episodes, hp.group_size)
    for task, own in by_task(episodes).items():
        figures = {"share": len(own) / len(episodes)} | _of_episodes(own, hp.group_size) if task else {}
        row |= {f"tasks/{task}/{name}": value for name, value in figures.items() if not name.startswith("time/")}
    return row


def by_task(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    tasks = defaultdict(list)
    for episode in episodes:
        tasks[episode.log.get("task", "")].append(episode)
    return tasks


def _of_episodes(episodes: Sequence[Episode], group_size: int) -> dict[str, Any]:
    """Among several tasks, a figure of a game, of tools or of one reward is over the episodes that have it."""
    logs = [episode.log for episode in episodes]
    row: dict[str, Any] = {
        "tied_groups": len(tied_groups(episodes, group_size)) / (len(episodes) // group_size),
        "unscored": _mean(log["reward"] is None for log in logs),
        "length": _mean(episode.action_count for episode in episodes),
        "length/finished": _mean(episode.action_count for episode in episodes if episode.finished),
        "truncated": _mean(not episode.finished for episode in episodes),
    }
    rewards = {name: None for log in logs for name in log["rewards"]}
    if not rewards:  # as in distillation
        del row["tied_groups"], row["unscored"]
    if games := [episode for episode in episodes if "turns" in episode.log]:  # a game may cut an episode off itself
        row["out_of_tokens"] = _mean(not (e.finished or e.truncated) for e in games)
    if with_tools := [episode for episode in episodes if "calls" in episode.log]:
        row |= _of_tools(with_tools)
    series = {"reward": [log["reward"] for log in logs]}
    series |= {f"rewards/{name}": [log["rewards"].get(name) for log in logs] for name in rewards}
    for name, values in series.items():
        known = [value for value in values if value is not None]
        row |= {name: _mean(known), f"{name}/std": pstdev(known) if known else math.nan}
    logged = [log.get("logged", {}) for log in logs]
    for name in sorted({name for each in logged for name in each}):
        row[f"logged/{name}"] = _mean(each.get(name) for each in logged)
    return row | of_environments(logs)


def _of_tools(episodes: Sequence[Episode]) -> dict[str, float]:
    logs = [episode.log for episode in episodes]
    return {
        "tools/used": _mean(bool(log["calls"]) for log in logs),
        "tools/turns": _mean(map(turn_count, logs)),
        "tools/calls": _mean(len(log["calls"]) for log in logs),
        "tools/errors": _mean(sum(call["failed"] for call in log["calls"]) for log in logs),
        "tools/tokens": _mean(len(episode.told) for episode in episodes),
        "time/tools": sum(log["time/tools"] for log in logs),
    }


def of_policy(
    batch: Rollouts, epochs: list[list[Update]], algorithm: Algorithm, hp: Hyperparameters
) -> dict[str, float]:
    """The advantages, and how far the policy stood from the sampler and moved from its old self."""
    advantages = batch.advantage[batch.mask] if batch.mask.any() else batch.advantage.new_zeros(1)
    gap, weight = (batch.old_logp - batch.sampler_logp).abs(), ppo.sampler_correction(batch, hp)
    compared = batch.acted & torch.cat([_rows_run(update) for update in epochs[0]])[:, None]
    row = {
        "advantage/min": float(advantages.min()),
        "advantage/max": float(advantages.max()),
        "gap/mean": _token_mean(gap, compared),
        "gap/max": float(gap[compared].max()),
        "gap/weight_mean": _token_mean(weight, compared),
        "gap/weight_max": float(weight[compared].max()),
    }
    per_epoch = [_drift_and_clipping(batch, updates, algorithm, hp) for updates in epochs]
    for name in per_epoch[0]:
        row[name] = fmean(figures[name] for figures in per_epoch)
        if len(epochs) > 1:
            row |= {f"epoch_{number}/{name}": figures[name] for number, figures in enumerate(per_epoch, 1)}
    return row


def _rows_run(update: Update) -> Tensor:  # [rows]
    """Those that the trainer's model saw. Of the others, it has only the sampler's figures."""
    if update.idle is None or update.batch.sampler_entropy is None:
        return torch.ones_like(update.batch.finished)
    return learning_rows(update.idle)


def _drift_and_clipping(
    batch: Rollouts, updates: list[Update], algorithm: Algorithm, hp: Hyperparameters
) -> dict[str, float]:
    logp = torch.cat([update.logp for update in updates]).requires_grad_()
    # A token is clipped if it has an advantage and still gets no gradient. That holds for a user's loss too.
    (gradient,) = torch.autograd.grad(algorithm.token_loss(logp, batch, hp)[batch.mask].sum(), logp)
    moved = logp.detach() - batch.old_logp
    clipped = (gradient == 0) & (batch.advantage != 0)
    dual = clipped & (batch.advantage < 0) & (moved.exp() > (hp.dual_clip or math.inf))
    figures = {
        "drift": -moved,
        "drift/k2": moved**2 / 2,
        "clip/low": clipped & (batch.advantage < 0) & ~dual,
        "clip/high": clipped & (batch.advantage > 0),
        **({"clip/dual": dual} if hp.dual_clip else {}),
    }
    return {name: _token_mean(values, batch.mask) for name, values in figures.items()}


def of_models(batch: Rollouts, epochs: list[list[Update]], algorithm: Algorithm, hp: Hyperparameters) -> dict[str, Any]:
    """The policy's entropy, its distance from the reference, and how well the critic predicts."""
    updates = [update for epoch in epochs for update in epoch]
    row: dict[str, Any] = {}
    if not algorithm.scalar_head:
        row["entropy"] = _token_mean(torch.cat([update.entropy for update in epochs[0]]), batch.acted)
        row["tokens/trained"] = int(batch.mask.sum())
    if hp.kl_coef:
        row["kl"] = _token_mean(kl.ESTIMATORS[hp.kl_estimator](batch.old_logp, batch.ref_logp), batch.acted)
        row["kl/sequence"] = float(kl.k1(batch.old_logp, batch.ref_logp).sum(-1).mean())
        row["kl/coef"] = updates[0].kl_coef  # the trainer may have adapted it since
    if algorithm.critic:
        row["value/loss"] = _mean(update.value_loss for update in updates)
        row["value/grad_norm"] = _mean(u.value_grad_norm for u in updates if math.isfinite(u.value_grad_norm or 0.0))
        target, value = batch.value_target[batch.mask], batch.old_value[batch.mask]
        varies = len(target) > 1 and target.var() > 0
        row["value/explained_variance"] = float(1 - (target - value).var() / target.var()) if varies else 0.0
    return row


def of_speed(
    row: dict[str, Any],
    episodes: Sequence[Episode],
    epochs: list[list[Update]],
    arch: Architecture,
    peak_flops: float | None,
    peak_memories: list[int | None],
    lora: bool = False,
) -> dict[str, float]:
    ranks = parallel.size()
    tokens = sum(len(episode.prompt) + len(episode.completion) for episode in episodes)
    figures = {"speed/tokens_per_second_per_device": tokens / row["time/step"] / ranks}
    known = [peak for peak in peak_memories if peak]
    if known:
        figures["speed/peak_memory_gb"] = max(known) / 1e9
    if not epochs:
        return figures
    if peak_flops:
        flops = sum(_update_flops(update, arch, 1 if lora else 2) for update in epochs[0]) * len(epochs)
        figures["speed/mfu"] = flops / (row["time/update"] * ranks * peak_flops)
    if ranks > 1:
        minis = [update.batch.length.tolist() for update in epochs[0]]
        by_rows = [[parallel.share(len(lengths), rank) for rank in range(ranks)] for lengths in minis]
        for name, plans in {"before": by_rows, "after": [balance(lengths, ranks) for lengths in minis]}.items():
            loads = [[sum(lengths[r.start : r.stop]) for r in plan] for lengths, plan in zip(minis, plans, strict=True)]
            figures[f"balance/{name}_min"] = fmean(map(min, loads))
            figures[f"balance/{name}_max"] = fmean(map(max, loads))
    return figures


def _update_flops(update: Update, arch: Architecture, backward: int) -> float:
    """Only what was really computed counts: no padding, and each distinct prefix once.

    A `backward` pass is two forward ones, or one if the weights are frozen and only their inputs get a gradient.
    """
    learned = update.batch if update.idle is None else update.batch[learning_rows(update.idle)]
    policy = sum(_forward_flops(update.batch[_rows_run(update)], arch))
    policy += backward * sum(_forward_flops(learned, arch))
    return policy + (0 if update.value_loss is None else (1 + backward) * _forward_flops(update.batch, arch)[0])


def _forward_flops(batch: Rollouts, arch: Architecture) -> tuple[int, int]:
    """Of the blocks, and of the output matrix."""
    packing = Packing(batch, batch.length)  # with the rows' last tokens, it also tells which choices are distinct
    time = torch.arange(packing.index.shape[1], device=batch.length.device)
    read = packing.index[time < batch.length[:, None] - 1].unique()
    choices = packing.index[batch.acted[:, time]].unique()
    outputs = 1 if arch.scalar_head else arch.vocab
    return costs.block_flops(arch, packing.positions[read]), 2 * arch.width * outputs * len(choices)
