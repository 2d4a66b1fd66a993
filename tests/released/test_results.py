"""Today's code computes what the released code did."""

import json
import shutil

import pytest

from tests.released.first_steps import CASES, START, jobs
from tests.support import ROOT, metrics, resume, train_all

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "release-1.json").read_bytes())


@pytest.fixture(scope="module", params=[1, pytest.param(3, marks=pytest.mark.integration)])
def runs(request, tmp_path_factory):
    """A folder with a run of every case, on one rank or on three."""
    root = tmp_path_factory.mktemp("released")
    train_all(jobs(root), ranks=request.param)
    return root


def assert_same_metrics(rows, released):
    for row, expected in zip(rows, released, strict=True):
        for name, value in expected.items():
            assert row[name] == (None if value is None else pytest.approx(value, rel=1e-3, abs=2e-5)), name


@pytest.mark.parametrize("case", CASES)
def test_every_algorithm_gives_the_released_metrics(case, runs):
    assert_same_metrics(metrics(runs / case), RELEASED[case])


def test_a_released_run_goes_on_as_it_would_have(tmp_path):
    out = shutil.copytree(START.parent, tmp_path / "run")
    assert_same_metrics(metrics(resume(out, steps=4))[3:], RELEASED["format-1 resumed"])
