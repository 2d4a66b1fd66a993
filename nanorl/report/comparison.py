"""Is one setting better than another, or was it the seeds? docs/comparing.md gives the method."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nanorl.report import intervals
from nanorl.report.grouping import by_setting, setting_of
from nanorl.report.logs import Log, Runs, read_all
from nanorl.storage import run_folder
from nanorl.support.console import UserError, printable

FEWEST_SEEDS = 3  # for a verdict
_FALSE_ALARMS = 0.05  # the chance that a whole table claims any difference where there is none
# The held-out score depends on these too, and not only on the model.
_OF_THE_TEST = ("task", "data", "eval_data", "env", "tools", "temperature", "max_new_tokens", "eval_problems")


@dataclass(frozen=True, kw_only=True)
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
    notes: list[str] = field(default_factory=list)

    def cells(self) -> list[list[str]]:
        """The table's head, and then its rows."""
        metrics = {result.metric for result in self.results}
        title = f"Final {self.results[0].metric}" if len(metrics) == 1 else "Final held-out score"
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
    groups = by_setting(runs)
    for label, group in groups.items():
        name = metric or _measure(group[0])
        finals = _one_for_each_seed(group, name, notes)
        scores = {seed: log.steps[-1][name] for seed, log in finals.items()}
        result = Result(label=label, runs=[log.name for log in finals.values()], seeds=len(scores), metric=name)
        if scores:
            mean = intervals.mean_of(list(scores.values()))
            result = replace(result, mean=mean.mean, mean_interval=_within_range(mean.interval, name))
        if not results:
            baseline, scale = scores, _scale(group[0], name)
            result = replace(result, verdict="the baseline")
        elif _scale(group[0], name) != scale:
            result = replace(result, verdict="not comparable: its score measures something else")
        else:
            result = _against(result, scores, baseline)
        results.append(result)
    return Comparison(_with_verdicts(results), notes + _other_tests(runs))


def _measure(log: Log) -> str:
    """The run's headline, as in its own report."""
    names = ["eval/accuracy"] * log.accuracy_is_the_measure() + ["eval/reward", "eval/teacher_kl", "eval/loss"]
    return next((name for name in names if log.values(name)), names[0])


def _scale(log: Log, metric: str) -> object:
    """Two scores can be subtracted only if this is the same. Accuracy on pairs is not accuracy on questions."""
    if metric.endswith("reward"):
        return metric, log.settings["reward"], log.settings.get("env")
    if metric.endswith("teacher_kl"):
        return metric, setting_of(log.config, Path(log.name))["teacher"]
    return metric, log.ranks_pairs()


def _one_for_each_seed(group: list[Log], metric: str, notes: list[str]) -> dict[int, Log]:
    finals: dict[int, Log] = {}
    for log in group:
        seed, step = log.settings["seed"], log.steps[-1]["step"] if log.steps else 0
        if not _is_finished(log):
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


def _is_finished(log: Log) -> bool:
    if not log.steps:
        return False
    last, budget = log.steps[-1], log.settings.get("token_budget")
    if last["step"] >= log.settings["steps"] or (budget and last.get("tokens/sampled_total", 0) >= budget):
        return True
    has_nothing_to_learn = last.get("updates") == 0  # DAPO then ends early, and exports its model
    return has_nothing_to_learn and run_folder.model_step(Path(log.name)) == last["step"]


def _within_range(interval: tuple[float, float] | None, metric: str) -> tuple[float, float] | None:
    return (max(0.0, interval[0]), min(1.0, interval[1])) if interval and metric.endswith("accuracy") else interval


def _against(result: Result, scores: dict[int, float], baseline: dict[int, float]) -> Result:
    """Runs with one seed share their luck, such as the order of their prompts. Pairing them takes that out."""
    seeds = min(len(scores), len(baseline))
    if not seeds:
        return replace(result, verdict="no finished run to compare")
    shared = scores.keys() & baseline.keys()
    if len(shared) >= min(seeds, FEWEST_SEEDS):
        result = replace(result, paired_seeds=len(shared))
        difference = intervals.mean_of([scores[seed] - baseline[seed] for seed in sorted(shared)])
    else:
        difference = intervals.unpaired_difference(list(scores.values()), list(baseline.values()))
    result = replace(result, difference=difference.mean, interval=difference.interval)
    if seeds < FEWEST_SEEDS:
        return replace(result, verdict=f"too few seeds to tell: run at least {FEWEST_SEEDS} of each")
    return replace(result, p_value=difference.p_value)


def _with_verdicts(results: list[Result]) -> list[Result]:
    """Of many comparisons, one will look real by chance. Holm's method (1979) asks more of each, to make up for it."""
    p_values = sorted(result.p_value for result in results if result.p_value is not None)
    largest_claimed = -1.0
    for rank, p_value in enumerate(p_values):
        if p_value > _FALSE_ALARMS / (len(p_values) - rank):
            break
        largest_claimed = p_value

    judged = []
    for result in results:
        if result.p_value is not None and result.difference is not None:
            differs = result.p_value <= largest_claimed
            if differs:
                verdict = f"{'higher' if result.difference > 0 else 'lower'}, beyond the noise"
            elif result.p_value <= _FALSE_ALARMS:
                verdict = f"may be chance, among {len(p_values)} comparisons"
            else:
                verdict = "within the noise"
            if result.paired_seeds != result.seeds or result.seeds != results[0].seeds:
                verdict += f" (on {result.paired_seeds} shared seeds)" if result.paired_seeds else " (seeds not paired)"
            result = replace(result, differs=differs, verdict=verdict)
        judged.append(result)
    return judged


def _other_tests(runs: Sequence[Log]) -> list[str]:
    names = [name for name in _OF_THE_TEST if len({repr(log.settings.get(name) or None) for log in runs}) > 1]
    if len({repr(log.settings.get("eval_data")) for log in runs}) == 1 and runs[0].settings.get("eval_data"):
        names = [name for name in names if name != "data"]  # then it is only the training data
    return [f"the runs differ in {' and '.join(names)}, which changes the held-out test itself."] if names else []


def _with_interval(value: float | None, interval: tuple[float, float] | None, sign: str) -> str:
    if value is None:
        return ""
    form = f"{sign}.3f" if value == 0 or abs(value) >= 1e-3 else f"{sign}.2g"
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")
