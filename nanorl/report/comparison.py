"""Is one setting better than another, or was it the seeds? docs/report.md gives the method."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nanorl.data.settings import each_task
from nanorl.report.grouping import by_setting, setting_of
from nanorl.report.intervals import Estimate, mean_of
from nanorl.report.logs import Log, Runs, read_all
from nanorl.storage import run_folder
from nanorl.support.console import UserError, printable

FEWEST_SEEDS = 3  # for a verdict
_FALSE_ALARMS = 0.05  # the chance that a whole table claims any difference where there is none
# The held-out score depends on these too, and not only on the model.
_OF_THE_TEST = ("task", "tasks", "data", "eval_data", "env", "tools", "temperature", "max_new_tokens", "eval_problems")
Scores = dict[int, float]  # a seed -> its final score


@dataclass(kw_only=True)
class Result:
    """One setting's row of the table."""

    label: str
    runs: list[str]  # the folders that count, one for each seed
    seeds: int
    metric: str
    mean: float | None = None
    mean_interval: tuple[float, float] | None = None
    # Against the first setting:
    difference: float | None = None
    interval: tuple[float, float] | None = None
    paired_seeds: int = 0  # 0 if the two have too few seeds in common, and are compared without pairing
    p_value: float | None = None
    differs: bool = False  # whether the table claims that the difference is real
    verdict: str = ""


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it for the table."""

    results: list[Result]
    notes: list[str]

    def cells(self) -> list[list[str]]:
        """The table's head, and then its rows."""
        metrics = {result.metric for result in self.results}
        title = f"Final {self.results[0].metric}" if len(metrics) == 1 else "Final evaluation score"
        table = [["Setting", "Seeds", f"{title} (95%)", "Difference (95%)", "Verdict"]]
        for result in self.results:
            score = _with_interval(result.mean, result.mean_interval, "")
            score += f" {result.metric}" if len(metrics) > 1 else ""
            difference = _with_interval(result.difference, result.interval, "+")
            table.append([result.label, str(result.seeds), score, difference, result.verdict])
        return table if len(self.results) > 1 else [row[:3] for row in table]

    def __repr__(self) -> str:
        table = [[" ".join(printable(cell).splitlines()) for cell in row] for row in self.cells()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, *(printable(f"Note: {note}") for note in self.notes)])


def compare(runs: Runs, metric: str | None = None) -> Comparison:
    """Group these run folders by their settings, and compare each group's final held-out score with the first's."""
    return of_logs(read_all(runs), metric)


def of_our_runs(runs: Sequence[Log], metric: str | None = None) -> Comparison | None:
    """The table for nanorl's runs among these, if there are at least two."""
    ours = [log for log in runs if log.settings]
    if metric and len(ours) < 2:
        raise UserError("--metric is for comparing runs. Give the folders of two or more of nanorl's.")
    return of_logs(ours, metric) if len(ours) > 1 else None


def of_logs(runs: Sequence[Log], metric: str | None = None) -> Comparison:
    for log in runs:
        if not log.settings:
            raise UserError(f"{log.name} does not say what its settings and seed are. Compare nanorl's run folders.")
    if metric and not any(log.values(metric) for log in runs):
        raise UserError(f"none of these runs has the metric {metric}. `nanorl report RUN --json` lists theirs.")
    results: list[Result] = []
    notes: list[str] = []
    comparable: list[tuple[Result, Scores]] = []
    for label, group in by_setting(runs).items():
        name = metric or _measure(group[0])
        finals = _one_for_each_seed(group, name, notes)
        scores = {seed: log.steps[-1][name] for seed, log in finals.items()}
        result = Result(label=label, runs=[log.name for log in finals.values()], seeds=len(scores), metric=name)
        results.append(result)
        if scores:
            result.mean, interval, _ = mean_of(list(scores.values()))
            is_share = name.endswith("accuracy")
            result.mean_interval = (max(0.0, interval[0]), min(1.0, interval[1])) if interval and is_share else interval
        if _scale(group[0], name) == _scale(runs[0], results[0].metric):
            comparable.append((result, scores))
        else:
            result.verdict = "not comparable: its score measures something else"
    judge(comparable)
    return Comparison(results, notes + _other_tests(runs))


def _measure(log: Log) -> str:
    """The run's headline, as in its own report."""
    names = ["eval/accuracy"] * log.accuracy_is_the_measure() + ["eval/reward", "eval/teacher_kl", "eval/loss"]
    return next((name for name in names if log.values(name)), names[0])


