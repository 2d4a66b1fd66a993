"""What a person sees while a run goes on: the bar, evaluations, a few answers, and warnings."""

import importlib
import itertools
import math
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanorl.loop import Trainer, Update
from nanorl.pretrained.chat import as_messages
from nanorl.report import logs, page
from nanorl.report.findings import findings
from nanorl.report.headline import NOT_A_REWARD, check_is_a_reward, uncertainty
from nanorl.report.machinery_rules import only_overflowed
from nanorl.report.metrics import tied_groups
from nanorl.rollouts import Episode
from nanorl.run.config import Config, configs_of_tasks
from nanorl.support.console import in_notebook, printable, say, speaks, warn
from nanorl.tasks.evaluation import by_problem
from nanorl.tasks.scoring import last_turn

# The figures on an evaluation's line, with their words and formats. The first that is there is the headline.
_FIGURES = {
    "accuracy": ("accuracy", ".1%"),
    "greedy_accuracy": ("greedy accuracy", ".1%"),
    "longer_accuracy": ("picking the longer", ".1%"),
    "reward": ("reward", ".3f"),
    "loss": ("loss", ".3f"),
    "teacher_kl": ("KL to the teacher", ".3f"),
    "turns": ("turns", ".1f"),
    "length": ("length", ".1f"),
    "truncated": ("truncated", ".0%"),
    "tools/used": ("used a tool", ".0%"),
}


def turn_by_turn(episode: Episode) -> str:
    """An episode of a game."""
    log = episode.log
    lines = [f"seed {log['seed']}"]
    lines += [f"  environment: {message['content']}" for message in as_messages(log["prompt"])]
    for turn in log["turns"]:
        reward = f"  (reward {turn['reward']:g})" if turn["reward"] else ""
        lines += [f"  model:       {turn['action']}", f"  environment: {turn['observation']}{reward}"]
    if episode.acted[-1] and len(episode.completion) - 1 not in episode.turn_rewards:  # its turn never ended
        lines.append(f"  model:       {last_turn(log)}")
    lines.append(f"  {'finished' if episode.finished else 'cut off'}, with a score of {episode.reward:g}")
    return printable("\n".join(line.replace("\n", "\n" + 15 * " ") for line in lines))


def describe(figures: dict[str, float], prefix: str = "", by_check: bool = True) -> str:
    """The main figures of an evaluation in one line. `by_check` says whether the answer check is a reward."""
    ranks_pairs = prefix + "longer_accuracy" in figures  # then accuracy is not the answer check
    parts: list[str] = []
    aside = ""
    for name, (words, form) in _FIGURES.items():
        if prefix + name not in figures:
            continue
        value = format(figures[prefix + name], form)
        if by_check or ranks_pairs or not name.endswith("accuracy"):
            parts.append(f"{words} {value}" + ("" if parts else uncertainty(figures, prefix + name)))
        elif name == "accuracy":
            aside = f"; {NOT_A_REWARD} {value}"
        else:
            aside += f", greedy {value}"
    return ", ".join(parts) + aside


def describe_size(episodes: Sequence[Episode]) -> str:
    """Such as "4 problems with 8 samples each"."""
    samples = [len(problem) for problem in by_problem(episodes)]
    problems = "1 problem" if len(samples) == 1 else f"{len(samples)} problems"
    if max(samples) == 1:
        return problems
    if min(samples) < max(samples):
        return f"{problems} with {min(samples)} to {max(samples)} samples each"
    return f"{problems} with {samples[0]} samples each"


