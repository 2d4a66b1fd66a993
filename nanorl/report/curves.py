"""A run at a glance, or several overlaid: curves.png, and the figure of `nanorl report`."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from nanorl.report.grouping import by_setting
from nanorl.report.headline import NOT_A_REWARD, interval, wilson
from nanorl.report.logs import Log
from nanorl.report.machinery_rules import PHASES, phase_seconds
from nanorl.support.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHECK = NOT_A_REWARD.replace(" (", "\n(")
# A panel's title -> the metrics in it, and what the legend calls them.
_PANELS = {
    "reward": {"reward": "training", "eval/reward": "evaluation"},
    "evaluation accuracy": {"eval/accuracy": "sampled", "eval/greedy_accuracy": "greedy"},
    "pair accuracy": {"accuracy": "training", "eval/accuracy": "evaluation", "eval/longer_accuracy": "pick the longer"},
    "loss": {"loss": "training", "eval/loss": "evaluation"},
    "DPO's margin": {"algo/margin": "training", "eval/algo/margin": "evaluation"},
    "log-prob of an evaluation answer": {"eval/algo/chosen_logp": "chosen", "eval/algo/rejected_logp": "rejected"},
    "KL to the teacher (nats a token)": {"teacher_kl": "training", "eval/teacher_kl": "evaluation"},
    "entropy (nats a token)": {"entropy": "entropy"},
    "completion length (tokens)": {"length": "all", "length/finished": "finished"},
    "share": {"tied_groups": "tied groups", "truncated": "truncated answers", "tools/used": "used a tool"},
    "clipped share of tokens": {"clip/low": "low", "clip/high": "high", "clip": "both"},
    "KL to the reference (nats a token)": {"kl": "KL"},
    "KL to the reference (nats an answer)": {"kl/sequence": "KL"},
    "sampler/trainer gap (nats a token)": {"gap/mean": "gap"},
    "critic's explained variance": {"value/explained_variance": "explained"},
    "gradient norm": {"grad_norm": "norm"},
    _CHECK: {"eval/accuracy": "sampled", "eval/greedy_accuracy": "greedy"},
}
_BY_EPOCH = {"drift within a batch (k2)": ["drift/k2"], "clipped share, by epoch": ["clip", "clip/low", "clip/high"]}
_STYLES: Any = (("-", "o"), ("--", "s"), (":", "^"))


def draw(logs: Sequence[Log], path: Path, only: Sequence[str] = ()) -> bool:
    """Runs that differ only in their seed become one line and a band. Returns whether there was anything to draw."""
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which wants a window system and keeps global state
    from matplotlib.lines import Line2D

    families = by_setting(logs)
    names = [label + (f" ({len(runs)} seeds)" if len(runs) > 1 else "") for label, runs in families.items()]
    panels = {name: {name: name} for name in only} or panels_of(logs)
    by_epoch = _BY_EPOCH if not only and any(log.values("epoch_2/drift/k2") for log in logs) else {}
    timed = not only and any(map(phase_seconds, logs))
    count = len(panels) + len(by_epoch) + timed
    if not count:
        return False
    height = math.ceil(count / 4)
    width = math.ceil(count / height)
    with matplotlib.rc_context({"text.parse_math": False, "legend.frameon": False, "legend.fontsize": "small"}):
        names = [textwrap.fill(name, 40) for name in names]  # as wide as a panel
        legend_lines = math.ceil(len(names) / width) * max(name.count("\n") + 1 for name in names)
        figure = Figure(figsize=(3.8 * width, 2.9 * height + 0.1 + 0.2 * legend_lines), layout="constrained")
        for place, (title, metrics) in enumerate(panels.items(), 1):
            _by_step(figure.add_subplot(height, width, place), title, metrics, list(families.values()))
        for place, (title, parts) in enumerate(by_epoch.items(), len(panels) + 1):
            _by_epoch(figure.add_subplot(height, width, place), title, parts, list(families.values()))
        if timed:
            _time(figure.add_subplot(height, width, count), list(families.values()))
        if len(families) > 1:
            keys = [Line2D([], [], color=f"C{number}", linewidth=3) for number in range(len(families))]
            figure.legend(keys, [f" {name}" for name in names], loc="outside upper center", ncols=width)
        elif len(logs) > 1:
            figure.suptitle(f"{names[0]}: the mean, and the lowest to the highest", fontsize="medium")
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=110)
    return True


def panels_of(logs: Sequence[Log]) -> dict[str, dict[str, str]]:
    """Those of `_PANELS` that these logs have something for."""
    logged = set()
    for log in logs:
        # A figure that is always 0 gets no panel, unless that is news.
        logged |= {name for name in log.names() if any(log.values(name)) or name in ("reward", "eval/reward", "kl")}
    by_check = all(log.accuracy_is_the_measure() for log in logs)
    hidden = set()
    if logged & {"reward", "drift/k2"}:
        hidden.add("loss")  # in RL it is only a way to a gradient, and its value would mislead
    elif not any(log.settings.get("reward") for log in logs):
        hidden.add("eval/reward")  # in SFT without --reward, it only repeats the accuracy
    if not any(log.values("reward") for log in logs) and "teacher_kl" in logged:
        hidden.add("reward")
    if "kl" in logged:
        hidden.add("kl/sequence")
    if all(max(log.values("gap/mean"), default=0) < 1e-3 for log in logs):
        hidden.add("gap/mean")  # pure rounding
    accuracy = "evaluation accuracy" if by_check else _CHECK
    if any(log.ranks_pairs() for log in logs):
        accuracy = "pair accuracy"

    panels = {}
    for title, parts in _PANELS.items():
        drawn = {metric: label for metric, label in parts.items() if metric in logged - hidden}
        if drawn and (title == accuracy or "eval/accuracy" not in parts):
            panels[title] = drawn
    for task in dict.fromkeys(name for log in logs for name in log.tasks()):
        panels |= _panel_of_task(task, logs, panels)
    if len(logs) == 1 and len(logs[0].rewards()) > 1 and not logs[0].settings.get("tasks"):
        labels = {name: f" {name.removeprefix('rewards/')}" for name in logs[0].rewards()}
        panels["each reward, before its weight"] = labels
    return panels or {name: {name: name} for name in sorted(logged - {"step"})[:8]}


def _panel_of_task(task: str, logs: Sequence[Log], shown: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """The first figure of the run's own panels that this task has: its reward, or else its accuracy or its loss."""
    for name in (metric.removeprefix("eval/") for parts in shown.values() for metric in parts):
        parts = {f"tasks/{task}/{name}": "training", f"eval/tasks/{task}/{name}": "evaluation"}
        if drawn := {metric: label for metric, label in parts.items() if any(log.values(metric) for log in logs)}:
            return {f"task {task}: {name}": drawn}
    return {}


