"""What the rules share: a finding, and telling a trend from noise.

A finding states only what was measured, and names the steps in which it was. A change within the noise is unproven,
which is not the same as absent.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from nanorl.report.logs import Log

FEWEST_STEPS = 6  # for a trend
Level = Literal["alarm", "note", "fine"]
Topic = tuple[str, str, str]  # two findings with the same are about the same thing


@dataclass(frozen=True)
class Finding:
    kind: str
    level: Level
    evidence: str
    advice: str
    lesson: str  # its folder under lessons/
    subject: str = ""  # the reward that it is about, where a kind can be found for several
    task: str = ""  # the one that it is about, if the run has several

    @property
    def topic(self) -> Topic:
        return self.kind, self.subject, self.task


Findings = Iterator[Finding]


class Trend(NamedTuple):
    early: float  # the mean of the first fifth
    late: float  # and of the last
    error: float  # the standard error of their difference
    steps: list[int]

    @property
    def rose(self) -> bool:
        return self.late - self.early > 3 * self.error + 1e-9

    @property
    def fell(self) -> bool:
        return self.early - self.late > 3 * self.error + 1e-9

    def __str__(self) -> str:
        size, (early, late) = fifth(self.steps), told_apart(self.early, self.late)
        return f"from {early} ({span(self.steps[:size])}) to {late} ({span(self.steps[-size:])})"

    def verdict(self) -> str:
        margin = f"the noise ({number(3 * self.error)}, three standard errors)"
        if self.rose or self.fell:
            return f"That change is larger than {margin}."
        return f"A change within {margin} can be neither shown nor ruled out."


def noise(values: Sequence[float]) -> float:
    """One value's standard deviation, from the differences between neighbours, which a slow trend hardly touches."""
    return math.sqrt(fmean((b - a) * (b - a) for a, b in itertools.pairwise(values)) / 2)


def fifth(values: Sequence[float]) -> int:
    return max(2, len(values) // 5)


def trend(points: Mapping[int, float]) -> Trend | None:
    if len(points) < FEWEST_STEPS:
        return None
    values = list(points.values())
    size = fifth(values)
    return Trend(fmean(values[:size]), fmean(values[-size:]), noise(values) * math.sqrt(2 / size), list(points))


def recent(log: Log, metric: str) -> dict[int, float]:
    """The last tenth of the steps, and at least three."""
    points = list(log.points(metric).items())
    return dict(points[-max(3, len(points) // 10) :])


def lately(log: Log, metric: str) -> float | None:
    values = recent(log, metric).values()
    return fmean(values) if values else None


def span(steps: Collection[int]) -> str:
    return f"steps {min(steps)}-{max(steps)}" if len(steps) > 1 else f"step {min(steps)}"


def when(log: Log, *metrics: str) -> str:
    """The steps that `lately` averages, for the first of these metrics that is logged."""
    return span(next(filter(None, (recent(log, metric) for metric in metrics))))


def if_settled(log: Log, metric: str, steps: int = 3) -> Level:
    """One small batch may just be unlucky."""
    return "alarm" if len(log.values(metric)) >= min(steps, log.settings.get("steps", 1)) else "note"


def share_tied(log: Log) -> float | None:
    """Of the groups, lately. A log that does not count them may still show that all scores are equal."""
    highest = lately(log, "reward/max")
    if log.values("tied_groups"):
        return lately(log, "tied_groups")
    if lately(log, "reward/std") == 0 or (highest is not None and highest == lately(log, "reward/min")):
        return 1.0
    return None


class Success(NamedTuple):
    share: float
    words: str  # how the log shows it, with any guess that this takes


def success(log: Log) -> Success | None:
    """How much of the task is solved. A reward's name says nothing of its range, so no name is taken as a sign."""
    for metric, known in log.rewards().items():
        share = lately(log, metric)
        if known and known[0] == "answer" and known[1] > 0 and share is not None:
            return Success(share, f"{share:.0%} of answers are right in {when(log, metric)}")
    lows, highs, mean = log.values("reward/min"), log.values("reward/max"), lately(log, "reward")
    if lows and highs and mean is not None:
        low, high = min(0.0, *lows), max(1.0, *highs)
        scale = f"a scale that this report guesses to be {low:g} to {high:g}"
        words = f"the mean score is {number(mean)} in {when(log, 'reward')}, on {scale}"
        return Success((mean - low) / (high - low), words)
    share = log.last("eval/accuracy")
    if share is not None and log.accuracy_is_the_measure():
        return Success(share, f"{share:.0%} of evaluation answers are right in step {max(log.points('eval/accuracy'))}")
    return None


def number(value: float) -> str:
    return (
        f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.2f}" if 0.1 <= abs(value) < 100 else f"{value:.2g}"
    )


def told_apart(first: float, second: float) -> tuple[str, str]:
    """With more digits, if they would look the same without."""
    longer = ((f"{first:,.{places}f}", f"{second:,.{places}f}") for places in range(1, 5))
    usual = number(first), number(second)
    return next((texts for texts in (usual, *longer) if texts[0] != texts[1]), usual)