class Display:
    def __init__(self, config: Config, step: int, out: Path, overlap: int) -> None:
        """`overlap` counts the evaluated problems that are also trained on."""
        self.config = config
        self._evaluated = f"evaluation ({overlap:,} also in training)" if overlap else "held out"
        # A notebook shows each stream in its own box. There the bar shares ours, or every message would freeze it.
        stream = sys.stdout if in_notebook() else sys.stderr
        hidden = config.quiet or not speaks()
        self.bar = tqdm(total=config.steps, initial=step, unit="step", leave=False, file=stream, disable=hidden)
        self._log = logs.read(out) if speaks() else logs.Log("", [])
        self._checked = {name: check_is_a_reward(task.reward) for name, task in configs_of_tasks(config).items()}
        self._by_check = all(self._checked.values())
        self._episodes: Sequence[Episode] = []  # of the last step
        self._warned = {"skipped_steps"}  # each of those is reported as it happens

    def step(
        self, row: dict[str, Any], episodes: Sequence[Episode], epochs: list[list[Update]], trainer: Trainer
    ) -> None:
        self._episodes = episodes
        _warn_of_skipped_critic_updates(row["step"], epochs, trainer)
        name = next((name for name in ("teacher_kl", "reward") if name in row), "loss")
        self.bar.set_postfix_str(f"{name} {row.get(name, math.nan):.3f}", refresh=False)
        with suppress(OSError):  # as in console.say
            self.bar.update()
        if only_overflowed(row):
            scale = row["loss_scale"]
            say(f"step {row['step']}: float16 overflowed, so an update was skipped. The loss scale is now {scale:g}.")
        elif row["updates_skipped"]:
            warn(
                f"step {row['step']}: skipped {row['updates_skipped']} update(s) whose loss or gradient was not finite."
            )

    def raise_alarms(self, row: dict[str, Any]) -> None:
        """Those of `nanorl report`, each once. The rules read the whole log, so a long run asks them less often."""
        if self._log.steps and self._log.steps[-1]["step"] == row["step"]:  # it has now been evaluated
            self._log.steps.pop()
        self._log.steps.append(row)
        if row["step"] % (1 + row["step"] // 50) == 0 or "eval/problems" in row:
            for alarm in (finding for finding in findings(self._log) if finding.level == "alarm"):
                detail = f" {self.ties()}" if alarm.kind == "tied_groups" and self._episodes and not alarm.task else ""
                self._once(alarm.kind + alarm.task, f"step {row['step']}: {alarm.evidence}{detail} {alarm.advice}")

    def all_right(self) -> bool:
        """Whether the last step's answers are known to be right, by the user's own measure."""
        return self._by_check and all(episode.log.get("correct") for episode in self._episodes)

    def ties(self) -> str:
        size = self.config.group_size
        tied = tied_groups(self._episodes, size)
        said = f"In the last step {len(tied)} of {len(self._episodes) // size} groups had equal scores"
        right = sum(all(episode.log.get("correct") for episode in group) for group in tied)
        wrong = sum(all(episode.log.get("correct") == 0 for episode in group) for group in tied)
        verdicts = f"{wrong} all wrong and {right} all right"
        if self._by_check and any(episode.log.get("correct") is not None for episode in self._episodes):
            return f"{said}: {verdicts}."
        scores = Counter(group[0].log["reward"] for group in tied if group[0].log["reward"] is not None)
        for score, count in scores.most_common(2):
            said += f", {count} with a reward of {score:g}"
        return f"{said}. The {NOT_A_REWARD} finds {verdicts}." if right or wrong else f"{said}."

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def evaluation(self, step: int, figures: dict[str, float], episodes: Sequence[Episode], show_answers: bool) -> None:
        say(f"step {step}, {self._evaluated}: {describe(figures, 'eval/', self._by_check)}")
        for name, own in itertools.groupby(episodes, lambda episode: episode.log.get("task", "")):
            by_check = self._checked.get(name, self._by_check)
            if name:
                say(f"  {name}: {describe(figures, f'eval/tasks/{name}/', by_check)}")
            if show_answers:
                self._show_answers(list(own), by_check, indent="    " if name else "  ")

    def _show_answers(self, episodes: Sequence[Episode], by_check: bool, indent: str) -> None:
        problems, rows = by_problem(episodes), len({episode.group for episode in episodes})
        if len(problems) < rows:
            say(f"{indent}some of the {rows} rows repeat, so that is {describe_size(episodes)}")
        if not self.config.quiet:
            for episode, *_ in problems[:6:2]:
                asked = as_messages(episode.log["prompt"])[-1]["content"]
                say(f"{indent}{_short(asked)!r} -> {_short(episode.log['completion'])!r}{_mark(episode, by_check)}")

    def finish(self, out: Path, best_step: int | None = None) -> None:
        if best_step is not None:
            best = out / "checkpoints" / "best"
            say(f"the best evaluation score was at step {best_step}. Those weights are in {best}")
        if self.config.lora_rank:
            say(f"the adapter alone is in {out / 'adapter'}")
        say(f"to read the rollouts token by token, open {out / 'report.html'} in a browser")
        if in_notebook() and speaks() and not self.config.quiet:
            importlib.import_module("IPython.display").display(page.Page([self._log]))
        rounded = "" if self.config.export_dtype == "float32" else f", rounded to {self.config.export_dtype}"
        say(f"done. The curves are in {out / 'curves.png'}, and the model in {out / 'model'}{rounded}")


def _warn_of_skipped_critic_updates(step: int, epochs: list[list[Update]], trainer: Trainer) -> None:
    skipped = [update for epoch in epochs for update in epoch if not math.isfinite(update.value_grad_norm or 0.0)]
    scale = trainer.critic.loss_scale if trainer.critic else None
    if skipped and scale and scale.value > 1 and all(math.isfinite(u.value_loss or 0.0) for u in skipped):
        say(f"step {step}: float16 overflowed in the critic, whose loss scale is now {scale.value:g}.")
    elif skipped:
        warn(f"step {step}: the critic skipped {len(skipped)} update(s) that were not finite.")


def _mark(episode: Episode, by_check: bool) -> str:
    if by_check and episode.log.get("correct") is not None:
        return "  (right)" if episode.log.get("correct") else f"  (wrong: {episode.log['gold']!r:.40})"
    return "" if episode.log["reward"] is None else f"  (reward {episode.reward:.3g})"


def _short(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:100]} ... {text[-55:]}"
