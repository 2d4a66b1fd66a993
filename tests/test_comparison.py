"""Comparing runs over seeds: how they are grouped, what is claimed, and how often that is wrong."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nanorl
from nanorl import UserError
from nanorl.losses.grpo import GRPO
from nanorl.report.comparison import Result, judge
from nanorl.report.intervals import mean_of
from nanorl.run.cli import main
from tests.support import EXAMPLES, ROOT, train, write_rows

PROMPTS = [f"{n}=" for n in range(40)]


@pytest.fixture
def simulated(tmp_path):
    """Makes the folder of a run that ended with this score."""

    def simulated(score, seed, step=10, metric="eval/accuracy", **settings):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        config = json.loads((ROOT / "tests/fixtures/format-1/config.json").read_bytes())
        config["settings"] |= {"steps": 10, "seed": seed} | settings
        write_rows(folder / "config.json", [config])
        write_rows(folder / "metrics.jsonl", [{"step": step, metric: score}])
        return folder

    return simulated


@pytest.fixture
def compared(simulated):
    """Each argument lists one learning rate's scores, or maps its seeds to them."""

    def compared(*scores_of_settings):
        runs = []
        for lr, scores in enumerate(scores_of_settings):
            by_seed = scores.items() if isinstance(scores, dict) else enumerate(scores)
            runs += [simulated(score, seed, lr=lr) for seed, score in by_seed]
        return nanorl.compare(runs).results

    return compared


@pytest.mark.parametrize("degrees, t", [(1, 12.706), (2, 4.303), (4, 2.776), (9, 2.262), (30, 2.042), (1000, 1.962)])
def test_students_t_is_that_of_the_tables(degrees, t):
    values = np.zeros(degrees + 1)
    values[0] = degrees + 1  # their mean is 1, and so is its standard error
    assert mean_of(list(values)).interval == pytest.approx((1 - t, 1 + t), abs=1e-3)
    assert mean_of(list(values - 1 - t)).p_value == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize("settings, seeds, paired", [(2, 3, True), (2, 5, True), (4, 3, True), (2, 5, False)])
def test_with_no_true_difference_about_one_table_in_twenty_claims_one(settings, seeds, paired):
    """A seed's luck is partly shared between the settings, and the score is a count of 256 held-out problems."""
    random, claims = np.random.default_rng(0), []
    for _ in range(2000):
        luck = random.normal(0, 0.05, seeds if paired else (settings, seeds)) + random.normal(
            0, 0.02, (settings, seeds)
        )
        scores = random.binomial(256, 0.6 + luck) / 256
        rows = []
        for place, row in enumerate(scores):
            by_seed = dict(enumerate(row, 0 if paired else 10 * place))
            rows.append((Result(label="", runs=[], seeds=seeds, metric=""), by_seed))
        judge(rows)
        claims.append(any(result.differs for result, _ in rows))
    print(f"{np.mean(claims):.1%}")
    assert 0.033 < np.mean(claims) < 0.065


def test_pairing_finds_a_small_steady_gain_that_the_seeds_would_hide(compared):
    baseline, better = [0.5, 0.7, 0.6], [0.53, 0.72, 0.64]
    first, second = compared(baseline, better)
    assert (first.mean, first.difference, first.interval) == (pytest.approx(0.6), None, None)
    assert first.mean_interval == pytest.approx((0.3516, 0.8484), abs=1e-4)
    assert (second.difference, *second.interval) == pytest.approx((0.03, 0.00516, 0.05484), abs=1e-5)
    assert second.verdict == "higher, beyond the noise" and compared(better, baseline)[1].verdict.startswith("lower")
    assert compared(baseline, dict(enumerate(better, 10)))[1].verdict == "within the noise (seeds not paired)"
    assert compared(baseline, better, baseline)[1].verdict == "may be chance, among 2 comparisons"
    assert compared([*baseline, 0.0], better)[1].verdict == "higher, beyond the noise (on 3 shared seeds)"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first_seed", [0, 10], ids=["paired", "not paired"])
def test_seeds_that_all_score_alike_get_plain_figures(first_seed, compared):
    _, same, lower = compared([1.0] * 3, *(dict(enumerate([score] * 3, first_seed)) for score in (1.0, 0.5)))
    assert (same.mean_interval, same.interval, same.p_value, same.differs) == ((1, 1), (0, 0), 1, False)
    assert (lower.interval, lower.p_value, lower.differs) == ((-0.5, -0.5), 0, True)


@pytest.mark.parametrize("seeds", [1, 2])
def test_few_seeds_get_no_verdict_however_large_the_difference(seeds, compared):
    result = compared([0.1, 0.11][:seeds], [0.9, 0.91][:seeds])[1]
    assert "too few seeds" in result.verdict and not result.differs and (result.interval is None) == (seeds == 1)


