"""A run's evaluation on its held-out problems."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nanorl.collect import numbered, play_on_all_ranks
from nanorl.drawing import Sampling
from nanorl.engine import parallel
from nanorl.engine.batching import map_rows
from nanorl.loop import Trainer, Update, forward, teacher_logprobs, with_advantages
from nanorl.losses import Algorithm
from nanorl.losses.bradley_terry import margins
from nanorl.report import curves
from nanorl.report.metrics import of_algorithm, of_teacher, pair_scores, pair_wins
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.config import Config, configs_of_tasks, weights_of
from nanorl.run.plan import Plan
from nanorl.support.clock import Clock
from nanorl.tasks.evaluation import by_problem, combined, problem_of, summarise
from nanorl.tasks.text_task import TextTask

Evaluation = tuple[dict[str, float], list[Episode]]  # the figures, and the episodes behind them


@torch.no_grad()
def evaluate(plan: Plan, trainer: Trainer, out: Path) -> Evaluation:
    """Tasks count in the overall figures by their weights, and the files of a lone task by their sizes."""
    figures, episodes, weights = {}, [], weights_of(plan.config)
    for name, config in configs_of_tasks(plan.config).items():
        for task in plan.tasks[name].held_out.sets():
            figures[task.name], own = _evaluate_set(plan, config, task, plan.tasks[name].sampling, trainer)
            episodes += own
            if not name:
                weights[task.name] = figures[task.name]["problems"]
    if plan.algorithm.scalar_head:  # only a reward model's margins are log-odds
        scores = torch.tensor([episode.log["reward"] for episode in episodes], device="cpu")
        parallel.on_first_rank(lambda: curves.draw_calibration(margins(scores).tolist(), out / "calibration.png"))
    return {f"eval/{name}": value for name, value in combined(figures, weights).items()}, episodes


def _evaluate_set(plan: Plan, config: Config, task: TextTask, sampling: Sampling, trainer: Trainer) -> Evaluation:
    if plan.algorithm.source == "pairs":
        figures, episodes = _rank_pairs(_given(task), trainer, plan.device)
    else:
        figures, episodes = _answer_problems(config, task, sampling, trainer)
    if plan.algorithm.source == "demonstrations":
        figures["loss"] = _cross_entropy(Rollouts.of(_given(task), plan.device), trainer)
    if trainer.teacher is not None:
        batch, hp = Rollouts.of(episodes, plan.device), trainer.hp
        kl = batch.sampler_logp - map_rows(partial(teacher_logprobs, trainer.teacher, hp), batch, hp.micro_batch_tokens)
        figures |= of_teacher(kl, batch) | mean_and_error("teacher_kl/sequence", kl.sum(-1).tolist(), episodes)
    return figures, episodes


def score(algorithm: Algorithm, figures: dict[str, float]) -> float:
    """The one figure by which two evaluations are compared. Higher is better."""
    name, sign = "eval/accuracy" if algorithm.source == "pairs" else "eval/reward", 1
    if algorithm.source == "demonstrations":
        name, sign = "eval/loss", -1
    elif algorithm.teacher and name not in figures:
        name, sign = "eval/teacher_kl", -1
    return math.nan if figures.get(name) is None else sign * figures[name]  # a log holds NaN as null


def _answer_problems(config: Config, task: TextTask, sampling: Sampling, trainer: Trainer) -> Evaluation:
    play = partial(play_on_all_ranks, trainer.policy.unsharded(), task, task.groups(config.seed))
    step = max(0, trainer.steps - 1)  # reward functions see what they saw in the step that has just ended
    episodes = play(config.eval_samples, sampling, step, Clock())
    figures = summarise(episodes)
    if any(len(problem) == 1 for problem in by_problem(episodes)):  # the @k figures would only repeat the accuracy
        figures = {name: value for name, value in figures.items() if "@" not in name}
    if config.eval_greedy and "accuracy" in figures:
        figures["greedy_accuracy"] = summarise(play(1, sampling.greedy(), step, Clock()))["accuracy"]
    return figures, episodes


def _given(task: TextTask) -> list[Episode]:
    return numbered(task.given, range(len(task)))


def _cross_entropy(batch: Rollouts, trainer: Trainer) -> float:
    hp = trainer.hp
    logp, _ = map_rows(partial(forward, trainer.policy.unsharded(), hp), batch, hp.micro_batch_tokens).unbind(-1)
    return -float(logp.sum() / batch.acted.sum())


def _rank_pairs(episodes: list[Episode], trainer: Trainer, device: torch.device) -> Evaluation:
    algorithm, hp = trainer.algorithm, trainer.hp
    chosen = episodes[::2]
    batch = replace(Rollouts.of(episodes, device), step=trainer.steps)
    over_pairs = partial(map_rows, batch=batch, micro_batch_tokens=hp.micro_batch_tokens, together=2)
    outputs, entropy = over_pairs(partial(forward, trainer.policy.model, hp)).unbind(-1)
    batch = replace(batch, old_logp=outputs, recorded_entropy=entropy)
    if trainer.reference is not None:
        batch = replace(batch, recorded_ref_logp=over_pairs(partial(trainer.reference_logp, trainer.reference)))
    batch = with_advantages(algorithm, batch, hp)
    batch = replace(batch, weight=algorithm.weights(batch, hp))
    loss = (batch.weight * algorithm.token_loss(outputs, batch, hp)).sum()

    scores = pair_scores(outputs, batch).cpu()
    lengths = scores.new_tensor([len(episode.log["completion"]) for episode in episodes])
    figures = {"problems": len(chosen), "loss": float(loss)}
    figures |= mean_and_error("accuracy", pair_wins(scores).tolist(), chosen)
    figures |= mean_and_error("longer_accuracy", pair_wins(lengths).tolist(), chosen)
    figures |= of_algorithm([[Update(batch, outputs, entropy, float(loss), grad_norm=0.0)]], algorithm, hp)
    prompts = len(by_problem(chosen))
    if prompts < len(chosen):
        figures["accuracy/problems"] = prompts
    for episode, score in zip(episodes, scores.tolist(), strict=True):
        episode.log = episode.log | {"reward": score}
    return figures, episodes


def mean_and_error(name: str, values: list[float], episodes: Sequence[Episode]) -> dict[str, float]:
    """Pairs for one prompt tend to be right or wrong together, so the standard error counts prompts as its units."""
    mean = sum(values) / len(values)
    residuals: dict[str, float] = defaultdict(float)
    for value, episode in zip(values, episodes, strict=True):
        residuals[problem_of(episode)] += value - mean
    prompts = len(residuals)
    if prompts < 2:
        return {name: mean}
    variance = sum(residual**2 for residual in residuals.values()) * prompts / (prompts - 1)
    return {name: mean, f"{name}/se": math.sqrt(variance) / len(values)}
