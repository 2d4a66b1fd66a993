"""Show how a student's trainer is doing. It watches the calls to the task, so their code needs no logging."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lessons import lab
from lessons.own_trainer.tasks import Task
from lessons.worlds import Puzzles
from nanorl.support.console import printable

REPORTS = 12  # in a run that samples one batch in each step
BAR = 40  # characters, for a reward of 1


class Scored(NamedTuple):
    prompt: list[int]
    completion: list[int]
    reward: float


class Progress:
    def __init__(self, task: Task, world: Puzzles, steps: int, figure: Path) -> None:
        self.task = replace(task, prompts=self._prompts, reward=self._reward)  # give this one to the trainer
        self._watched, self._tokenizer, self._figure = task, world.tokenizer, figure
        self._questions = {tuple(question.prompt): question.text for question in world.train}
        self._batches_per_report = max(1, steps // REPORTS)
        self._batches = 0
        self._unreported: list[Scored] = []
        self._rows: lab.Rows = []

    def _prompts(self) -> list[list[int]]:
        if self._batches % self._batches_per_report == 0:
            self._report()
        self._batches += 1
        return self._watched.prompts()

    def _reward(self, prompt: list[int], completion: list[int]) -> float:
        reward = self._watched.reward(prompt, completion)
        self._unreported.append(Scored(prompt, list(completion), reward))
        return reward

    def finish(self) -> None:
        self._report()
        if self._rows:
            print(f"The curves are in {self._figure}")

    def _report(self) -> None:
        """The means since the last report, and one completion. Read downwards, the bars are the learning curve."""
        scored, self._unreported = self._unreported, []
        if not scored:
            return
        reward = fmean(each.reward for each in scored)
        length = fmean(len(each.completion) for each in scored)
        self._rows.append({"batch": self._batches, "reward": reward, "length": length})
        bar = ("#" * round(BAR * reward)).ljust(BAR, ".")
        print(f"batch {self._batches:3}  {bar}  reward {reward:.2f}  length {length:.1f}")
        last = scored[-1]
        completion = " ".join(self._tokenizer.text(last.completion).split())
        print(printable(f"           {self._questions[tuple(last.prompt)]} {completion}"), flush=True)
        self._draw()

    def _draw(self) -> None:
        rewards, lengths = lab.panels(("Reward", "batch", "share of right answers"), ("Length", "batch", "tokens"))
        lab.plot(rewards, self._rows, "reward", "", x="batch")
        lab.plot(lengths, self._rows, "length", "", x="batch", color="C1")
        rewards.set_ylim(0, 1.02)
        lengths.set_ylim(bottom=0)
        lab.save(rewards, self._figure)
