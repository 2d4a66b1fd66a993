"""nanorl report: what a run is doing, from our folders and from verl's and TRL's logs."""

import itertools
import json
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from nanorl.report import comparison, curves, glossary, logs, page
from nanorl.report.evidence import Finding, number, told_apart
from nanorl.report.findings import findings
from nanorl.report.headline import NOT_A_REWARD, uncertainty
from nanorl.report.logs import Log
from nanorl.report.metrics import are_tied
from nanorl.storage import run_folder
from nanorl.support.console import UserError, note, printable
from nanorl.support.settings import setting

_SUMMARY = (
    *("reward", "eval/reward", "eval/accuracy", "eval/loss", "teacher_kl", "eval/teacher_kl"),
    *("entropy", "kl", "length", "grad_norm", "time/step"),
)
_MOST_NAMES = 10  # of the metrics that were not understood
_HEADINGS = {"alarm": "Needs action", "note": "Worth knowing", "fine": "Fine, however it looks"}


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """Read run folders, or logs of verl and TRL, and say what they show. A run may still be in progress."""

    inputs: tuple[str, ...] = setting((), "run folders or log files")
    out: str | None = setting(None, "draw one figure here, with the inputs overlaid: .png, .svg or .pdf")
    html: str | None = setting(None, "write the viewer here: one page with the curves, and the rollouts token by token")
    metric: str | None = setting(None, "compare several runs by this metric, in place of their held-out score")
    plot: tuple[str, ...] = setting((), "a metric to draw, in place of the usual panels; repeatable")
    json: bool = setting(False, "print one JSON object, with steps, findings and the metrics not understood")
    group: bool = setting(False, "show a sampled group of one of our runs, with each answer's rewards and advantage")
    step: int | None = setting(None, "the step of that group, or at which the viewer opens", least=1)
    explain: str | None = setting(None, "say what a metric means, by our name, verl's or TRL's; or all")


def report(config: ReportConfig) -> None:
    if config.explain:
        print(glossary.page() if config.explain == "all" else printable(glossary.explain(config.explain)))
        return
    if not config.inputs:
        raise UserError("give a run folder or a log file, or --explain with a metric's name.")
    if config.out and Path(config.out).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out {config.out} must end in .png, .svg or .pdf.")
    runs = logs.read_all(config.inputs)
    for name in config.plot:
        if not config.out or not any(log.values(name) for log in runs):
            raise UserError(f"--plot {name} needs --out, and an input with that metric. --json lists their metrics.")
    table = comparison.of_our_runs(runs, config.metric)
    prints_a_group = config.group or (config.step and not config.html)
    groups = [_group(log, config.step) if prints_a_group else [] for log in runs]
    print(_as_json(runs, groups, table) if config.json else printable(_all_as_text(runs, groups, table)))
    if config.out:
        with _writing("--out", config.out) as out:
            drawn = curves.draw(runs, out, config.plot)
        note(f"the figure is in {out}" if drawn else "there is nothing to draw yet.")
    if config.html:
        with _writing("--html", config.html) as out:
            page.Page(runs, config.step, table).save(out)
        note(f"the viewer is in {out}")


@contextmanager
def _writing(flag: str, name: str) -> Iterator[Path]:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise UserError(f"cannot write {name}: {error.strerror}. Choose another {flag}.") from None


def _group(log: Log, step: int | None) -> list[dict[str, Any]]:
    if not log.settings:
        raise UserError(f"{log.name} holds no answers. --group needs the folder of a nanorl run.")
    saved = run_folder.read_log(Path(log.name, "samples.jsonl"))
    rows = (row for row in saved if row["split"] == "train" and step in (None, row["step"]))
    groups = (list(members) for _, members in itertools.groupby(rows, lambda row: (row["step"], row["group"])))
    size = 2 if log.ranks_pairs() else log.settings["group_size"]
    chosen = max((group for group in groups if len(group) == size), key=_interest, default=None)
    if not chosen:
        raise UserError(f"{log.name} has no sampled group{f' for step {step}' if step else ''}. Leave out the flag.")
    return [{name: value for name, value in row.items() if name != "tokens"} for row in chosen]


def _interest(group: list[dict[str, Any]]) -> tuple[bool, int]:
    """A group whose rewards differ has more to show, and so has a later one."""
    return not are_tied([[answer["reward"] for answer in group]])[0], group[0]["step"]


