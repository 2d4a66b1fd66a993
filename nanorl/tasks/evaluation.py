"""Figures from several attempts at each held-out problem."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from nanorl.collect import Attempt
from nanorl.tasks.answers import vote


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al. 2021)."""
    if not 1 <= k <= samples:
        raise ValueError(f"pass@{k} needs at least {k} samples of each problem, and there are {samples}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The expected best of k of the scores, drawn without replacement: the i-th lowest wins with k - 1 from below."""
    return sum(math.comb(i, k - 1) / math.comb(len(scores), k) * score for i, score in enumerate(sorted(scores)))


def majority_at_k(samples: int, correct: int, wrong: Sequence[int], k: int) -> float:
    """The chance that a vote among k of the samples is right, over all subsets. A tie is drawn by lot.

    `wrong` counts the votes for each wrong answer. The samples that are left over abstain.
    """
    if not 1 <= k <= samples:
        raise ValueError(f"maj@{k} needs at least {k} samples of each problem, and there are {samples}")
    wins = 0.0
    for right in range(1, min(correct, k) + 1):
        rivals = [votes for votes in wrong if votes >= right]  # the others can neither win nor tie
        silent = samples - correct - sum(rivals)
        # (samples drawn, rivals that tie) -> the subsets in which no rival has more than `right` votes
        ways = Counter({(right + n, 0): math.comb(correct, right) * math.comb(silent, n) for n in range(k - right + 1)})
        for votes in rivals:
            before, ways = ways, Counter()
            for (drawn, ties), count in before.items():
                for n in range(min(votes, right, k - drawn) + 1):
                    ways[drawn + n, ties + (n == right)] += count * math.comb(votes, n)
        wins += sum(count / (math.comb(samples, k) * (ties + 1)) for (drawn, ties), count in ways.items() if drawn == k)
    return wins


def _sizes(n: int) -> list[int]:
    return sorted({n, *(2**power for power in range(n.bit_length()))})


def summarise(attempts: Sequence[Attempt]) -> dict[str, float]:
    """Each figure is a mean over problems, and `NAME/se` is its standard error over problems."""
    per_problem: dict[str, list[float]] = {}
    groups = [list(group) for _, group in itertools.groupby(attempts, key=lambda attempt: attempt.episode.group)]
    for group in groups:
        n = len(group)
        figures = {
            "length": statistics.fmean(sum(attempt.episode.acted) for attempt in group),
            "truncated": statistics.fmean(not attempt.episode.finished for attempt in group),
        }
        if group[0].calls is not None:
            figures["tools/used"] = statistics.fmean(bool(attempt.calls) for attempt in group)
        for name in group[0].rewards if len(group[0].rewards) > 1 else ():
            if values := [value for attempt in group if (value := attempt.rewards[name]) is not None]:
                figures[f"rewards/{name}"] = statistics.fmean(values)
        if scores := [attempt.score for attempt in group if attempt.score is not None]:
            figures["reward"] = statistics.fmean(scores)
            figures |= {f"best@{k}": best_of_k(scores, k) for k in _sizes(n) if k <= len(scores)}
        if group[0].correct is not None:
            correct = sum(bool(attempt.correct) for attempt in group)
            figures["accuracy"] = figures[f"mean@{n}"] = correct / n
            gold = group[0].question.problem.answer or ""
            votes = Counter(vote(a.last_turn, gold) for a in group if a.episode.finished and not a.correct)
            wrong = [count for answer, count in votes.items() if answer is not None]
            for k in _sizes(n):
                figures[f"pass@{k}"] = pass_at_k(n, correct, k)
                figures[f"worst@{k}"] = 1 - pass_at_k(n, n - correct, k)  # all k are correct
                figures[f"maj@{k}"] = majority_at_k(n, correct, wrong, k)
        for name, value in figures.items():
            per_problem.setdefault(name, []).append(value)

    summary: dict[str, float] = {"problems": len(groups)}
    for name, values in per_problem.items():
        summary[name] = statistics.fmean(values)
        if len(values) > 1:
            summary[f"{name}/se"] = statistics.stdev(values) / math.sqrt(len(values))
    return summary
