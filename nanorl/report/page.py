"""The viewer: one HTML file that holds a run's curves, findings and rollouts. Its sources are in viewer/."""

import base64
import hashlib
import html
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any

from nanorl.report import comparison, curves
from nanorl.report.findings import with_steps
from nanorl.report.logs import Log
from nanorl.report.samples import WATCHED, Line
from nanorl.run import run_folder
from nanorl.support.console import UserError
from nanorl.support.files import replacing

FILE_BYTES = 30_000_000  # of rollouts in a page. A browser opens that in about a second.
NOTEBOOK_BYTES = 3_000_000  # a notebook stores all that it shows
_SOURCES = Path(__file__).with_name("viewer")
_SCRIPTS = ("text.js", "curves.js", "tokens.js", "rollouts.js", "main.js")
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


@dataclass(frozen=True, repr=False)
class Page:
    """As the last value of a notebook's cell, it shows itself."""

    _logs: Sequence[Log]
    _step: int | None = None
    _metric: str | None = None

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page as one file, which needs no server and no network."""
        path, text = Path(path).expanduser(), self._html(FILE_BYTES)
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise UserError(f"the page needs a file name that ends in .html, not {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", newline="\n")
        return path

    def __repr__(self) -> str:
        return f"<the page of {', '.join(log.name for log in self._logs)}>"

    def _repr_html_(self) -> str:
        """In a frame, so that the page and the notebook cannot touch each other."""
        style, page = "width: 100%; height: 720px; border: 0", html.escape(self._html(NOTEBOOK_BYTES))
        return f'<div><iframe title="nanorl" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe></div>'

    def _html(self, budget: int) -> str:
        runs, blocks, names = [], {}, _short_names(self._logs)
        for number, log in enumerate(self._logs):
            share = budget // len(self._logs)
            train, held_out = _Excerpt(share * 5 // 6, self._step), _Excerpt(share // 6)
            columns: set[str] = set()
            for (step, split), lines in _saved_lines(log):
                (train if split == "train" else held_out).add(step, lines)
                columns.update(name for line in lines if split == "train" for name in line.get("tokens", ()))
            contents = {"train": train.index(), "eval": held_out.index(), "columns": sorted(columns)}
            runs.append({"name": names[number]} | _about(log) | contents)
            for split, excerpt in {"train": train, "eval": held_out}.items():
                blocks |= {f"{split}-{number}-{step}": text for step, text in excerpt.texts.items()}
        blocks["index"] = _as_json(
            {"runs": runs, "step": self._step, "comparison": _compared(self._logs, self._metric)}
        )

        # Each step is a block of its own, so the browser parses only those that the reader opens.
        data = "\n".join(
            f'<script type="application/json" id="{name}">{text}</script>' for name, text in blocks.items()
        )
        script = "\n".join(map(_source, _SCRIPTS))
        script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # no other script may run
        parts = {"style": _source("page.css"), "data": data, "script": script, "script_hash": script_hash}
        return Template(_source("page.html")).substitute(parts)


def view(runs: comparison.Runs, step: int | None = None) -> Page:
    """The page for a run's folder or a log, or for a list of them. It opens at `step`, or else at the last."""
    return Page(comparison.read_all(runs), step)


def _short_names(logs: Sequence[Log]) -> list[str]:
    names = [Path(log.name).resolve().name for log in logs]
    return names if len(set(names)) == len(names) else [log.name for log in logs]


def _source(name: str) -> str:
    return (_SOURCES / name).read_text(encoding="utf-8")


def _as_json(value: Any) -> str:
    """Without any `<`, so that no text in it can end its <script> element or start a comment."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _saved_lines(log: Log) -> Iterator[tuple[tuple[int, str], list[Line]]]:
    """For each step and split, the lines of samples.jsonl, cut down to what the page shows."""
    if not log.settings:
        return
    unused = {"step", "split", "info", "seed"}
    saved = run_folder.read_log(Path(log.name, "samples.jsonl"))
    for key, lines in itertools.groupby(saved, lambda line: (line["step"], line["split"])):
        shown = []
        for line in lines:
            if line["split"] == "train" or line["group"] < WATCHED:
                left_out = unused | {"completion", "turns"} if "tokens" in line else unused
                shown.append({name: value for name, value in line.items() if name not in left_out})
        yield key, shown


class _Excerpt:
    """The lines of as many steps as fit, evenly spaced. The first, the last and the wanted step always stay."""

    def __init__(self, budget: int, wanted: int | None = None) -> None:
        self.budget = budget
        self.wanted = wanted
        self.texts: dict[int, str] = {}
        self.steps: list[int] = []  # all that were offered
        self.stride = 1
        self.size = 0

    def add(self, step: int, lines: list[Line]) -> None:
        if self.steps and (len(self.steps) - 1) % self.stride:  # it stayed only because it was the last so far
            self._drop(self.steps[-1])
        self.steps.append(step)
        self.texts[step] = _as_json(lines)
        self.size += len(self.texts[step])
        while self.size > self.budget and self.stride < len(self.steps):
            for earlier in self.steps[self.stride : -1 : 2 * self.stride]:
                self._drop(earlier)
            self.stride *= 2

    def _drop(self, step: int) -> None:
        if step != self.wanted:
            self.size -= len(self.texts.pop(step, ""))

    def index(self) -> dict[str, Any]:
        return {"steps": sorted(self.texts), "saved": len(self.steps)}


def _about(log: Log) -> dict[str, Any]:
    panels = [
        {
            "title": title.replace("\n", " "),
            "series": [_series(log.points(name), label) for name, label in parts.items()],
        }
        for title, parts in curves.panels_of([log]).items()
    ]
    drawn = [list(parts) for parts in curves.panels_of([log]).values()]
    findings = []
    for finding, step, holds in with_steps(log):
        metrics = [name for name, kinds in _MARKED_ON.items() if finding.kind in kinds.split()]
        places = [place for name in metrics for place, names in enumerate(drawn) if name in names]
        panel = places[0] if places else 0 if finding.level == "alarm" else None
        findings.append(asdict(finding) | {"step": step, "holds": holds, "panel": panel})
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


def _series(points: dict[int, float], label: str) -> dict[str, Any]:
    return {"label": label.strip(), "steps": list(points), "values": [float(f"{x:.6g}") for x in points.values()]}


def _compared(logs: Sequence[Log], metric: str | None) -> dict[str, Any] | None:
    """The table, and each setting's mean curve over the steps at which all its seeds were evaluated."""
    ours = {log.name: log for log in logs if log.settings}
    if len(ours) < 2:
        return None
    table, series = comparison.of_logs(list(ours.values()), metric), []
    for result in table.results:
        runs = [ours[name].points(result.metric) for name in result.runs]
        if runs and result.metric == table.results[0].metric:
            steps = sorted(set(runs[0]).intersection(*runs))
            series.append(_series({step: fmean(run[step] for run in runs) for step in steps}, result.label))
    panel = {"title": f"{table.results[0].metric}, mean over seeds", "series": series}
    return {"cells": table.cells(), "notes": table.notes, "panel": panel}