def _as_json(runs: list[Log], groups: list[list[dict[str, Any]]], table: comparison.Comparison | None) -> str:
    def labelled(log: Log, row: dict[str, Any]) -> dict[str, Any]:
        return run_folder.without_nan(row) | ({"input": log.name} if len(runs) > 1 else {})

    content = {
        "steps": [labelled(log, row) for log in runs for row in log.steps],
        "findings": [labelled(log, asdict(finding)) for log in runs for finding in findings(log)],
        "not_understood": [labelled(log, {"metric": name}) for log in runs for name in log.not_understood()],
    }
    if any(groups):
        content["group"] = [labelled(log, row) for log, group in zip(runs, groups, strict=True) for row in group]
    if table and len(table.results) > 1:
        content["comparison"] = [asdict(result) for result in table.results]
        content["comparison_notes"] = [{"note": text} for text in table.notes]
    return json.dumps(content)


def _all_as_text(runs: list[Log], groups: list[list[dict[str, Any]]], table: comparison.Comparison | None) -> str:
    """The table takes the place of its runs' summaries. Their alarms must still be seen."""
    parts = [str(table)] if table else []
    for log, group in zip(runs, groups, strict=True):
        if group or not (table and log.settings):
            parts.append(_as_text(log, group))
            continue
        alarms = [_paragraph(finding) for finding in findings(log) if finding.level == "alarm"]
        if alarms:
            parts.append("\n".join([f"{log.name} needs action", *alarms]))
    return "\n\n".join(parts)


def _as_text(log: Log, group: list[dict[str, Any]]) -> str:
    lines = [f"{log.name}: {log.summary()}", *_summary(log)]
    for name, task in log.tasks().items():
        lines += ["", f"Task {name}", *(line for line in _summary(task) if "grad_norm" not in line)]
    found = findings(log)
    for level, heading in _HEADINGS.items():
        if items := [_paragraph(finding) for finding in found if finding.level == level]:
            lines += ["", heading, *items]
    if log.not_understood():
        lines += ["", "Not understood, so no finding uses them", _not_understood(log)]
    if group:
        lines += ["", f"A group of step {group[0]['step']}", f"  prompt: {group[0]['prompt']!r}"]
        lines += [f"  gold: {group[0]['gold']!r}"] * (group[0]["gold"] is not None)
        lines += map(_answer, group)
    return "\n".join(lines)


def _summary(log: Log) -> list[str]:
    wanted = list(_SUMMARY)
    if not log.values("reward") and not log.values("teacher_kl"):
        wanted = ["loss", "accuracy", "drift/k2", "clip", *wanted]
    if not log.values("kl"):
        wanted[wanted.index("kl")] = "kl/sequence"
    lines, aside = [], []
    for metric in [name for name in wanted if log.values(name)] or log.names()[1:9]:
        points = log.points(metric)
        if not points:
            continue
        if metric == "eval/accuracy" and not log.accuracy_is_the_measure():
            aside.append(f"  {NOT_A_REWARD}: {_from_to(log, metric)}")
        else:
            lines.append(f"  {metric:15} {_from_to(log, metric)}{uncertainty(log.row(max(points)), metric)}")
    return lines + aside


def _from_to(log: Log, metric: str) -> str:
    """The first and the last evaluation, or the means of the first and the last twentieth of the steps."""
    values = log.values(metric)
    if len(values) == 1:
        return number(values[0])
    size = 1 if metric.startswith("eval/") else math.ceil(len(values) / 20)
    return " -> ".join(told_apart(fmean(values[:size]), fmean(values[-size:])))


def _not_understood(log: Log) -> str:
    """One that has grown fivefold comes first, with its values: the reader may know what it means."""
    grown, others = [], []
    for name in log.not_understood():
        values = log.values(name)
        if values and abs(values[-1]) > 5 * abs(values[0]):
            grown.append(f"{name} ({_from_to(log, name)})")
        else:
            others.append(name)
    names = grown + others
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f", and {len(names) - _MOST_NAMES} more that --json lists"
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _paragraph(finding: Finding) -> str:
    advice = "" if finding.advice == "Nothing." else f" {finding.advice}"
    text = f"{finding.evidence}{advice} (lessons/{finding.lesson})"
    return textwrap.fill(text, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)


def _answer(row: dict[str, Any]) -> str:
    def shown(value: float | None) -> str:
        return "none" if value is None else f"{value:+.2f}"

    parts = ", ".join(f"{name} {shown(value)}" for name, value in row["rewards"].items())
    figures = f"reward {shown(row['reward'])} ({parts}), advantage {shown(row.get('advantage'))}"
    return f"  {figures}{'' if row['finished'] else ', cut off'}: {row['completion']!r}"  # repr escapes control codes