def _by_step(axes: "Axes", title: str, metrics: dict[str, str], families: list[list[Log]]) -> None:
    from matplotlib.lines import Line2D

    keys = []
    for place, metric in enumerate(metrics):
        line, marker = _STYLES[place % 3] if len(families) > 1 else _STYLES[0]
        for family, runs in enumerate(families):
            _curve(axes, runs, metric, marker, color=f"C{family if len(families) > 1 else place}", linestyle=line)
        keys.append(Line2D([], [], color="grey" if len(families) > 1 else f"C{place}", linestyle=line))
    if len(_PANELS.get(title, metrics)) > 1 or "evaluation" in metrics.values():
        axes.legend(keys, metrics.values())
    if title in ("evaluation accuracy", "pair accuracy", "share", _CHECK):
        axes.set_ylim(-0.03, 1.03)
    _label(axes, "step", title)


def _curve(axes: "Axes", runs: list[Log], metric: str, marker: str, **style: Any) -> None:
    """One run: its smoothed line over the raw one, or error bars. Several: their mean, and the band they span."""
    series = [log.points(metric) for log in runs]
    smooth = [smoothed(metric, points) for points in series]
    lines = [line or points for line, points in zip(smooth, series, strict=True)]
    steps = sorted({step for line in lines for step in line})
    columns = [[line[step] for line in lines if step in line] for step in steps]  # a seed may still be running
    if len(runs) > 1:
        axes.fill_between(steps, [*map(min, columns)], [*map(max, columns)], color=style["color"], alpha=0.2, lw=0)
    elif smooth[0]:
        axes.plot(steps, list(series[0].values()), color=style["color"], alpha=0.25, linewidth=0.7)
    axes.plot(steps, [*map(fmean, columns)], marker="" if any(smooth) else marker, ms=3.5, **style)
    if len(runs) == 1 and metric.startswith("eval/"):
        _error_bars(axes, runs[0], metric, style["color"])


