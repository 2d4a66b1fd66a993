"""curves.png: a run at a glance."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

from nanorl.files import replacing

# A panel's title -> the metrics in it, and what the legend calls them.
_PANELS = {
    "reward": {"reward": "training", "eval/reward": "held out"},
    "held-out accuracy": {"eval/accuracy": "sampled", "eval/greedy_accuracy": "greedy"},
    "pair accuracy": {"accuracy": "training", "eval/accuracy": "held out", "eval/longer_accuracy": "pick the longer"},
    "loss": {"loss": "training", "eval/loss": "held out"},
    "entropy (nats a token)": {"entropy": "entropy"},
    "completion length (tokens)": {"length": "all", "length/finished": "finished"},
    "share": {"tied_groups": "tied groups", "truncated": "truncated answers", "tools/used": "used a tool"},
    "clipped share of tokens": {"clip/low": "low", "clip/high": "high"},
    "KL to the reference (nats a token)": {"kl": "KL"},
    "critic's explained variance": {"value/explained_variance": "explained"},
    "gradient norm": {"grad_norm": "norm"},
}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which wants a window system and keeps global state
    from matplotlib.ticker import MaxNLocator

    logged = {name for row in rows for name, value in row.items() if value is not None}
    # An RL loss is only a way to a gradient, and its value would mislead.
    hidden = {"loss"} if "reward" in logged else {"eval/reward"}
    panels = {title: [name for name in names if name in logged - hidden] for title, names in _PANELS.items()}
    del panels["held-out accuracy" if "eval/longer_accuracy" in logged else "pair accuracy"]
    panels = {title: names for title, names in panels.items() if names}
    if not panels:
        return
    height = math.ceil(len(panels) / 4)
    width = math.ceil(len(panels) / height)
    figure = Figure(figsize=(3.6 * width, 2.8 * height), layout="constrained")
    for number, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, width, number, xlabel="step", ylabel=title)
        for name in names:
            steps, values = zip(*((row["step"], row[name]) for row in rows if row.get(name) is not None), strict=True)
            sparse = name.startswith("eval/") or len(steps) == 1
            axes.plot(steps, values, "o-" if sparse else "-", label=_PANELS[title][name], linewidth=1.2, markersize=4)
        if len(_PANELS[title]) > 1:
            axes.legend(frameon=False)
        if title in ("held-out accuracy", "pair accuracy", "share"):
            axes.set_ylim(-0.03, 1.03)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)


def draw_calibration(margins: list[float], path: Path) -> None:
    """When a reward model is 80% sure of a held-out pair, is it right 80% of the time?"""
    from matplotlib.figure import Figure

    ranked = sorted(margins, key=abs)
    count = max(1, min(8, len(ranked) // 25))
    bins = [ranked[len(ranked) * i // count : len(ranked) * (i + 1) // count] for i in range(count)]
    sure = [fmean(1 / (1 + math.exp(-abs(margin))) for margin in part) for part in bins]
    right = [fmean((margin > 0) + (margin == 0) / 2 for margin in part) for part in bins]
    errors = [1.96 * math.sqrt(p * (1 - p) / len(part)) for p, part in zip(right, bins, strict=True)]
    figure = Figure(figsize=(4.6, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="the model's confidence, sigmoid(|margin|)", ylabel="share of pairs ranked right")
    axes.plot([0.5, 1], [0.5, 1], "--", color="grey", label="perfectly calibrated")
    axes.errorbar(sure, right, errors, fmt="o-", capsize=3, label=f"{len(ranked):,} held-out pairs, 95% intervals")
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
