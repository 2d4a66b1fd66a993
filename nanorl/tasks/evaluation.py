"""Figures from several attempts at each held-out problem."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from nanorl.answers.check import vote
from nanorl.collect import Attempt


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al. 2021)."""
    if not 1 <= k <= samples:
        raise ValueError(f"pass@{k} needs at least {k} samples of each problem, and there are {samples}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The expected best of k of the scores, drawn without replacement."""
    expected = 0.0
    none_higher = 1.0  # the chance that no higher score was drawn
    for rank, score in enumerate(sorted(scores, reverse=True)):
        drawn = k / (len(scores) - rank)
        expected += none_higher * drawn * score
        none_higher *= 1 - drawn
    return expected


def majority_at_k(samples: int, correct: int, wrong: Sequence[int], k: int) -> float:
    """The chance that a vote among k of the samples is right, over all subsets. A tie is drawn by lot.

    `wrong` counts the votes for each wrong answer. The samples that are left over abstain.

    There are too many subsets to count. So keep each sample with chance k / samples, which makes the answers' votes
    independent, and look only at the outcomes in which exactly k were kept. Those are the subsets, all equally likely.
    The result is exact, but for rounding in the tenth decimal.
    """
    if not 1 <= k <= samples:
        raise ValueError(f"maj@{k} needs at least {k} samples of each problem, and there are {samples}")
    keep = k / samples
    # The distribution of a sum is a convolution, and so a product of Fourier transforms. Their period need only be
    # so long that the number kept is never that far from k: nine standard deviations, and a margin for small k.
    period = 20 + math.ceil(9 * math.sqrt(k * (1 - keep)))
    angles = -2j * np.pi * np.fft.rfftfreq(period)
    one_sample = 1 - keep + keep * np.exp(angles)

    answers_with = Counter(wrong)  # a number of votes -> how many wrong answers have it
    exactly, at_most = {}, {}  # votes -> the transforms for keeping so many of them, [kept, frequencies]
    for votes in answers_with:
        exactly[votes] = _binomial(votes, keep)[:, None] * np.exp(np.outer(range(votes + 1), angles))
        at_most[votes] = exactly[votes].cumsum(0)

    wins = 0.0
    for right, chance in enumerate(_binomial(correct, keep)[: k + 1]):  # the right answer's votes in the subset
        if right == 0 or chance < 1e-15:
            continue
        rivals = {votes: count for votes, count in answers_with.items() if votes >= right}
        harmless = samples - correct - sum(votes * count for votes, count in rivals.items())
        lots, weights = _lots(sum(rivals.values()))
        unbeaten = np.outer(weights, one_sample**harmless)  # [lots, frequencies]
        for votes, count in rivals.items():
            unbeaten *= (at_most[votes][right - 1] + lots[:, None] * exactly[votes][right]) ** count
        wins += chance * np.fft.irfft(unbeaten.sum(0), period)[(k - right) % period]
    return abs(round(float(wins / _binomial(samples, keep)[k]), 10))  # rounding must not take it outside 0 to 1


def _binomial(trials: int, chance: float) -> np.ndarray:
    """The chances of 0, 1, 2 ... successes. The textbook formula overflows from about 1,030 trials on."""
    return np.fft.irfft(np.fft.rfft([1 - chance, chance], trials + 2) ** trials, trials + 2)[:-1]


@functools.cache
def _lots(rivals: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights for a mean over the right answer's lot: a number from 0 to 1, its chance against each tie.

    With this many points, Gauss-Legendre quadrature of lot ** rivals is off by less than 1e-15.
    """
    points, weights = np.polynomial.legendre.leggauss(1 + math.ceil(3 * math.sqrt(rivals)))
    return (points + 1) / 2, weights / 2


def by_problem(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    """Rows with one prompt and one gold answer are copies of one problem. Other columns, such as an id, may differ."""
    pooled = defaultdict(list)
    for attempt in attempts:
        problem = attempt.question.problem
        pooled[problem.key, problem.answer, attempt.question.seed].append(attempt)
    return list(pooled.values())


def summarise(attempts: Sequence[Attempt]) -> dict[str, float]:
    """Each figure is a mean over distinct problems, and `NAME/se` is its standard error over them."""
    problems = by_problem(attempts)
    fewest = min(len(problem) for problem in problems)  # so that every @k figure covers every problem
    per_row = len(attempts) // len({attempt.episode.group for attempt in attempts})
    counts = sorted({per_row, fewest})
    sizes = sorted({*counts, *(2**power for power in range(fewest.bit_length()))})

    per_problem = defaultdict(list)
    for problem in problems:
        figures = _of_completions(problem, sizes)
        if problem[0].correct is not None:
            figures |= _of_answers(problem, counts, sizes)
        for name, value in figures.items():
            per_problem[name].append(value)

    summary: dict[str, float] = {"problems": len(problems)}
    for name, values in per_problem.items():
        summary[name] = statistics.fmean(values)
        if len(values) > 1:
            summary[f"{name}/se"] = statistics.stdev(values) / math.sqrt(len(values))
        if name == "accuracy" and len(values) < len(problems):  # the others have no gold answer
            summary["accuracy/problems"] = len(values)
    return summary


def _of_completions(attempts: list[Attempt], sizes: list[int]) -> dict[str, float]:
    figures = {
        "length": statistics.fmean(attempt.episode.action_count for attempt in attempts),
        "truncated": statistics.fmean(not attempt.episode.finished for attempt in attempts),
    }
    if attempts[0].calls is not None:
        figures["tools/used"] = statistics.fmean(bool(attempt.calls) for attempt in attempts)
    figures |= of_environments(attempts)
    if len(attempts[0].rewards) > 1:
        for name in attempts[0].rewards:
            values = [attempt.rewards[name] for attempt in attempts]
            applied = [value for value in values if value is not None]
            if applied:
                figures[f"rewards/{name}"] = statistics.fmean(applied)
    scores = [attempt.score for attempt in attempts if attempt.score is not None]
    if scores:
        figures["reward"] = statistics.fmean(scores)
        figures |= {f"best@{k}": best_of_k(scores, k) for k in sizes if k <= len(scores)}
    return figures


def of_environments(attempts: Sequence[Attempt]) -> dict[str, float]:
    """The turns, and each number of an environment's `info`, as the mean over the episodes that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for attempt in attempts:
        if attempt.record and attempt.record.turns is not None:
            values["turns"].append(attempt.turns)
            for name, value in attempt.record.info.items():
                values[f"env/{name}"].append(value)
    return {name: statistics.fmean(values[name]) for name in sorted(values)}


def _of_answers(attempts: list[Attempt], counts: list[int], sizes: list[int]) -> dict[str, float]:
    n = len(attempts)
    correct = sum(bool(attempt.correct) for attempt in attempts)
    gold = attempts[0].question.problem.answer or ""
    mistaken = [attempt for attempt in attempts if attempt.episode.finished and not attempt.correct]
    votes = Counter(vote(attempt.last_turn, gold) for attempt in mistaken)
    wrong = [count for answer, count in votes.items() if answer is not None]

    figures = {"accuracy": correct / n} | {f"mean@{count}": correct / n for count in counts}
    for k in sizes:
        figures[f"pass@{k}"] = pass_at_k(n, correct, k)
        figures[f"worst@{k}"] = 1 - pass_at_k(n, n - correct, k)  # all k are correct
        figures[f"maj@{k}"] = majority_at_k(n, correct, wrong, k)
    return figures