def _scale(log: Log, metric: str) -> object:
    """Two scores can be subtracted only if this is the same. Accuracy on pairs is not accuracy on questions."""
    if metric.endswith("reward"):
        tasks = each_task(log.settings)
        own = {name: task for name, task in tasks.items() if f"tasks/{name}/" in metric}
        shares = [task["weight"] for task in tasks.values() if not own]
        return metric, [(task["reward"], task.get("env")) for task in (own or tasks).values()], shares
    if metric.endswith("teacher_kl"):
        return metric, setting_of(log.config, Path(log.name))["teacher"]
    return metric, log.ranks_pairs()


def _one_for_each_seed(group: list[Log], metric: str, notes: list[str]) -> dict[int, Log]:
    finals: dict[int, Log] = {}
    for log in group:
        seed, step = log.settings["seed"], log.steps[-1]["step"] if log.steps else 0
        if not is_finished(log):
            notes.append(
                f"{log.name} is left out: it has only reached step {step}. If it failed, that is a result too."
            )
        elif step not in log.points(metric):
            notes.append(f"{log.name} is left out: its last step has no {metric}.")
        elif seed in finals:
            notes.append(f"{log.name} is left out: it has the same settings and seed as {finals[seed].name}.")
        else:
            finals[seed] = log
    return finals


def is_finished(log: Log) -> bool:
    if not log.steps:
        return False
    last, budget = log.steps[-1], log.settings.get("token_budget")
    if last["step"] >= log.settings["steps"] or (budget and last.get("tokens/sampled_total", 0) >= budget):
        return True
    has_nothing_to_learn = last.get("updates") == 0  # DAPO then ends early, and exports its model
    return has_nothing_to_learn and run_folder.model_step(Path(log.name)) == last["step"]


def judge(rows: Sequence[tuple[Result, Scores]]) -> None:
    """Fill in each row's difference from the first, and its verdict."""
    (first, baseline), *others = rows
    first.verdict = "the baseline"
    tested: list[tuple[Result, Estimate]] = []
    for result, scores in others:
        if not scores or not baseline:
            result.verdict = "no finished run to compare"
            continue
        difference, result.paired_seeds = _difference(scores, baseline)
        result.difference, result.interval = difference.mean, difference.interval
        if min(len(scores), len(baseline)) < FEWEST_SEEDS:
            result.verdict = f"too few seeds to tell: run at least {FEWEST_SEEDS} of each"
        else:
            tested.append((result, difference))

    # Of many comparisons, one will look real by chance. Holm's method (1979) asks more of each, to make up for it.
    differs = True
    for rank, (result, difference) in enumerate(sorted(tested, key=lambda row: row[1].p_value)):
        differs = differs and difference.p_value <= _FALSE_ALARMS / (len(tested) - rank)
        result.p_value, result.differs = difference.p_value, differs
        if differs:
            result.verdict = f"{'higher' if difference.mean > 0 else 'lower'}, beyond the noise"
        elif difference.p_value <= _FALSE_ALARMS:
            result.verdict = f"may be chance, among {len(tested)} comparisons"
        else:
            result.verdict = "within the noise"
        if not result.paired_seeds:
            result.verdict += " (seeds not paired)"
        elif result.paired_seeds < max(result.seeds, first.seeds):
            result.verdict += f" (on {result.paired_seeds} shared seeds)"


def _difference(scores: Scores, baseline: Scores) -> tuple[Estimate, int]:
    """And the number of pairs. Runs with one seed share their luck, such as the prompts' order. Pairing removes it."""
    shared = sorted(scores.keys() & baseline.keys())
    if len(shared) >= min(len(scores), len(baseline), FEWEST_SEEDS):
        return mean_of([scores[seed] - baseline[seed] for seed in shared]), len(shared)
    return mean_of(list(scores.values()), minus=list(baseline.values())), 0


def _other_tests(runs: Sequence[Log]) -> list[str]:
    names = [name for name in _OF_THE_TEST if len({repr(log.settings.get(name) or None) for log in runs}) > 1]
    if len({repr(log.settings.get("eval_data")) for log in runs}) == 1 and runs[0].settings.get("eval_data"):
        names = [name for name in names if name != "data"]  # then it is only the training data
    return [f"the runs differ in {' and '.join(names)}, which changes the evaluation itself."] if names else []


def _with_interval(value: float | None, interval: tuple[float, float] | None, sign: str) -> str:
    if value is None:
        return ""
    form = f"{sign}.3f" if value == 0 or abs(value) >= 1e-3 else f"{sign}.2g"
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")
