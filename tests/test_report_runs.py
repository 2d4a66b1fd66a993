"""Real runs, broken on purpose, each get their finding: from the report, and while they train."""

import json
import re
import shutil
import sys

import pytest

import nanorl
from nanorl.losses.grpo import GRPO
from nanorl.run.cli import main
from nanorl.storage import run_folder
from tests.support import REWARDS, ROOT, random_model, run, samples, train, train_without_curves, write_rows

SUMS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(10, 20) for b in range(30, 36)]
# Even a random model shows these faults, in a few steps.
BROKEN = {
    "truncation": {"max_new_tokens": 2},
    "tied_groups": {"reward": "answer"},
    "zero_rate": {"lr": 0.0, "steps": 2},
    "large_updates": {"lr": 0.05, "epochs": 4},
    "kl_blow_up": {"lr": 0.3, "kl_coef": 1e-6, "steps": 5},
    "reward_stuck": {"reward": (f"{REWARDS}:odd_share", "format"), "steps": 6},  # it never marks an answer
}
# These need a model that could learn to add, and time.
LONG = {"steps": 40, "prompts_per_step": 24, "group_size": 4, "mini_batches": 1, "lr": 7e-4, "eval_problems": 300}
GOES_WRONG = {
    "reward_flat": {"lr": 1e-9, "steps": 51},
    "reward_fell": {"lr": 0.1, "warmup_steps": 40},
    "entropy_collapse": {"entropy_coef": -3.0, "lr": 2e-3, "steps": 50},
    "not_generalising": {"reward": ("length@30", "answer")},  # the quickest way to stop is to give no answer
    "length_growth": {"reward": ("length@-30", "answer"), "temperature": 1.5},  # it must find a long answer first
}


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    """The default run's starting model."""
    return train_without_curves(out=tmp_path_factory.mktemp("adder"), steps=0, eval_problems=1) / "start"


@pytest.fixture(scope="module")
def healthy(model, tmp_path_factory):
    rewards = (f"{REWARDS}:odd_share", "length")
    return train(model, tmp_path_factory.mktemp("healthy"), data=SUMS, reward=rewards, kl_coef=0.01, steps=6)


