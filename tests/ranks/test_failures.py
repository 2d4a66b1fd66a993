"""When a rank fails, the job ends with a reason and without a hang, and --resume continues the unbroken run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import pytest
import torch

from nanorl.storage import checkpoints
from tests.hanging import signal_once_it_hangs
from tests.support import (
    QUICK,
    REWARDS,
    ROOT,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    flags,
    metrics,
    resume,
    run,
    torchrun,
    train,
    weights,
)

pytestmark = pytest.mark.integration

SETTINGS = QUICK | {"reward": [QUICK["reward"], f"{REWARDS}:sabotage"], "steps": 6, "save_every": 2, "adam_eps": 1e-5}


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("unbroken"), **SETTINGS)


def fail(model, out, sabotage="- - -", script=("train.py",), **settings):
    """Returns what was said before torchrun added its own report. The timeout is the check against a hang."""
    command = [*torchrun(2), *script, *flags(**SETTINGS | settings, model=model, out=out)]
    said = run(*command, env={"SABOTAGE": sabotage}, status=1, timeout=55).stderr
    ours = said.partition("failed (exitcode")[0]
    assert "Traceback" not in ours, said
    return ours


def newest(out):
    return checkpoints.newest_whole(out / "checkpoints").name


@pytest.mark.parametrize(
    ("sabotage", "said", "saved"),
    [
        ("1 4 SIGKILL", "lost contact with another rank", "step-2"),
        ("0 4 SIGKILL", "lost contact with another rank", "step-2"),
        ("1 4 raise", "the reward sabotage raised ValueError", "step-3"),
        ("1 4 SIGTERM", "stopped by SIGTERM", "step-3"),
    ],
)
def test_a_rank_that_fails_mid_step(sabotage, said, saved, model, unbroken, tmp_path):
    assert fail(model, tmp_path, sabotage).count(said) == 1
    assert newest(tmp_path) == saved
    assert_same_run_up_to_rounding(resume(tmp_path), unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="the threads' names are read from /proc")
@pytest.mark.parametrize("settings", [{}, {"algo": "ppo", "lora_rank": 2, "kl_coef": 0.1}], ids=["grpo", "ppo"])
def test_no_gloo_thread_outlives_a_finished_run(settings, model, tmp_path):
    """If one frees a tensor while Python shuts down, the process aborts, and torchrun calls the run a failure."""
    given = flags(**QUICK | settings, model=model, out=tmp_path)
    printed = run(*torchrun(2), "-m", "tests.ranks.leftover_threads", *given).stdout
    first, second = (json.loads(line) for line in printed.splitlines() if line.startswith("["))
    assert [name for name in first + second if "gloo" in name] == []


def test_a_rank_that_is_killed_during_a_save(model, unbroken, tmp_path):
    said = fail(model, tmp_path, script=("-m", "tests.ranks.dies_while_saving"), keep_checkpoints=1)
    assert "lost contact with another rank" in said
    assert newest(tmp_path) == "step-2"  # not pruned, though only one is to be kept
    assert_same_run_up_to_rounding(resume(tmp_path), unbroken)


def test_a_reward_slower_than_the_timeout(model, tmp_path):
    assert "--timeout-minutes 0.1" in fail(model, tmp_path, "1 1 sleep", timeout_minutes=0.1)


def test_a_full_disk(model, unbroken, tmp_path):
    """There is room for one checkpoint, and not for the second."""
    size = sum(path.stat().st_size for path in (unbroken / "checkpoints" / "step-6").iterdir())
    mount = ["mount", "-t", "tmpfs", "-o", f"size={int(1.8 * size)}", "tmpfs", tmp_path]
    if not shutil.which("mount") or run(*mount, status=None).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        assert fail(model, tmp_path).count("No space left on device") == 1
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [newest(tmp_path)] == ["step-2"]
        run("mount", "-o", "remount,size=50m", tmp_path)
        assert_same_run_up_to_rounding(resume(tmp_path), unbroken)
    finally:
        run("umount", "--lazy", tmp_path)


def test_if_one_ranks_loss_is_nan_no_rank_steps(model, tmp_path):
    said = fail(model, tmp_path, algo=ROOT / "tests" / "ranks" / "nan_on_rank_1.py", steps=50)
    assert said.count("not finite for 5 steps") == 1 and newest(tmp_path) == "step-2"
    assert [row["updates"] for row in metrics(tmp_path)[1:]] == [4, 4, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("way", ["sleeps", "swallows_everything"])
def test_sigterm_saves_while_only_one_rank_hangs(way, model, unbroken, tmp_path):
    reward = [QUICK["reward"], f"{ROOT}/tests/hanging.py:{way}"]
    command = [*torchrun(2), "train.py", *flags(**SETTINGS | {"reward": reward}, model=model, out=tmp_path)]
    _, said = signal_once_it_hangs(command, signal.SIGTERM, rank="1")
    assert f"in the reward {way}" in said and newest(tmp_path) == "step-3"
    torch.testing.assert_close(weights(resume(tmp_path)), weights(unbroken), atol=2e-4, rtol=0)


def test_a_dead_critic_stops_every_rank_and_nothing_is_saved(model, tmp_path):
    said = fail(model, tmp_path, algo="ppo", critic_lr=1e30, steps=3)
    assert said.count("critic's weights have overflowed") == 1
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_users_mistake_is_told_once(model, tmp_path):
    assert fail(model, tmp_path, data="none.jsonl").count("cannot read") == 1


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_nothing(model, tmp_path):
    settings = SETTINGS | {"model": model, "algo": "ppo", "kl_coef": 0.1, "steps": 70, "save_every": 1}
    run(*torchrun(2), "train.py", *flags(**settings, eval_every=3, out=tmp_path / "unbroken"))
    out, random, reached = tmp_path / "killed", Random(0), 0
    for kill in range(20):
        words = flags(out=out, resume=True) if kill else flags(**settings, eval_every=3, out=out)
        with subprocess.Popen([*torchrun(2), "train.py", *words], cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
            next(line for line in job.stdout if line.startswith(("resuming", "step 0")))
            while job.poll() is None and not (out / "checkpoints" / f"step-{reached + 1}").is_dir():
                time.sleep(0.01)  # so that the run moves on, however slow the machine
            time.sleep(random.uniform(0, 0.6))  # about one step and its save
            ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            for pid in random.sample(ranks, random.choice([1, 2])):
                os.kill(int(pid), signal.SIGKILL)
            assert job.wait(timeout=60) != 0
        saved = checkpoints.saved(out / "checkpoints")
        assert max((step for step, _ in saved), default=0) >= reached
        reached = max((step for step, _ in saved), default=0)
    assert reached >= 20
    run(*torchrun(2), "train.py", *flags(out=out, resume=True))
    assert_identical_runs(out, tmp_path / "unbroken")
