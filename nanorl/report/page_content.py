"""What the viewer shows, as the blocks of JSON that its scripts read."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from nanorl.report import curves
from nanorl.report.comparison import Comparison, is_finished
from nanorl.report.excerpt import Excerpt, excerpts_of
from nanorl.report.findings import findings, with_steps
from nanorl.report.grouping import by_setting
from nanorl.report.logs import Log, short_names
from nanorl.report.samples import Line
from nanorl.storage import upgrade

_UNUSED = {"step", "split", "correct", "last_turn", "logged"}  # fields of samples.jsonl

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
    budgets = {"train": share * 5 // 6, "eval": share // 6}
    blocks: dict[str, str] = {}
    labels = {log.name: label for label, group in by_setting(logs).items() for log in group}
    for number, (log, name) in enumerate(zip(logs, short_names(logs), strict=True)):
        saved = Path(log.name, "samples.jsonl")
        excerpts = dict.fromkeys(budgets, Excerpt(saved, {}, 0))
        if log.settings and saved.is_file():
            excerpts = excerpts_of(saved, budgets, opening_step)
        choice = f"{labels[log.name]}, seed {log.settings['seed']} ({name})" if log.settings else name
        run = {"name": name, "choice": choice} | _about(log)
        columns: set[str] = set()  # that tokens can be coloured by
        tasks: dict[str, None] = {}
        for split, excerpt in excerpts.items():
            run[split] = {"steps": list(excerpt.places), "saved": excerpt.saved_steps}
            for step in excerpt.places:
                lines = excerpt.lines(step)
                if split == "train":
                    columns |= {column for line in lines for column in line.get("tokens", ())}
                    tasks |= dict.fromkeys(line["task"] for line in lines if "task" in line)
                    if run["pairs"]:
                        upgrade.restore_shared_starts(lines)
                blocks[f"{split}-{number}-{step}"] = _as_json([_shown(line) for line in lines])
        runs.append(run | {"columns": sorted(columns), "tasks": list(tasks)})
    compared = _compared(logs, table) if table else None
    return blocks | {"index": _as_json({"runs": runs, "step": opening_step, "comparison": compared})}


def _as_json(value: Any) -> str:
    """Without any `<`, so that no text in it can end its <script> element or start a comment."""
    text = json.dumps(value, separators=(",", ":"))
    if "NaN" in text or "Infinity" in text:  # a model can put them in a tool's arguments, and a browser rejects them
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def _shown(line: Line) -> Line:
    unused = _UNUSED | {"completion"} if "tokens" in line else _UNUSED
    shown = {name: value for name, value in line.items() if name not in unused}
    return shown | {"turns": line["turns"][-1:]} if "turns" in line else shown  # the tokens hold the earlier turns


def _about(log: Log) -> dict[str, Any]:
    panels, drawn = [], []
    for title, parts in curves.panels_of([log]).items():
        series = [_series(name, log.points(name), label) for name, label in parts.items()]
        panels.append({"title": title.replace("\n", " "), "series": series})
        drawn.append(parts.keys())
    dated = []
    latest = {finding.topic: finding.evidence for finding in findings(log)}
    for finding, step, holds in with_steps(log):
        metrics = [name for name, kinds in _MARKED_ON.items() if finding.kind in kinds.split()]
        if finding.task:
            metrics = [f"tasks/{finding.task}/{name}" for name in (*metrics, "reward")]
        places = [place for name in metrics for place, names in enumerate(drawn) if name in names]
        if finding.level == "alarm":  # it is marked even if no curve is its own
            places.append(0)
        now = latest[finding.topic] if holds else None  # its evidence at the last step
        dated.append(asdict(finding) | {"step": step, "now": now, "panel": next(iter(places), None)})
    weights = {name: _weights(task) for name, task in {"": log, **log.tasks()}.items()}
    return {
        "summary": log.summary(),
        "first": log.steps[0]["step"] if log.steps else 0,
        "last": log.steps[-1]["step"] if log.steps else 0,
        "panels": panels,
        "findings": dated,
        "weights": weights,  # by task
        "pairs": log.ranks_pairs(),
        "ours": bool(log.settings),
        "unfinished": bool(log.settings) and not is_finished(log),
    }


def _weights(log: Log) -> dict[str, float]:
    return {name.removeprefix("rewards/"): known[1] for name, known in log.rewards().items() if known}


def _series(metric: str, points: dict[int, float], label: str) -> dict[str, Any]:
    values = [float(f"{x:.6g}") for x in points.values()]
    smoothed = [float(f"{x:.5g}") for x in curves.smoothed(metric, points).values()]  # it is drawn, and never read out
    return {"label": label.strip(), "steps": list(points), "values": values, "smoothed": smoothed}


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
