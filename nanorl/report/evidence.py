"""What the rules share: a finding, and telling a trend from noise."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from nanorl.report.logs import Log

FEWEST_STEPS = 6  # for a trend
Level = Literal["alarm", "note", "fine"]


@dataclass(frozen=True)
class Finding:
    kind: str
    level: Level
    evidence: str
    advice: str
    lesson: str  # its folder under lessons/


Findings = Iterator[Finding]


class Trend(NamedTuple):
    early: float  # the mean of the first fifth
    late: float  # and of the last
    error: float  # the standard error of their difference

    @property
    def rose(self) -> bool:
        return self.late - self.early > 3 * self.error + 1e-9

    @property
    def fell(self) -> bool:
        return self.early - self.late > 3 * self.error + 1e-9

    def __str__(self) -> str:
        return f"from {number(self.early)} in the first fifth to {number(self.late)} in the last"


def noise(values: Sequence[float]) -> float:
    """One value's standard deviation, from the differences between neighbours, which a slow trend hardly touches."""
    return math.sqrt(fmean((b - a) * (b - a) for a, b in itertools.pairwise(values)) / 2)


def fifth(values: Sequence[float]) -> int:
    return max(2, len(values) // 5)


def trend(values: Sequence[float]) -> Trend | None:
    if len(values) < FEWEST_STEPS:
        return None
    size = fifth(values)
    return Trend(fmean(values[:size]), fmean(values[-size:]), noise(values) * math.sqrt(2 / size))


def lately(log: Log, metric: str) -> float | None:
    """The mean of the last tenth of the steps, and of at least three."""
    values = log.values(metric)
    return fmean(values[-max(3, len(values) // 10) :]) if values else None


def if_settled(log: Log, metric: str) -> Level:
    """One small batch may just be unlucky."""
    return "alarm" if len(log.values(metric)) >= min(3, log.settings.get("steps", 1)) else "note"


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
            return Success(share, f"{share:.0%} of answers are right")
    lows, highs, mean = log.values("reward/min"), log.values("reward/max"), lately(log, "reward")
    if lows and highs and mean is not None:
        low, high = min(0.0, *lows), max(1.0, *highs)
        words = f"the mean score is {number(mean)}, on a scale that this report guesses to be {low:g} to {high:g}"
        return Success((mean - low) / (high - low), words)
    share = log.last("eval/accuracy")
    if share is not None and log.accuracy_is_the_measure():
        return Success(share, f"{share:.0%} of evaluation answers are right")
    return None


def number(value: float) -> str:
    return (
        f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.2f}" if 0.1 <= abs(value) < 100 else f"{value:.2g}"
    )
