"""Figures from several attempts at each held-out problem."""

import itertools
import math
import statistics
from collections.abc import Sequence

from nanorl.tasks.environment import Attempt


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al. 2021)."""
    if not 1 <= k <= samples:
        raise ValueError(f"pass@{k} needs at least {k} samples of each problem, and there are {samples}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The expected best of k of the scores, drawn without replacement: the i-th lowest wins with k - 1 from below."""
    return sum(score * math.comb(i, k - 1) for i, score in enumerate(sorted(scores))) / math.comb(len(scores), k)


def _sizes(n: int) -> list[int]:
    return sorted({n, *(2**power for power in range(n.bit_length()))})


def summarise(attempts: Sequence[Attempt]) -> dict[str, float]:
    """Each figure is a mean over problems, and `NAME/se` is its standard error over problems."""
    per_problem: dict[str, list[float]] = {}
    groups = [list(group) for _, group in itertools.groupby(attempts, key=lambda attempt: attempt.episode.group)]
    for group in groups:
        n = len(group)
        figures = {
            "length": statistics.fmean(len(attempt.episode.completion) for attempt in group),
            "truncated": statistics.fmean(not attempt.episode.finished for attempt in group),
        }
        if scores := [attempt.score for attempt in group if attempt.score is not None]:
            figures["reward"] = statistics.fmean(scores)
            figures |= {f"best@{k}": best_of_k(scores, k) for k in _sizes(n) if k <= len(scores)}
        if group[0].correct is not None:
            correct = sum(bool(attempt.correct) for attempt in group)
            figures["accuracy"] = correct / n
            for k in _sizes(n):
                figures[f"pass@{k}"] = pass_at_k(n, correct, k)
                figures[f"worst@{k}"] = 1 - pass_at_k(n, n - correct, k)  # all k are correct
        for name, value in figures.items():
            per_problem.setdefault(name, []).append(value)

    summary: dict[str, float] = {"problems": len(groups)}
    for name, values in per_problem.items():
        summary[name] = statistics.fmean(values)
        if len(values) > 1:
            summary[f"{name}/se"] = statistics.stdev(values) / math.sqrt(len(values))
    return summary
