"""Today's code writes the texts, and reaches the weights, that the code of commit 61e64ae and of 0.2.0 did."""

import json
import os
import shutil
from dataclasses import fields

import pytest

from nanorl import Config, UserError
from nanorl.storage.run_folder import saved_config
from tests.released.golden import CASES, FIXTURES, STOPPED, jobs, results
from tests.released.test_results import assert_same_metrics
from tests.support import resume, train_all

GOLDEN = json.loads((FIXTURES / "golden.json").read_bytes())
FINISHED = FIXTURES / "release-0.2.0"  # two steps of PPO with LoRA and the calculator, on the model and data of STOPPED


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.integration)])
def runs(request, tmp_path_factory):
    """A folder with a run of every case, on one rank or on two."""
    root = tmp_path_factory.mktemp("golden")
    train_all(jobs(root), ranks=request.param)
    return root


def assert_golden(out, golden):
    ours = results(out)
    assert ours["texts"] == golden["texts"]
    assert_same_metrics(ours["metrics"], golden["metrics"])
    assert ours["weights"] == pytest.approx(golden["weights"], abs=3e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_run_gives_the_released_results(case, runs):
    assert_golden(runs / case, GOLDEN[case])


def test_a_lora_run_that_was_stopped_in_an_evaluation_goes_on_to_its_own_results(tmp_path):
    out = shutil.copytree(STOPPED / "run", tmp_path / "run")
    assert_golden(resume(out, model=STOPPED / "base", data=STOPPED / "sums.csv"), GOLDEN["stopped"])


def test_a_finished_run_of_0_2_0_goes_on_to_its_own_results(tmp_path):
    out = shutil.copytree(FINISHED / "run", tmp_path / "run")
    resume(out, steps=4, model=STOPPED / "base", data=STOPPED / "sums.csv")
    assert_golden(out, json.loads((FINISHED / "after-4-steps.json").read_bytes()))


def test_an_old_run_is_told_once_what_has_changed(tmp_path, capsys):
    out = shutil.copytree(STOPPED / "run", tmp_path / "run")
    resume(out, model=STOPPED / "base", data=STOPPED / "sums.csv")
    said = capsys.readouterr().err
    assert "Rewards see the special tokens" in said and "side of a pair" not in said
    resume(out, steps=5)
    assert "an older nanorl" not in capsys.readouterr().err


@pytest.mark.parametrize("edited_since", [False, True])
def test_an_old_run_goes_on_if_its_file_is_read_differently_but_not_if_it_was_edited(edited_since, tmp_path, capsys):
    out, data = shutil.copytree(STOPPED / "run", tmp_path / "run"), shutil.copy(STOPPED / "sums.csv", tmp_path)
    saved = json.loads((out / "config.json").read_bytes())
    saved["settings"]["data"], saved["began"] = data, "2020-01-01T00:00:00"
    saved["fingerprints"]["data"] += 1  # as if that release had skipped another row
    (out / "config.json").write_text(json.dumps(saved), encoding="utf-8")
    if edited_since:
        with pytest.raises(UserError, match="the data has changed"):
            resume(out, model=STOPPED / "base")
    else:
        os.utime(data, (0, 0))
        resume(out, model=STOPPED / "base")
        assert "Other rows of the data are kept" in capsys.readouterr().err


@pytest.mark.parametrize(
    "run_folder", [FIXTURES / "format-1", STOPPED / "run", FINISHED / "run"], ids=["a8e3951", "61e64ae", "0.2.0"]
)
def test_an_old_run_gets_a_value_for_every_setting_and_never_todays_default_by_accident(run_folder):
    assert saved_config(run_folder)["settings"].keys() == {field.name for field in fields(Config)}
