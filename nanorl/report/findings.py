"""What a log shows. Each rule looks at the numbers, and yields a finding if it has one.

An alarm needs action. A note is worth knowing. A fine thing only looks alarming.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, get_args

from nanorl.report import glossary, learning_rules, machinery_rules, sample_rules
from nanorl.report.evidence import Finding, Findings, Level, Topic
from nanorl.report.logs import UNKNOWN_LIBRARY, Log

LEVELS = get_args(Level)
_LOOKS = 40  # how often a log is replayed up to an earlier step. An alarm that lies between two such steps is missed.
_RULES = (*learning_rules.RULES, *sample_rules.RULES, *machinery_rules.RULES)
# Among several tasks, these mean something only within one. A task that fails could hide behind the others.
_WITHIN_A_TASK = (sample_rules.ties, sample_rules.truncation, sample_rules.components)


def findings(log: Log) -> list[Finding]:
    tasks = log.tasks() if log.settings.get("tasks") else {}
    found = _found_by([rule for rule in _RULES if not (tasks and rule in _WITHIN_A_TASK)], log)
    for name, task in tasks.items():
        for finding in _found_by([learning_rules.progress, learning_rules.held_out, *_WITHIN_A_TASK], task):
            if finding.kind != "too_few_steps":
                found.append(replace(finding, evidence=f"Task {name}: {finding.evidence}", task=name))
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))


def _found_by(rules: list[Callable[[Log], Findings]], log: Log) -> list[Finding]:
    # The rules ask for the same metrics many times, so they get a copy that remembers them. Caching the copy's own
    # methods would make a reference cycle, and every replay of the log would then stay in a training run's memory.
    points, names = functools.cache(log.points), functools.cache(log.names)
    log = replace(log)
    log.points, log.names = points, names  # type: ignore[method-assign]
    found = []
    for rule in rules:
        for finding in rule(log):
            evidence = finding.evidence
            if log.source == UNKNOWN_LIBRARY and finding.kind != "too_few_steps":
                evidence += " This assumes that the log's names mean what they do in nanorl."
            advice = glossary.in_their_words(finding.advice, log.source)
            found.append(replace(finding, evidence=evidence, advice=advice))
    return found


class Dated(NamedTuple):
    finding: Finding  # as the log up to `step` gives it
    step: int
    holds: bool  # at the end of the log


def with_steps(log: Log) -> list[Dated]:
    """Each alarm at the step where it last arose, even if it has passed, and the other findings at the last step."""

    @functools.cache
    def alarms_up_to(count: int) -> dict[Topic, Finding]:
        found = findings(replace(log, steps=log.steps[:count]))
        return {finding.topic: finding for finding in found if finding.level == "alarm"}

    def dated(key: Topic, between: range) -> Dated:
        count = between[bisect.bisect_left(between, True, key=lambda count: key in alarms_up_to(count))]
        return Dated(alarms_up_to(count)[key], log.steps[count - 1]["step"], key in alarms_up_to(len(log.steps)))

    counts = [*range(0, len(log.steps), math.ceil(len(log.steps) / _LOOKS) or 1), len(log.steps)]
    arose: dict[Topic, range] = {}  # between two looks
    for earlier, count in itertools.pairwise(counts):
        arose |= {key: range(earlier + 1, count + 1) for key in alarms_up_to(count) if key not in alarms_up_to(earlier)}
    alarms = sorted(itertools.starmap(dated, arose.items()), key=lambda alarm: (not alarm.holds, alarm.step))
    others = [finding for finding in findings(log) if finding.level != "alarm" and log.steps]
    return alarms + [Dated(finding, log.steps[-1]["step"], True) for finding in others]
