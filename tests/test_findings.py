"""A finding states what was measured in the steps that it names, and a run that learns well raises no alarm.

learning_well.json holds the first steps of real runs of the built-in tasks, to three digits. `word-problems` is with
SmolLM2-135M-Instruct, and `calculator` with --steps 10 --eval-problems 32 --eval-every 5.
"""

import gc
import json
import random
import re
from dataclasses import replace
from statistics import fmean

import pytest

from nanorl.report.findings import findings, with_steps
from nanorl.report.logs import Log
from tests.support import CASES

RECORDED = json.loads((CASES / "logs" / "learning_well.json").read_text(encoding="utf-8"))


def recorded(name):
    columns = RECORDED[name]["metrics"]
    rows = [
        {"step": step} | {metric: x for metric, x in zip(columns, values, strict=True) if x is not None}
        for step, values in enumerate(zip(*columns.values(), strict=True))
    ]
    return Log(name, rows, settings=RECORDED[name]["settings"])


def made_up(row, steps=60):
    rows = [{"step": n} | row(n) for n in range(1, steps + 1)]
    return Log("", rows, settings={"algo": "grpo", "reward": [], "steps": 1000})


def by_kind(log):
    return {finding.kind: finding for finding in findings(log)}


def mean_over(log, metric, first, last):
    return fmean(x for step, x in log.points(metric).items() if int(first) <= step <= int(last))


@pytest.mark.parametrize("name", RECORDED)
def test_a_built_in_task_that_learns_well_raises_no_alarm_at_any_step(name):
    log = recorded(name)
    assert fmean(log.values("reward")[-5:]) > fmean(log.values("reward")[:5]) + 0.1
    for count in range(len(log.steps)):
        found = findings(replace(log, steps=log.steps[: count + 1]))
        assert [finding.evidence for finding in found if finding.level == "alarm"] == []


@pytest.mark.parametrize(("metric", "kind"), [("truncated", "truncation"), ("tied_groups", "tied_groups")])
@pytest.mark.parametrize(("share", "step"), [(0.8, 20), (1.0, 3)])
def test_a_bad_start_becomes_an_alarm_if_it_lasts(metric, kind, share, step):
    log = made_up(lambda n: {"reward": 0.05, "rewards/answer": 0.05, metric: share}, steps=30)
    assert [(dated.finding.kind, dated.step) for dated in with_steps(log) if dated.finding.level == "alarm"] == [
        (kind, step)
    ]


def test_a_trend_is_a_whole_sentence_with_its_steps():
    log = recorded("calculator")
    pattern = r"The mean length, in tokens, grew from (\S+) \(steps (1)-(2)\) to (\S+) \(steps (9)-(10)\)\."
    found = re.fullmatch(pattern, by_kind(log)["length_growth"].evidence).groups()
    for figure, first, last in (found[:3], found[3:]):
        assert float(figure) == pytest.approx(mean_over(log, "length", first, last), abs=0.005)


def test_no_replay_of_a_log_stays_in_memory():
    def logs_alive():
        return sum(type(each) is Log for each in gc.get_objects())

    log = recorded("addition")
    gc.disable()  # a training run may go on for hours between two full collections
    try:
        before = logs_alive()
        with_steps(log)
        assert logs_alive() == before
    finally:
        gc.enable()


def test_each_dated_finding_has_the_figures_of_its_step():
    log = recorded("addition")
    broken = replace(log, steps=[row | {"kl": row["step"] / 100} for row in log.steps])
    dated = {each.finding.kind: each for each in with_steps(broken)}
    assert dated["kl_blow_up"].step == 102 and "1.02 nats a token in step 102" in dated["kl_blow_up"].finding.evidence
    for finding, step, _ in dated.values():
        assert finding in findings(replace(broken, steps=broken.steps[: step + 1]))
    first, last, share = re.match(r"In steps (\d+)-(\d+), (\d+)%", dated["tied_groups"].finding.evidence).groups()
    assert int(last) == dated["tied_groups"].step and int(share) == round(
        100 * mean_over(log, "tied_groups", first, last)
    )


def test_a_gain_that_the_noise_hides_is_no_alarm_and_is_not_denied():
    def row(n, noise):
        reward = 0.3 + draw.gauss(0, noise)
        return {"reward": reward, "rewards/answer": reward, "reward/std": 0.45, "entropy": 1 / n**2}

    draw = random.Random(0)
    noisy, precise = by_kind(made_up(lambda n: row(n, 0.2))), by_kind(made_up(lambda n: row(n, 0.005)))
    assert {finding.level for finding in noisy.values()} == {"note"}
    assert "neither shown nor ruled out" in noisy["reward_flat"].evidence
    for kind in ("reward_flat", "entropy_collapse"):
        assert precise[kind].level == "alarm" and "could hide a gain of 0.0" in precise[kind].evidence
    for finding in (*noisy.values(), *precise.values()):
        assert not re.search("stopped|did not|No learning", finding.evidence + finding.advice)


def test_an_old_evaluation_is_not_passed_off_as_a_new_one():
    log = made_up(lambda n: {"reward": 0.2, "tied_groups": 1.0} | ({"eval/accuracy": 0.2} if n == 1 else {}))
    assert "20% of evaluation answers are right in step 1." in by_kind(log)["tied_groups"].evidence


def test_large_rewards_get_enough_digits_to_show_their_change():
    evidence = by_kind(made_up(lambda n: {"reward": 1000 + 0.3 * (n > 30)}))["reward_rose"].evidence
    assert "from 1,000.0 (steps 1-12) to 1,000.3 (steps 49-60)" in evidence


def test_two_stuck_rewards_are_two_dated_alarms():
    log = made_up(lambda n: {"reward": 0, "rewards/a": 0, "rewards/b": 0}, steps=8)
    assert [each.finding.subject for each in with_steps(log) if each.finding.level == "alarm"] == [
        "rewards/a",
        "rewards/b",
    ]


def test_the_log_ratio_of_pairs_is_not_taken_for_a_kl():
    assert "kl_blow_up" in by_kind(made_up(lambda n: {"kl": 5.0}))
    assert "kl_blow_up" not in by_kind(made_up(lambda n: {"kl": 5.0, "eval/longer_accuracy": 0.5}))
