"""The lines of samples.jsonl: what the model wrote, and what the loss made of each token. See docs/report.md."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from nanorl.loop import Trainer, Update
from nanorl.losses import kl
from nanorl.losses.bradley_terry import margins
from nanorl.pretrained import Chat
from nanorl.report.metrics import batch_of, by_task, pair_scores
from nanorl.rollouts import Episode, Rollouts

WATCHED = 8  # the held-out problems whose answers are saved token by token
Line = dict[str, Any]


def sample_rows(episodes: Sequence[Episode], step: int, split: str) -> list[Line]:
    lines = [{"step": step, "split": split, "group": episode.group} | episode.log for episode in episodes]
    for line in lines:
        line.pop("time/tools", None)  # two equal runs write equal files
    return lines


def _with_advantages(group: Sequence[Episode], step: int, rows: Rollouts | None) -> list[Line]:
    advantages: list[float | None] = [None] * len(group)
    if rows:
        advantages = _rounded(_row_means(rows.advantage, rows.mask).tolist())
    return [row | {"advantage": x} for row, x in zip(sample_rows(group, step, "train"), advantages, strict=True)]


def of_evaluation(episodes: Sequence[Episode], step: int, trainer: Trainer, chat: Chat, everything: bool) -> list[Line]:
    lines = sample_rows(episodes, step, "eval")
    if trainer.algorithm.source != "pairs":  # there, nothing was sampled
        for line, episode in zip(lines, episodes, strict=True):
            if everything or episode.group < WATCHED:
                line |= _tokens(episode, chat, {"logp": episode.logp})
    return lines


def of_training(
    episodes: Sequence[Episode], step: int, epochs: list[list[Update]], trainer: Trainer, chat: Chat, everything: bool
) -> list[Line]:
    """Each task's first group, which is a fair sample, and the groups of its best and its worst rollout."""
    groups = {number: list(group) for number, group in itertools.groupby(episodes, lambda e: e.group)}
    if not everything:
        merits, chosen = _merits(episodes, epochs, trainer), set()
        for own in by_task(episodes).values():
            numbers = {episode.group for episode in own}
            chosen |= {own[0].group, *_extremes([merit for merit in merits if merit[0] in numbers])}
        groups = {number: group for number, group in groups.items() if number in chosen}
    return [line for group in groups.values() for line in _group_lines(group, step, epochs, trainer, chat)]


def _merits(episodes: Sequence[Episode], epochs: list[list[Update]], trainer: Trainer) -> list[tuple[int, float]]:
    """Each rollout's group, and how good the rollout is. Without a reward, that is how well the model fits it."""
    scored = [(episode.group, episode.log["reward"]) for episode in episodes if episode.log["reward"] is not None]
    if scored or not epochs:
        return scored
    batch = batch_of(epochs[0])
    if trainer.algorithm.source == "pairs":
        merit = margins(pair_scores(batch.old_logp, batch)).repeat_interleave(2)
    else:
        merit = _row_means(batch.advantage if trainer.algorithm.teacher else batch.old_logp, batch.acted)
    return list(zip(batch.group.tolist(), merit.tolist(), strict=True))


def _extremes(merits: list[tuple[int, float]]) -> list[int]:
    """The groups of the best and the worst. Among equals, the group with the widest range has the most to show."""
    if not merits:
        return []
    highest: dict[int, float] = {}
    lowest: dict[int, float] = {}
    for group, merit in merits:
        highest[group] = max(merit, highest.get(group, merit))
        lowest[group] = min(merit, lowest.get(group, merit))
    best = max(highest, key=lambda group: (highest[group], -lowest[group]))
    worst = min(lowest, key=lambda group: (lowest[group], -highest[group]))
    return [best, worst]


def _rows_of(group: Sequence[Episode], epochs: list[list[Update]]) -> Rollouts | None:
    for update in epochs[0] if epochs else []:
        is_ours = update.batch.group == group[0].group
        if is_ours.any():
            return update.batch[is_ours]
    return None


def _group_lines(
    group: Sequence[Episode], step: int, epochs: list[list[Update]], trainer: Trainer, chat: Chat
) -> list[Line]:
    rows = _rows_of(group, epochs)
    lines = _with_advantages(group, step, rows)
    is_sampled = trainer.algorithm.source == "samples"
    if not is_sampled:  # text from the data has only a placeholder for it
        lines = [line | {"advantage": None} for line in lines]
    if rows is None:  # a dropped group never reached the trainer, so it has only what the sampler knows
        for line, episode in zip(lines, group, strict=True):
            known = {"logp": episode.logp} if is_sampled else {}
            line |= {"in_loss": False} | _tokens(episode, chat, known)
        return lines

    per_token = {name: values.tolist() for name, values in _per_token(rows, trainer).items()}
    per_row = {name: _rounded(values.tolist()) for name, values in _per_row(rows, trainer).items()}
    for row, (line, episode, ignored) in enumerate(zip(lines, group, rows.ignored.tolist(), strict=True)):
        start = len(episode.prompt)
        columns = {name: values[row][start:] for name, values in per_token.items()}
        line |= {name: values[row] for name, values in per_row.items()}
        line |= {"in_loss": not ignored} | _tokens(episode, chat, columns)
    return lines


def _per_token(rows: Rollouts, trainer: Trainer) -> dict[str, Tensor]:  # [rows, time] each
    """From the batch that the loss was given."""
    algorithm = trainer.algorithm
    if algorithm.scalar_head:  # a reward model says nothing of single tokens
        return {}
    columns = {"logp": rows.old_logp, "entropy": rows.old_entropy}
    if algorithm.source == "samples":
        columns["advantage"] = rows.advantage
    if trainer.reference is not None:
        columns["kl"] = kl.ESTIMATORS[trainer.hp.kl_estimator](rows.old_logp, rows.ref_logp)
    if algorithm.critic:
        columns["value"] = rows.old_value
    return columns


def _per_row(rows: Rollouts, trainer: Trainer) -> dict[str, Tensor]:  # [rows] each
    if trainer.algorithm.source == "pairs":
        return {"reward": pair_scores(rows.old_logp, rows)}
    return {"shaping": (rows.reward - rows.placed_score()).sum(-1)}


def _tokens(episode: Episode, chat: Chat, numbers: dict[str, list[float]]) -> Line:
    """One list for each property, with an entry for each token of the completion. An observation has no numbers."""
    acted, shared = episode.acted, episode.log.get("shared_tokens", 0)  # a pair's prompt ends with these
    pieces = chat.pieces(episode.prompt[len(episode.prompt) - shared :] + episode.completion)
    tokens: dict[str, list[Any]] = {"text": pieces[shared:], "acted": list(map(int, acted))}
    for name, values in numbers.items():
        tokens[name] = _rounded(x if is_action else None for x, is_action in zip(values, acted, strict=False))
    if episode.turn_rewards:
        tokens["turn_reward"] = _rounded(map(episode.turn_rewards.get, range(len(acted))))
    return {"tokens": tokens} | ({"shared_text": "".join(pieces[:shared])} if shared else {})


def _row_means(values: Tensor, mask: Tensor) -> Tensor:  # [rows, time] -> [rows]
    return (values * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def _rounded(values: Iterable[float | None]) -> list[float | None]:
    """To six digits, of the seven that float32 has. JSON has no NaN."""
    return [float(f"{x:.6g}") if x is not None and math.isfinite(x) else None for x in values]