def test_an_unfinished_run_and_a_repeated_seed_are_left_out_and_named(simulated):
    runs = [simulated(0.8, 0), simulated(0.1, 1, step=5), simulated(0.0, 0, quiet=False), simulated(0.1, 0, 5, lr=1)]
    table = nanorl.compare(runs)
    assert [(result.seeds, result.mean) for result in table.results] == [(1, 0.8), (0, None)]
    assert re.search("only reached step 5.*same settings and seed", str(table), re.DOTALL)


def test_scores_that_measure_different_things_are_not_subtracted(simulated):
    runs = [simulated(0.5, 0, metric="eval/reward", reward=[name]) for name in ("length", "length@2")]
    assert "not comparable" in nanorl.compare(runs).results[1].verdict
    students = [simulated(0.5, 0, metric="eval/teacher_kl", teacher=name) for name in "ab"]
    assert "not comparable" in nanorl.compare(students).results[1].verdict
    hotter = nanorl.compare([simulated(0.5, 0, temperature=x) for x in (1.0, 2.0)])
    assert "temperature, which changes the evaluation" in str(hotter)


def test_real_runs_give_one_table_labelled_by_what_was_varied(model, tmp_path, capsys):
    quick = {"data": PROMPTS, "steps": 1}
    runs = [
        train(model, tmp_path / f"{algo}-{lr}-{seed}", algo=algo, lr=lr, seed=seed, sampler_rows=5 + seed, **quick)
        for algo in ("grpo", "ppo")
        for lr in (0.001, 0.01)
        for seed in range(2)
    ]
    capsys.readouterr()
    assert main(["report", *map(str, runs), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["comparison"]
    assert [row["label"] for row in rows] == [f"algo={a}, lr={lr}" for a in ("grpo", "ppo") for lr in (0.001, 0.01)]
    means = np.reshape([nanorl.read_metrics(out)[-1]["eval/reward"] for out in runs], (4, 2)).mean(1)
    assert [(row["seeds"], row["mean"]) for row in rows] == [(2, pytest.approx(mean)) for mean in means]
    assert rows[3]["difference"] == pytest.approx(means[3] - means[0]) == np.mean(rows[3]["interval"])
    assert main(["report", *map(str, runs)]) == 0
    table, *alarms = capsys.readouterr().out.split("\n\n")
    assert table == str(nanorl.compare(runs)) and alarms and all("needs action" in text for text in alarms)
    assert nanorl.compare(runs, metric="eval/length").results[0].mean > 1
    with pytest.raises(UserError, match="none of these runs has the metric"):
        nanorl.compare(runs, metric="eval/typo")


def test_a_users_settings_code_and_rows_tell_runs_apart(model, tmp_path):
    def labels(*runs):
        return [result.label for result in nanorl.compare(runs).results]

    own = replace(GRPO, settings={"power": 1.0})
    runs = [train(model, tmp_path / f"set-{x}", data=PROMPTS, steps=0, algo=own, set={"power": x}) for x in (1.0, 2.0)]
    assert labels(*runs) == ["power=1.0", "power=2.0"]

    runs = []
    for seed, edit in enumerate(["", "", "# changed\n"]):
        file = tmp_path / str(seed) / "mine.py"
        file.parent.mkdir()
        file.write_text(Path(EXAMPLES[0]).read_text() + edit)
        runs.append(train(model, tmp_path / f"code-{seed}", data=PROMPTS, steps=0, seed=seed, algo=file))
    assert [(result.label[:5], result.seeds) for result in nanorl.compare(runs).results] == [("code=", 2), ("code=", 1)]

    runs = [train(model, tmp_path / x, steps=0, data=[f"{x}{n}" for n in range(20)]) for x in "ab"]
    assert [label.partition("=")[0] for label in labels(*runs)] == 2 * ["data checksum"]


def test_the_seed_changes_no_checksum_of_a_users_data(model, tmp_path):
    runs = [train(model, tmp_path / str(x), steps=0, seed=x, data=ROOT / "data" / "questions.jsonl") for x in range(2)]
    assert [result.seeds for result in nanorl.compare(runs).results] == [2]


def test_each_seed_may_start_from_its_own_earlier_run(model, tmp_path):
    starts = [train(model, tmp_path / f"start-{seed}", data=PROMPTS, seed=seed, steps=1) for seed in range(2)]
    runs = [train(starts[seed], tmp_path / f"next-{seed}", data=PROMPTS, seed=seed, steps=0) for seed in range(2)]
    crossed = train(starts[0], tmp_path / "crossed", data=PROMPTS, seed=2, steps=0)
    assert [result.seeds for result in nanorl.compare([*runs, crossed]).results] == [2, 1]
