"""Figures from several episodes of each held-out problem."""

import functools
import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from nanorl.answers.check import vote
from nanorl.rollouts import Episode
from nanorl.tasks.scoring import Log, last_turn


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
    wins = 0.0
    for right, chance in enumerate(_binomial(correct, keep)[: k + 1]):  # the right answer's votes in the subset
        if right == 0 or chance < 1e-15:
            continue
        rivals = Counter(votes for votes in wrong if votes >= right)  # a number of votes -> the answers that have it
        harmless = samples - correct - sum(rivals.elements())
        for lot, weight in zip(*_lots(min(rivals.total(), k // right)), strict=True):
            # others[n] is the chance that n of the other samples are kept, and that no rival wins with them.
            others = _binomial(harmless, keep)
            for votes, answers in rivals.items():
                losing = _binomial(votes, keep)[: right + 1].copy()
                losing[right] *= lot  # a tie
                others = _convolved(others, losing, answers, length=k - right + 1)
            if k - right < len(others):
                wins += chance * weight * others[k - right]
    return round(float(wins / _binomial(samples, keep)[k]), 10)  # rounding must not take it above 1


@functools.lru_cache(maxsize=1024)
def _binomial(trials: int, chance: float) -> np.ndarray:
    """The chances of 0, 1, 2 ... successes. The textbook formula overflows from about 1,030 trials on."""
    return _convolved(np.ones(1), np.array([1 - chance, chance]), trials, length=trials + 1)


def _convolved(chances: np.ndarray, term: np.ndarray, times: int, length: int) -> np.ndarray:
    """The first `length` chances of a count, once `times` independent terms are added to it. By repeated squaring."""
    while True:
        if times % 2:
            chances = np.convolve(chances, term)[:length]
        times //= 2
        if not times:
            return chances
        term = np.convolve(term, term)[:length]


@functools.cache
def _lots(rivals: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights for a mean over the right answer's lot: a number from 0 to 1, its chance against each tie.

    With this many points, Gauss-Legendre quadrature of lot ** rivals is off by less than 1e-15.
    """
    points, weights = np.polynomial.legendre.leggauss(1 + math.ceil(3 * math.sqrt(rivals)))
    return (points + 1) / 2, weights / 2


def problem_of(episode: Episode) -> str:
    """Rows with one prompt and one gold answer are copies of one problem. Other columns, such as an id, may differ."""
    log, is_sampled = episode.log, bool(episode.logp)
    # The tokens include the row's own system message and history. But those of a pair run on into its answers.
    prompt = episode.prompt if is_sampled else log["prompt"] or log["completion"]
    return json.dumps([prompt, log["gold"], log.get("seed"), log.get("task")])


def by_problem(episodes: Sequence[Episode]) -> list[list[Episode]]:
    pooled = defaultdict(list)
    for episode in episodes:
        pooled[problem_of(episode)].append(episode)
    return list(pooled.values())


def summarise(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each figure is a mean over distinct problems, and `NAME/se` is its standard error over them."""
    problems = by_problem(episodes)
    fewest = min(len(problem) for problem in problems)  # so that every @k figure covers every problem
    per_row = len(episodes) // len({episode.group for episode in episodes})
    counts = sorted({per_row, fewest})
    sizes = sorted({*counts, *(2**power for power in range(fewest.bit_length()))})

    per_problem = defaultdict(list)
    for problem in problems:
        figures = _of_completions(problem, sizes)
        if problem[0].log.get("correct") is not None:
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


def combined(by_name: Mapping[str, dict[str, float]], weights: Mapping[str, float]) -> dict[str, float]:
    """The figures of several tasks or sets, as tasks/NAME/..., and the weighted mean of those that they all have."""
    if list(by_name) == [""]:
        return by_name[""]
    counted = {task: figures for task, figures in by_name.items() if weights[task]}
    whole: dict[str, float] = {}
    for name in dict.fromkeys(name for figures in counted.values() for name in figures):
        values = {task: figures[name] for task, figures in counted.items() if name in figures}
        total = sum(weights[task] for task in values)
        if name == "problems":
            whole[name] = sum(values.values())
        elif name == "accuracy/problems":
            whole[name] = sum(figures.get(name, figures["problems"]) for figures in counted.values())
        elif len(values) < len(counted) and name != "reward":  # as in training, what is not scored does not count
            continue
        elif name.endswith("/se"):  # the errors are independent, so their variances add
            whole[name] = math.hypot(*(weights[task] * error for task, error in values.items())) / total
        else:
            whole[name] = sum(weights[task] * value for task, value in values.items()) / total
    return whole | {f"tasks/{task}/{name}": x for task, figures in by_name.items() for name, x in figures.items()}


def _of_completions(episodes: list[Episode], sizes: list[int]) -> dict[str, float]:
    logs = [episode.log for episode in episodes]
    figures = {
        "length": statistics.fmean(episode.action_count for episode in episodes),
        "truncated": statistics.fmean(not episode.finished for episode in episodes),
    }
    if "calls" in logs[0]:
        figures["tools/used"] = statistics.fmean(bool(log["calls"]) for log in logs)
    figures |= of_environments(logs)
    if len(logs[0]["rewards"]) > 1:
        for name in logs[0]["rewards"]:
            applied = [log["rewards"][name] for log in logs if log["rewards"][name] is not None]
            if applied:
                figures[f"rewards/{name}"] = statistics.fmean(applied)
    scores = [log["reward"] for log in logs if log["reward"] is not None]
    if scores:
        figures["reward"] = statistics.fmean(scores)
        figures |= {f"best@{k}": best_of_k(scores, k) for k in sizes if k <= len(scores)}
    return figures


def of_environments(logs: Sequence[Log]) -> dict[str, float]:
    """A game's turns, and each number of its `info`, as the mean over the episodes that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for log in logs:
        if "turns" in log:
            values["turns"].append(len(log["turns"]))
            for name, value in log["info"].items():
                values[f"env/{name}"].append(value)
    return {name: statistics.fmean(values[name]) for name in sorted(values)}


def _of_answers(episodes: list[Episode], counts: list[int], sizes: list[int]) -> dict[str, float]:
    n, logs = len(episodes), [episode.log for episode in episodes]
    correct = sum(bool(log["correct"]) for log in logs)
    votes = Counter(vote(last_turn(log), log["gold"]) for log in logs if log["finished"] and not log["correct"])
    wrong = [count for answer, count in votes.items() if answer is not None]

    figures = {"accuracy": correct / n} | {f"mean@{count}": correct / n for count in counts}
    for k in sizes:
        figures[f"pass@{k}"] = pass_at_k(n, correct, k)
        figures[f"worst@{k}"] = 1 - pass_at_k(n, n - correct, k)  # all k are correct
        figures[f"maj@{k}"] = majority_at_k(n, correct, wrong, k)
    return figures
