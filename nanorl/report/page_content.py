"""What the viewer shows, as the blocks of JSON that its scripts read."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from nanorl.report import curves
from nanorl.report.comparison import Comparison
from nanorl.report.findings import with_steps
from nanorl.report.grouping import by_setting
from nanorl.report.logs import Log, short_names
from nanorl.report.samples import WATCHED, Line
from nanorl.storage import run_folder

# The curve on which a kind of finding is marked: the first of these metrics that is drawn.
_MARKED_ON = {
    "reward": "reward_rose reward_slipped reward_flat reward_fell not_generalising train_above_eval reward_stuck",
    "loss": "loss not_generalising",
    "teacher_kl": "teacher_kl",
    "tied_groups": "tied_groups",
    "truncated": "truncation",
    "entropy": "entropy_fell entropy_collapse entropy_low",
    "kl": "kl_blow_up",
    "kl/sequence": "kl_blow_up",
    "length": "length_growth",
    "gap/mean": "sampler_gap",
    "clip/low": "large_updates",
    "clip": "large_updates",
    "grad_norm": "zero_gradient skipped_steps",
}


def blocks_of(logs: Sequence[Log], budget: int, opening_step: int | None, table: Comparison | None) -> dict[str, str]:
    """An element's id -> its JSON. Each step is a block, so the browser parses only those that the reader opens."""
    runs, share = [], budget // len(logs)
    blocks: dict[str, str] = {}
    labels = {log.name: label for label, group in by_setting(logs).items() for log in group}
    for number, (log, name) in enumerate(zip(logs, short_names(logs), strict=True)):
        excerpts = {"train": _Excerpt(share * 5 // 6, opening_step), "eval": _Excerpt(share // 6)}
        columns: set[str] = set()  # that tokens can be coloured by
        for (step, split), lines in _saved_lines(log):
            excerpts[split].add(step, lines)
            if split == "train":
                columns.update(column for line in lines for column in line.get("tokens", ()))
        choice = f"{labels[log.name]}, seed {log.settings['seed']} ({name})" if log.settings else name
        run = {"name": name, "choice": choice, "columns": sorted(columns)} | _about(log)
        for split, excerpt in excerpts.items():
            run[split] = {"steps": sorted(excerpt.texts), "saved": len(excerpt.steps)}
            blocks |= {f"{split}-{number}-{step}": text for step, text in excerpt.texts.items()}
        runs.append(run)
    compared = _compared(logs, table) if table else None
    return blocks | {"index": _as_json({"runs": runs, "step": opening_step, "comparison": compared})}


def _as_json(value: Any) -> str:
    """Without any `<`, so that no text in it can end its <script> element or start a comment."""
    text = json.dumps(value, separators=(",", ":"))
    if "NaN" in text or "Infinity" in text:  # a model can put them in a tool's arguments, and a browser rejects them
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def _saved_lines(log: Log) -> Iterator[tuple[tuple[int, str], list[Line]]]:
    """For each step and split, the lines of samples.jsonl, cut down to what the page shows."""
    if not log.settings:
        return
    unused = {"step", "split", "info", "seed", "turns", "correct", "last_turn", "logged"}
    saved = run_folder.read_log(Path(log.name, "samples.jsonl"))
    for key, lines in itertools.groupby(saved, lambda line: (line["step"], line["split"])):
        shown = []
        for line in lines:
            if line["split"] == "train" or line["group"] < WATCHED:
                left_out = unused | {"completion"} if "tokens" in line else unused
                shown.append({name: value for name, value in line.items() if name not in left_out})
        yield key, shown


@dataclass
class _Excerpt:
    """The lines of as many steps as fit, evenly spaced. The first, the last and the wanted step always stay."""

    budget: int
    wanted: int | None = None
    texts: dict[int, str] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)  # all that were offered
    stride: int = 1

    def add(self, step: int, lines: list[Line]) -> None:
        self.steps.append(step)
        self.texts[step] = _as_json(lines)
        while True:
            staying = {*self.steps[:: self.stride], step, self.wanted}
            self.texts = {each: text for each, text in self.texts.items() if each in staying}
            if sum(map(len, self.texts.values())) <= self.budget or self.stride >= len(self.steps):
                return
            self.stride *= 2


def _about(log: Log) -> dict[str, Any]:
    panels, drawn = [], []
    for title, parts in curves.panels_of([log]).items():
        series = [_series(name, log.points(name), label) for name, label in parts.items()]
        panels.append({"title": title.replace("\n", " "), "series": series})
        drawn.append(parts.keys())
    findings = []
    for finding, step, holds in with_steps(log):
        metrics = [name for name, kinds in _MARKED_ON.items() if finding.kind in kinds.split()]
        places = [place for name in metrics for place, names in enumerate(drawn) if name in names]
        if finding.level == "alarm":  # it is marked even if no curve is its own
            places.append(0)
        findings.append(asdict(finding) | {"step": step, "holds": holds, "panel": next(iter(places), None)})
    weights = {name.removeprefix("rewards/"): known[1] for name, known in log.rewards().items() if known}
    return {
        "summary": log.summary(),
        "first": log.steps[0]["step"] if log.steps else 0,
        "last": log.steps[-1]["step"] if log.steps else 0,
        "panels": panels,
        "findings": findings,
        "weights": weights,
        "pairs": log.ranks_pairs(),
        "ours": bool(log.settings),
    }


def _series(metric: str, points: dict[int, float], label: str) -> dict[str, Any]:
    lines = {"values": points, "smoothed": curves.smoothed(metric, points)}
    rounded = {name: [float(f"{x:.6g}") for x in line.values()] for name, line in lines.items()}
    return {"label": label.strip(), "steps": list(points)} | rounded


def _compared(logs: Sequence[Log], table: Comparison) -> dict[str, Any]:
    """The table, and each setting's mean curve over the steps at which all its seeds were evaluated."""
    by_name, series = {log.name: log for log in logs}, []
    for result in table.results:
        runs = [by_name[name].points(result.metric) for name in result.runs]
        if runs and result.metric == table.results[0].metric:
            steps = sorted(set(runs[0]).intersection(*runs))
            means = {step: fmean(run[step] for run in runs) for step in steps}
            series.append(_series(result.metric, means, result.label))
    panel = {"title": f"{table.results[0].metric}, mean over seeds", "series": series}
    return {"cells": table.cells(), "notes": table.notes, "panel": panel}
