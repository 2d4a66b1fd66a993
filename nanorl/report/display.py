"""What a person sees while a run goes on: the bar, evaluations, a few answers, and warnings."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanorl.collect import Attempt
from nanorl.loop import Update
from nanorl.report import logs
from nanorl.report.findings import findings
from nanorl.report.metrics import tied_groups
from nanorl.run.config import Config
from nanorl.support.console import in_notebook, printable, say, speaks, warn
from nanorl.tools.functions import Call


def sample_rows(attempts: Sequence[Attempt], step: int, split: str) -> list[dict[str, Any]]:
    """Lines for samples.jsonl."""
    return [
        {
            "step": step,
            "split": split,
            "group": attempt.episode.group,
            "prompt": attempt.question.problem.prompt,
            "completion": attempt.text,
            "finished": attempt.episode.finished,
            "gold": attempt.question.problem.answer,
            "reward": attempt.score,
            "rewards": attempt.rewards,
            **({"calls": [_call_row(call) for call in attempt.calls]} if attempt.calls else {}),
            **({"extras": attempt.extras} if attempt.extras else {}),
        }
        for attempt in attempts
    ]


def group_rows(group: Sequence[Attempt], step: int, epochs: list[list[Update]]) -> list[dict[str, Any]]:
    """Those for a training group, with each answer's mean advantage. A group that was dropped has none."""
    advantages: list[float | None] = [None] * len(group)
    for update in epochs[0] if epochs else []:
        rows = update.batch[update.batch.group == group[0].episode.group]
        if rows:
            advantages = ((rows.advantage * rows.mask).sum(-1) / rows.mask.sum(-1).clamp(min=1)).tolist()
    return [row | {"advantage": x} for row, x in zip(sample_rows(group, step, "train"), advantages, strict=True)]


def _call_row(call: Call) -> dict[str, Any]:
    return {name: getattr(call, name) for name in ("turn", "name", "arguments", "result", "failed")}


def describe(figures: dict[str, float], prefix: str = "") -> str:
    """The main figures of an evaluation in one line."""
    forms = {
        "accuracy": ".1%",
        "greedy_accuracy": ".1%",
        "longer_accuracy": ".1%",
        "reward": ".3f",
        "loss": ".3f",
        "length": ".1f",
        "truncated": ".0%",
        "tools/used": ".0%",
    }
    words = {"longer_accuracy": "picking the longer", "tools/used": "used a tool"}
    parts = [
        f"{words.get(name, name.replace('_', ' '))} {figures[prefix + name]:{form}}"
        for name, form in forms.items()
        if prefix + name in figures
    ]
    if figures.get(prefix + "accuracy/se"):  # if all are right or all wrong, an interval of no width would mislead
        mean, error = figures[prefix + "accuracy"], 1.96 * figures[prefix + "accuracy/se"]
        parts[0] += f" (95%: {max(mean - error, 0):.1%} to {min(mean + error, 1):.1%})"
    return ", ".join(parts)


class Display:
    def __init__(self, config: Config, step: int, out: Path) -> None:
        self.config = config
        # A notebook shows each stream in its own box. There the bar shares ours, or every message would freeze it.
        stream = sys.stdout if in_notebook() else sys.stderr
        hidden = config.quiet or not speaks()
        self.bar = tqdm(total=config.steps, initial=step, unit="step", leave=False, file=stream, disable=hidden)
        self._log = logs.read(out) if speaks() else logs.Log("", [])
        self._attempts: Sequence[Attempt] = []  # of the last step
        self._warned = {"skipped_steps"}  # each of those is reported as it happens

    def step(self, row: dict[str, Any], attempts: Sequence[Attempt]) -> None:
        name, self._attempts = "reward" if "reward" in row else "loss", attempts
        self.bar.set_postfix_str(f"{name} {row.get(name, math.nan):.3f}", refresh=False)
        with suppress(OSError):  # as in console.say
            self.bar.update()
        if row["updates_skipped"]:
            warn(
                f"step {row['step']}: skipped {row['updates_skipped']} update(s) whose loss or gradient was not finite."
            )
        scores = [attempt.rewards.get("model") for attempt in attempts if attempt.episode.finished]
        judged = [score for score in scores if score is not None]
        mean = sum(judged) / len(judged) if judged else math.inf
        if mean < self.config.unfinished_score and row["truncated"] > 0.05:
            self._once(
                "unfinished",
                f"the reward model gives finished answers {mean:.2f} on average, and cut-off ones get "
                f"{self.config.unfinished_score}, so never stopping pays. Lower --unfinished-score.",
            )

    def raise_alarms(self, row: dict[str, Any]) -> None:
        """Those of `nanorl report`, each once. The rules read the whole log, so a long run asks them less often."""
        self._log.steps.append(row)
        if row["step"] % (1 + row["step"] // 50) == 0 or "eval/problems" in row:
            for alarm in (finding for finding in findings(self._log) if finding.level == "alarm"):
                detail = f" {self.ties()}" if alarm.kind == "tied_groups" and self._attempts else ""
                self._once(alarm.kind, f"step {row['step']}: {alarm.evidence}{detail} {alarm.advice}")

    def ties(self) -> str:
        size = self.config.group_size
        tied = tied_groups(self._attempts, size)
        right = sum(all(attempt.correct for attempt in group) for group in tied)
        wrong = sum(all(attempt.correct == 0 for attempt in group) for group in tied)
        return (
            f"In the last step {len(tied)} of {len(self._attempts) // size} groups had equal scores: {wrong} all wrong "
            f"and {right} all right."
        )

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(printable(message))

    def evaluation(self, step: int, figures: dict[str, float], attempts: Sequence[Attempt], show_answers: bool) -> None:
        say(f"step {step}, held out: {describe(figures, 'eval/')}")
        if show_answers and not self.config.quiet:
            for attempt in attempts[:: self.config.eval_samples][:6:2]:
                prompt = attempt.question.problem.prompt
                asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
                verdict = {None: "", 0.0: f"  (wrong: {attempt.question.problem.answer!r:.40})", 1.0: "  (right)"}
                say(f"  {_short(asked)!r} -> {_short(attempt.text)!r}{verdict[attempt.correct]}")

    def finish(self, out: Path) -> None:
        say(f"done. The curves are in {out / 'curves.png'}, and the model in {out / 'model'}")


def _short(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:100]} ... {text[-55:]}"
