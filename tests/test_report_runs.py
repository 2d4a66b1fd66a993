"""Real runs, broken on purpose, each get their finding: from the report, and while they train."""

import json
import re

import pytest

from nanorl import sampler
from nanorl.report import logs
from nanorl.report.findings import findings
from nanorl.run.cli import main
from nanorl.storage import run_folder
from nanorl.tasks.generated import addition
from tests.support import REWARDS, ROOT, samples, train, train_without_curves, write_rows

SMALL = {"steps": 40, "prompts_per_step": 24, "group_size": 4, "mini_batches": 1, "lr": 7e-4, "eval_problems": 300}
BROKEN = {
    "truncation": {"max_new_tokens": 3, "steps": 4},
    "tied_groups": {"temperature": 50.0, "steps": 4},
    "reward_flat": {"lr": 1e-9, "steps": 51},
    "zero_rate": {"lr": 0.0, "steps": 2},
    "reward_fell": {"lr": 0.1, "warmup_steps": 40},
    "large_updates": {"lr": 0.02, "epochs": 4, "steps": 3},
    "kl_blow_up": {"lr": 0.03, "kl_coef": 1e-6, "steps": 10},
    "entropy_collapse": {"entropy_coef": -3.0, "lr": 2e-3, "steps": 50},
    "not_generalising": {"reward": ("length@30", "answer")},  # the quickest way to stop is to give no answer
    "length_growth": {"reward": ("length@-30", "answer"), "temperature": 1.5},  # it must find a long answer first
    "reward_stuck": {"reward": ("answer", "format"), "steps": 8},  # this model has never seen a marked answer
}


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    """The default run's starting model."""
    return train_without_curves(out=tmp_path_factory.mktemp("adder"), steps=0, eval_problems=1) / "start"


def alarms(out):
    return {finding.kind: finding for finding in findings(logs.read(out)) if finding.level == "alarm"}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_run_gets_its_finding(kind, adder, tmp_path, capsys):
    train_without_curves(model=adder, out=tmp_path, quiet=True, **SMALL | BROKEN[kind])
    assert kind in alarms(tmp_path)
    assert alarms(tmp_path)[kind].advice in capsys.readouterr().err


def test_the_same_run_unbroken_gets_no_alarm(adder, tmp_path, capsys):
    train_without_curves(model=adder, out=tmp_path, quiet=True, kl_coef=0.01, **SMALL | {"lr": 3e-4})
    assert not alarms(tmp_path) and "warning" not in capsys.readouterr().err


def test_memorising_a_few_prompts_is_noticed(adder, tmp_path):
    rows = [{"prompt": problem.prompt, "answer": problem.answer} for problem in addition().train[:324]]
    files = {
        "data": write_rows(tmp_path / "a.jsonl", rows[:24]),
        "eval_data": write_rows(tmp_path / "b.jsonl", rows[24:]),
    }
    train_without_curves(model=adder, out=tmp_path / "run", quiet=True, max_new_tokens=6, **files, **SMALL)
    assert "not_generalising" in alarms(tmp_path / "run")


def test_a_sampler_at_another_temperature_shows_as_a_gap(adder, tmp_path, monkeypatch):
    draw = sampler.draw
    monkeypatch.setattr(sampler, "draw", lambda logits, *others, **settings: draw(logits / 2, *others, **settings))
    train_without_curves(model=adder, out=tmp_path, quiet=True, **SMALL | {"steps": 3})
    assert "reach their cap of 2" in alarms(tmp_path)["sampler_gap"].evidence


def test_a_run_in_progress_is_read_up_to_its_last_whole_line(model, tmp_path, capsys):
    with run_folder.locked(train(model, tmp_path)), (tmp_path / "metrics.jsonl").open("a") as file:
        print('{"step": 4, "rew', end="", file=file, flush=True)
        capsys.readouterr()
        assert main(["report", str(tmp_path), "--json"]) == 0
    said = json.loads(capsys.readouterr().out)
    assert said["steps"] == list(run_folder.read_log(tmp_path / "metrics.jsonl")) and len(said["steps"]) == 4
    assert "Nothing can be concluded" in str(said["findings"])


def test_a_group_is_shown_with_its_advantages_and_no_control_code(model, tmp_path, capsys):
    train(model, tmp_path, reward=(f"{REWARDS}:odd_share", "length"))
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


def test_seeds_become_a_band_and_the_oldest_run_folder_is_read(model, tmp_path, capsys):
    runs = [train(model, tmp_path / f"seed {seed} $x", seed=seed, algo="ppo", system_prompt="$x$") for seed in range(2)]
    inputs = [*map(str, runs), "--out", str(tmp_path / "new" / "both.svg"), str(ROOT / "tests/fixtures/format-1")]
    assert main(["report", *inputs, "--group"]) == 0
    figure = (tmp_path / "new" / "both.svg").read_text(encoding="utf-8")
    assert "system_prompt=$x$ (2 seeds)" in figure
    assert capsys.readouterr().out.count("A group of step") == 3
