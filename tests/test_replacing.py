"""Whenever a run is killed, a whole model and a whole best checkpoint remain, with the user's own files."""

import itertools
import os
import shutil
import signal
import sys
from contextlib import suppress

import pytest

import nanorl
from nanorl.pretrained import Pretrained, open_model
from nanorl.run import held_out
from nanorl.storage import checkpoints
from nanorl.support import files
from tests.support import ROOT, metrics, resume, run, train

FOLDERS = ("model", "adapter", "checkpoints/best")
EITHER_SYSTEM = pytest.mark.parametrize("can_exchange", [True, False])


def score_by(patch, score):
    evaluate = held_out.evaluate

    def scripted(plan, trainer, out):
        figures, episodes = evaluate(plan, trainer, out)
        return figures | {"eval/reward": score(trainer.steps)}, episodes

    patch.setattr(held_out, "evaluate", scripted)


def before_each_rename(patch, act, can_exchange):
    """Every evaluation is then the best so far, too."""

    def hooked(rename):
        def act_first(*names):
            act()
            return rename(*names)

        return act_first

    patch.setattr(os, "replace", hooked(os.replace))
    patch.setattr(os, "rename", hooked(os.rename))
    patch.setattr(files, "_exchange", hooked(files._exchange) if can_exchange else lambda a, b: False)
    score_by(patch, lambda step: 10.0 + step)


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    out = train(model, tmp_path_factory.mktemp("run"), steps=1, lora_rank=2, keep_best=True, keep_checkpoints=1)
    for name in FOLDERS:
        (out / name / "notes").mkdir()
        (out / name / "notes" / "README.md").write_text("Mine")
    return out


def assert_whole(out, can_exchange):
    nanorl.load(out)
    for name in FOLDERS:
        nanorl.load(out / name)
        folder = out / name if can_exchange and sys.platform == "linux" else files.surviving(out / name)
        assert (folder / "notes" / "README.md").read_text() == "Mine"


def assert_goes_on(out):
    assert metrics(resume(out, steps=2))[-1]["step"] == 2
    for name in FOLDERS:  # a best of step 2 is set aside, if the checkpoint of that step was not saved yet
        assert any(out.glob(f"**/{name.removeprefix('checkpoints/')}/notes/README.md"))
    assert not any(out.rglob("*.replaced"))


@EITHER_SYSTEM
def test_the_folder_as_it_is_at_every_rename(can_exchange, finished, tmp_path):
    out, copies = shutil.copytree(finished, tmp_path / "run"), []
    with pytest.MonkeyPatch.context() as patch:
        before_each_rename(
            patch, lambda: copies.append(shutil.copytree(out, tmp_path / str(len(copies)))), can_exchange
        )
        resume(out, steps=2)
    assert len(copies) > 15 and checkpoints.read_state(out / "checkpoints" / "best")["step"] == 2
    for copy in [*copies, out]:
        assert_whole(copy, can_exchange)
    halfway = [copy for copy in copies if not all((copy / name).is_dir() for name in FOLDERS)]
    assert can_exchange or len(halfway) == len(FOLDERS)
    for copy in halfway:
        assert_goes_on(copy)


def kill_at_every_rename(finished, folder, can_exchange):
    """In a process of its own, which has no threads, and so can fork."""
    resume(shutil.copytree(finished, f"{folder}/imports"))  # so that no child has to import anything
    for number in itertools.count():
        out, renames = shutil.copytree(finished, f"{folder}/killed-{number}"), itertools.count()

        def kill(number=number, renames=renames):
            if next(renames) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            before_each_rename(pytest.MonkeyPatch(), kill, can_exchange)
            resume(out, steps=2)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a fork is not safe")
def test_a_run_that_is_killed_at_every_rename_in_turn(finished, tmp_path):
    call = f"kill_at_every_rename({str(finished)!r}, {str(tmp_path)!r}, can_exchange=True)"
    run(sys.executable, "-c", f"from tests.test_replacing import *; {call}", cwd=ROOT)
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) > 15
    for out in killed:
        assert_whole(out, can_exchange=True)
        assert_goes_on(out)


@EITHER_SYSTEM
def test_ctrl_c_at_every_rename_leaves_a_folder_under_its_own_name(can_exchange, model, tmp_path):
    source, out = Pretrained(model), shutil.copytree(model, tmp_path / "model")
    (out / "model.safetensors.bak").write_text("Mine")
    for number in range(8):
        renames = itertools.count()

        def interrupt(number=number, renames=renames):
            if next(renames) == number:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
            before_each_rename(patch, interrupt, can_exchange)
            source.save(out, source.weight)
        assert (out / "model.safetensors.bak").is_file() and Pretrained(out).fingerprint() == source.fingerprint()
    assert next(renames) < number  # the last one was not interrupted


def test_a_linked_folder_stays_a_link_and_old_shards_go(model, tmp_path):
    source, there = Pretrained(model), shutil.copytree(model, tmp_path / "larger disk")
    (there / "model-00001-of-00002.safetensors").touch()
    (there / "card").symlink_to("nowhere")
    (tmp_path / "model").symlink_to(there)
    source.save(tmp_path / "model", source.weight)
    assert (tmp_path / "model").is_symlink() and (there / "card").is_symlink() and not any(there.glob("model-0*"))


@pytest.mark.parametrize("fault", ["later", "truncated"])
def test_a_best_that_is_later_or_damaged_is_set_aside(fault, model, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        score_by(patch, lambda step: 100.0 * step)
        out = train(model, tmp_path, steps=4, keep_best=True, eval_every=2, save_every=2)
    best = out / "checkpoints" / "best"
    if fault == "later":
        shutil.rmtree(out / "checkpoints" / "step-4")
    else:
        os.truncate(best / "rank-0.safetensors", 100)
    capsys.readouterr()
    resume(out)  # with the corrected reward, whose scores are below 1
    step = 2 if fault == "later" else 4
    assert f"best evaluation score was at step {step}" in capsys.readouterr().out
    assert checkpoints.read_state(best)["step"] == step and open_model(str(best)).load()
    assert checkpoints.read_state(out / "superseded" / "1" / "best")["step"] == 4


def test_a_best_is_not_announced_if_better_weights_were_lost(model, tmp_path, monkeypatch, capsys):
    score_by(monkeypatch, lambda step: -float(step))
    out = train(model, tmp_path, steps=1, keep_best=True)
    shutil.rmtree(out / "checkpoints" / "best")
    capsys.readouterr()
    resume(out)
    said = capsys.readouterr().out
    assert "Step 0 scored higher" in said and "best evaluation score" not in said


def test_the_page_is_rewritten_at_each_evaluation(model, tmp_path):
    pages = []

    def reward(completions):
        pages.append((tmp_path / "report.html").read_text("utf-8") if (tmp_path / "report.html").is_file() else "")
        return [float(len(text)) for text in completions]

    train(model, tmp_path, reward=reward, steps=3, eval_every=1)
    assert [any(f"up to step {step} of 3" in page for page in pages) for step in range(4)] == [True, True, True, False]