def _error_bars(axes: "Axes", log: Log, metric: str, color: str) -> None:
    """A reward's range is unknown, so it gets one standard error, which never reaches beyond the rewards seen."""
    errors = log.points(f"{metric}/se")
    for step, value in log.points(metric).items():
        bounds = interval(log.row(step), metric)
        if not bounds and not errors.get(step):
            continue
        low, high = bounds or (value - errors[step], value + errors[step])
        axes.plot([step, step], [low, high], "_-", color=color, ms=4, linewidth=1)
        axes.set_title("bars: 95% interval" if bounds else "bars: one standard error", loc="right", fontsize="small")


def smoothed(metric: str, points: dict[int, float]) -> dict[int, float]:
    """A centred mean, which narrows at the ends so that a rising curve is not bent. A sparse curve gets none."""
    if metric.startswith("eval/") or len(points) < 20:
        return {}
    values, line = list(points.values()), {}
    for place, step in enumerate(points):
        reach = min(len(values) // 30 + 1, place, len(values) - 1 - place)
        line[step] = fmean(values[place - reach : place + reach + 1])
    return line


def _by_epoch(axes: "Axes", title: str, parts: list[str], families: list[list[Log]]) -> None:
    for family, (log, *_) in enumerate(families):
        epochs = range(1, 1 + sum(name.startswith("epoch_") and name.endswith("/drift/k2") for name in log.names()))
        means = [sum(fmean(log.values(f"epoch_{epoch}/{part}") or [0]) for part in parts) for epoch in epochs]
        axes.plot(epochs, means, "o-", color=f"C{family}", ms=3.5)
    _label(axes, "epoch", title)


def _label(axes: "Axes", x: str, y: str) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)


def _time(axes: "Axes", families: list[list[Log]]) -> None:
    totals = [phase_seconds(runs[0]) for runs in families]
    shares = [{phase: 100 * x / sum(seconds.values()) for phase, x in seconds.items()} for seconds in totals]
    phases = [phase for phase in (*PHASES, "other") if any(each.get(phase, 0) >= 1 for each in shares)]
    for row, each in enumerate(shares):
        places = [place + 0.8 * (row + 0.5) / len(shares) - 0.4 for place in range(len(phases))]
        axes.barh(places, [each.get(phase, 0) for phase in phases], 0.8 / len(shares), color=f"C{row}")
    axes.set_yticks(range(len(phases)), [phase.removeprefix("time/") for phase in phases])
    axes.set(xlabel="share of the time (%)")
    axes.invert_yaxis()


def draw_calibration(margins: list[float], path: Path) -> None:
    """When a reward model is 80% sure of a held-out pair, is it right 80% of the time?"""
    from matplotlib.figure import Figure

    ranked = sorted(margins, key=abs)
    count = max(1, min(8, len(ranked) // 25))
    bins = [ranked[len(ranked) * i // count : len(ranked) * (i + 1) // count] for i in range(count)]
    sure = [fmean(1 / (1 + math.exp(-abs(margin))) for margin in part) for part in bins]
    right = [fmean((margin > 0) + (margin == 0) / 2 for margin in part) for part in bins]
    lows, highs = zip(*map(wilson, right, map(len, bins)), strict=True)
    figure = Figure(figsize=(4.6, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="the model's confidence, sigmoid(|margin|)", ylabel="share of pairs ranked right")
    axes.plot([0.5, 1], [0.5, 1], "--", color="grey", label="perfectly calibrated")
    axes.plot(sure, right, "o-", label=f"{len(ranked):,} evaluation pairs, 95% intervals")
    axes.plot([sure, sure], [lows, highs], "_-", color="C0")
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
