"""What a person sees while a run goes on: the bar, evaluations, a few answers, and warnings."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanorl.algorithms import load_algorithm
from nanorl.config import Config
from nanorl.console import say, speaks, warn
from nanorl.report.metrics import tied_groups
from nanorl.tasks.environment import Attempt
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
    def __init__(self, config: Config, step: int) -> None:
        self.config = config
        self.bar = tqdm(
            total=config.steps, initial=step, unit="step", leave=False, disable=config.quiet or not speaks()
        )
        self._compares = load_algorithm(config.algo).compares_in_group
        self._recent: deque[dict[str, Any]] = deque(maxlen=3)
        self._warned: set[str] = set()

    def step(self, row: dict[str, Any], attempts: Sequence[Attempt]) -> None:
        name = "reward" if "reward" in row else "loss"
        self.bar.set_postfix_str(f"{name} {row.get(name, math.nan):.3f}", refresh=False)
        with suppress(OSError):  # as in console.say
            self.bar.update()
        if row["updates_skipped"]:
            warn(
                f"step {row['step']}: skipped {row['updates_skipped']} update(s) whose loss or gradient was not finite."
            )
        if name != "reward":
            return
        self._recent.append(row)
        settled = len(self._recent) == min(3, self.config.steps)  # one small batch may just be unlucky

        def lately(name: str) -> float:
            return sum(each[name] for each in self._recent) / len(self._recent) if settled else 0.0

        if lately("truncated") > 0.5:
            limit = self.config.max_new_tokens
            self._once(
                "truncated",
                f"{lately('truncated'):.0%} of answers are cut off at {limit} tokens, and so give no answer. "
                "Unless they should learn to be brief, raise --max-new-tokens"
                + (" or --max-turns." if "tools/used" in row else "."),
            )
        solved = sum(bool(attempt.correct) for attempt in attempts) > len(attempts) / 2
        if self._compares and lately("tied_groups") >= 0.7 and not solved:
            self._once(
                "tied", f"{lately('tied_groups'):.0%} of groups are tied and carry no signal. {self.ties(attempts)}"
            )
        judged = [score for a in attempts if a.episode.finished and (score := a.rewards.get("model")) is not None]
        if lately("truncated") > 0.05 and judged and (mean := sum(judged) / len(judged)) < self.config.unfinished_score:
            self._once(
                "unfinished",
                f"the reward model gives finished answers {mean:.2f} on average, and cut-off ones get "
                f"{self.config.unfinished_score}, so never stopping pays. Lower --unfinished-score.",
            )
        if row["unscored"] == 1:
            self._once("unscored", "every reward returned None for every row, so nothing is learned. Check --reward.")

    def ties(self, attempts: Sequence[Attempt]) -> str:
        size = self.config.group_size
        tied = tied_groups(attempts, size)
        right = sum(all(attempt.correct for attempt in group) for group in tied)
        wrong = sum(all(attempt.correct == 0 for attempt in group) for group in tied)
        return (
            f"In the last step {len(tied)} of {len(attempts) // size} groups had equal scores: {wrong} all wrong and "
            f"{right} all right. A group teaches only when its answers differ in score. "
            "Try a larger --group-size, a stronger --model, easier problems, or a --reward with partial credit."
        )

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def evaluation(self, step: int, figures: dict[str, float], attempts: Sequence[Attempt], show_answers: bool) -> None:
        say(f"step {step}, held out: {describe(figures, 'eval/')}")
        if show_answers and not self.config.quiet and self.config.algo != "reward":
            for attempt in attempts[:: self.config.eval_samples][:6:2]:
                prompt = attempt.question.problem.prompt
                asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
                verdict = {None: "", 0.0: f"  (wrong: {attempt.question.problem.answer!r:.40})", 1.0: "  (right)"}
                say(f"  {_short(asked)!r} -> {_short(attempt.text)!r}{verdict[attempt.correct]}")

    def finish(self, out: Path) -> None:
        say(f"done. The curves are in {out / 'curves.png'}, and the model in {out / 'model'}")


def _short(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:100]} ... {text[-55:]}"