def alarms(out, capsys):
    """Those of the report, and the warnings that were printed before it."""
    warnings = capsys.readouterr().err
    assert main(["report", str(out), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["findings"]
    return {finding["kind"]: finding for finding in found if finding["level"] == "alarm"}, warnings


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_run_gets_its_finding(kind, model, tmp_path, capsys):
    found, warnings = alarms(train(model, tmp_path, data=SUMS, **BROKEN[kind]), capsys)
    assert found[kind]["advice"] in warnings


def test_the_same_run_unbroken_gets_no_alarm(healthy, capsys):
    assert alarms(healthy, capsys)[0] == {}


@pytest.mark.integration
@pytest.mark.parametrize("kind", GOES_WRONG)
def test_a_run_that_goes_wrong_over_time_gets_its_finding(kind, adder, tmp_path, capsys):
    train_without_curves(model=adder, out=tmp_path, quiet=True, **LONG | GOES_WRONG[kind])
    found, warnings = alarms(tmp_path, capsys)
    assert found[kind]["advice"] in warnings


@pytest.mark.integration
def test_a_run_that_learns_gets_no_alarm(adder, tmp_path, capsys):
    train_without_curves(model=adder, out=tmp_path, quiet=True, kl_coef=0.01, **LONG | {"lr": 3e-4})
    found, warnings = alarms(tmp_path, capsys)
    assert not found and "warning" not in warnings


@pytest.mark.integration
def test_memorising_a_few_prompts_is_noticed(adder, tmp_path, capsys):
    rows, _ = nanorl.task_rows("addition")
    data = {"data": rows[:24], "eval_data": rows[24:324]}
    train_without_curves(model=adder, out=tmp_path, quiet=True, max_new_tokens=6, **data, **LONG)
    assert "not_generalising" in alarms(tmp_path, capsys)[0]


@pytest.mark.integration
def test_training_writes_its_page_and_curves_without_importing_scipy(model, tmp_path):
    config = f"nanorl.Config(model={str(model)!r}, out={str(tmp_path)!r}, steps=1, eval_problems=4)"
    run(sys.executable, "-c", f"import sys, nanorl; nanorl.train({config}); assert 'scipy' not in sys.modules")
    assert (tmp_path / "report.html").is_file() and (tmp_path / "curves.png").is_file()


def test_a_sampler_with_other_weights_shows_as_a_gap(model, tmp_path, capsys):
    policy, other = (nanorl.load(path, device="cpu") for path in (model, random_model(tmp_path / "other", seed=1)))
    hp = nanorl.Hyperparameters(prompts_per_step=4, group_size=3, max_new_tokens=12)
    source = nanorl.make_source(policy, SUMS, f"{REWARDS}:odd_share", hp, algo=GRPO)
    trainer = nanorl.Trainer(GRPO, hp, policy.learner(lr=1e-6))
    rows = [nanorl.step_metrics(trainer, trainer.step(source.collect(each.model))) for each in (policy, other)]
    sound, broken = (alarms(write_rows(tmp_path / "log", [row]), capsys)[0] for row in rows)
    assert "sampler_gap" not in sound and "reach their cap of 2" in broken["sampler_gap"]["evidence"]


def test_a_run_in_progress_is_read_up_to_its_last_whole_line(healthy, tmp_path, capsys):
    shutil.copy(healthy / "config.json", tmp_path)
    write_rows(tmp_path / "metrics.jsonl", nanorl.read_metrics(healthy)[:4])
    with run_folder.locked(tmp_path), (tmp_path / "metrics.jsonl").open("a") as file:
        print('{"step": 4, "rew', end="", file=file, flush=True)
        capsys.readouterr()
        assert main(["report", str(tmp_path), "--json"]) == 0
    said = json.loads(capsys.readouterr().out)
    assert said["steps"] == nanorl.read_metrics(healthy)[:4]
    assert "Nothing can be concluded" in str(said["findings"])


def test_a_group_is_shown_with_its_advantages_and_no_control_code(healthy, tmp_path, capsys):
    shutil.copytree(healthy, tmp_path, dirs_exist_ok=True)
    rows = [row for row in samples(tmp_path) if row["step"] == 2][:3]
    mean = sum(row["reward"] for row in rows) / 3
    std = (sum((row["reward"] - mean) ** 2 for row in rows) / 2) ** 0.5
    rows[0]["completion"] = "\x1b[2J\x9b\u202e\nreward +9"
    write_rows(tmp_path / "samples.jsonl", rows)
    capsys.readouterr()
    assert main(["report", str(tmp_path), "--group"]) == 0
    said = capsys.readouterr().out
    shown = [float(x) for x in re.findall(r"odd_share \S+, length \S+, advantage ([-+\d.]+)", said)]
    assert shown == pytest.approx([(row["reward"] - mean) / std for row in rows], abs=0.006)
    assert said.replace("\n", "").isprintable() and "\nreward +9" not in said
    assert main(["report", str(tmp_path), "--step", "9"]) == 2


def test_the_group_shown_is_the_latest_whose_rewards_differ(healthy, tmp_path, capsys):
    shutil.copytree(healthy, tmp_path, dirs_exist_ok=True)
    write_rows(
        tmp_path / "samples.jsonl", [row | {"reward": 1} if row["step"] > 4 else row for row in samples(healthy)]
    )
    for words, step in [(["--group"], 4), (["--step", "6"], 6)]:
        assert main(["report", str(tmp_path), *words]) == 0
        assert f"A group of step {step}" in capsys.readouterr().out


def test_seeds_become_a_band_and_the_oldest_run_folder_is_read(model, tmp_path, capsys):
    settings = {"algo": "ppo", "system_prompt": "$x$", "data": SUMS, "steps": 2}
    runs = [train(model, tmp_path / f"seed {seed} $x", seed=seed, **settings) for seed in range(2)]
    inputs = [*map(str, runs), "--out", str(tmp_path / "new" / "both.svg"), str(ROOT / "tests/fixtures/format-1")]
    assert main(["report", *inputs, "--group"]) == 0
    figure = (tmp_path / "new" / "both.svg").read_text(encoding="utf-8")
    texts = "".join(re.findall("<!-- (.*) -->", figure)).replace(" ", "")  # a long label is wrapped
    assert "system_prompt=$x$(2seeds)" in texts
    assert capsys.readouterr().out.count("A group of step") == 3
