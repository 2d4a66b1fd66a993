"""A run that is stopped in any way, and resumed, is the unbroken run."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from nanorl import Config, TrainingStopped, UserError, collect
from nanorl.pretrained import Pretrained
from nanorl.storage import run_folder
from nanorl.support.files import read_json, write_json
from tests.support import (
    QUICK,
    REWARDS,
    ROOT,
    assert_identical_runs,
    flags,
    metrics,
    random_model,
    resume,
    run,
    train,
    weights,
    write_rows,
)


@pytest.fixture(scope="module")
def settings(model, tmp_path_factory):
    """6 prompts, 2 a step, and everything that has a state: a critic, a moving KL coefficient, a decaying rate."""
    data = write_rows(tmp_path_factory.mktemp("data") / "a.jsonl", [{"prompt": f"p{i}"} for i in range(7)])
    return QUICK | {
        "model": model,
        "data": data,
        "reward": [QUICK["reward"], f"{REWARDS}:sabotage"],
        "algo": "ppo",
        "prompts_per_step": 2,
        "steps": 7,
        "kl_coef": 0.1,
        "kl_target": 0.01,
        "kl_horizon": 10,
        "lr_decay": "cosine",
        "warmup_steps": 2,
        "save_every": 2,
        "eval_every": 3,
    }


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("unbroken"), **settings)


def stop_during(step, out, settings):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="sabotage"):
        patch.setenv("SABOTAGE", f"0 {step} raise")
        train(out=out, **settings)


@pytest.mark.parametrize("step", [1, 4, 5, 6])
def test_a_run_stopped_at_any_step(step, settings, unbroken, tmp_path):
    stop_during(step, tmp_path, settings)
    assert_identical_runs(resume(tmp_path), unbroken)


@pytest.mark.parametrize("change", [{"algo": "dapo"}, {"algo": "remax", "dtype": "bfloat16"}], ids=str)
def test_dapos_place_in_the_stream_and_bf16_weights_survive(change, model, tmp_path):
    settings = {"model": model, "reward": [f"{REWARDS}:starts_odd", f"{REWARDS}:sabotage"], "steps": 5} | change
    stop_during(4, tmp_path / "a", settings)
    assert_identical_runs(resume(tmp_path / "a"), train(out=tmp_path / "b", **settings))


@pytest.mark.parametrize(("name", "status", "saved"), [("SIGKILL", -9, 4), ("SIGTERM", 143, 5), ("SIGINT", 130, 5)])
@pytest.mark.integration
def test_a_run_stopped_by_a_signal(name, status, saved, settings, unbroken, tmp_path, capsys):
    if not hasattr(signal, name):
        pytest.skip(f"this system has no {name}")
    command = [sys.executable, "train.py", *flags(**settings, out=tmp_path)]
    said = run(*command, env={"SABOTAGE": f"0 6 {name}"}, status=status).stderr
    assert "Traceback" not in said and ("--resume" in said or name == "SIGKILL")
    assert_identical_runs(resume(tmp_path), unbroken)
    assert f"resuming from step {saved}" in capsys.readouterr().out


def overwrite(file, start, content):
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(content)


@pytest.mark.parametrize("damage", ["half written", "cut off", "missing", "no manifest", "tensor", "header", "state"])
def test_a_damaged_checkpoint_is_passed_over_aloud(damage, settings, unbroken, tmp_path, capsys):
    stop_during(5, tmp_path, settings)
    newest = tmp_path / "checkpoints" / "step-4"
    shard, manifest = newest / "rank-0.safetensors", newest / "manifest.json"
    {
        "half written": lambda: newest.rename(newest.with_suffix(".partial")),
        "cut off": lambda: shard.write_bytes(shard.read_bytes()[:-8]),
        "missing": shard.unlink,
        "no manifest": manifest.unlink,
        "tensor": lambda: overwrite(shard, shard.stat().st_size - 500, bytes(100)),
        "header": lambda: overwrite(shard, 0, bytes(100)),
        "state": lambda: manifest.write_text(manifest.read_text().replace('"cursor": 8', '"cursor": 9')),
    }[damage]()
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "rew')
    assert_identical_runs(resume(tmp_path), unbroken)
    said = capsys.readouterr()
    assert "resuming from step 2" in said.out and "passing over" in said.err
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-6", "step-7"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


@pytest.mark.parametrize("loss", ["all deleted", "all damaged", "the model too", "the newest, and fewer steps"])
def test_a_resume_that_would_write_over_results_is_refused(loss, unbroken, tmp_path):
    out, steps = shutil.copytree(unbroken, tmp_path / "run"), 7
    if loss == "all damaged":
        for shard in out.glob("checkpoints/*/rank-0.safetensors"):
            overwrite(shard, 0, bytes(8))
    elif loss == "the newest, and fewer steps":
        shutil.rmtree(out / "checkpoints" / "step-7")
        steps = 6
    else:
        shutil.rmtree(out / "checkpoints")
    if loss == "the model too":
        shutil.rmtree(out / "model")
    before = contents(out)
    with pytest.raises(UserError, match="already reached step 7" if steps == 6 else "start a new run with another"):
        resume(out, steps=steps)
    assert contents(out) == before


def test_going_back_to_an_older_checkpoint_keeps_what_came_after_it(unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "run")
    overwrite(out / "checkpoints" / "step-7" / "rank-0.safetensors", 0, bytes(8))
    resume(out, steps=9, save_every=0)
    kept = out / "superseded" / "1"
    assert str(kept) in capsys.readouterr().err and metrics(kept) == metrics(unbroken)[7:]
    torch.testing.assert_close(weights(kept), weights(unbroken), atol=0, rtol=0)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-6", "step-9"]


def test_a_run_that_was_killed_before_its_first_checkpoint_goes_on(settings, unbroken, tmp_path):
    stop_during(3, tmp_path, settings)
    shutil.rmtree(tmp_path / "checkpoints")  # as if it had been killed just before it saved step 2
    assert_identical_runs(resume(tmp_path), unbroken)
    assert metrics(tmp_path / "superseded" / "1") == metrics(unbroken)[1:3]


@pytest.mark.parametrize("log", run_folder.LOGS)
@pytest.mark.parametrize("line", [b'{"step": 1, "a": "\xff"}', b"[]"])
def test_a_damaged_line_of_a_log_is_named(log, line, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    first, _, *others = (out / log).read_bytes().split(b"\n")
    (out / log).write_bytes(b"\n".join([first, line, *others]))
    with pytest.raises(UserError, match=f"{log} line 2 is damaged"):
        resume(out)


@pytest.fixture
def project(tmp_path):
    """A folder with every kind of file that a run can name, and a run of one step in it."""
    folder = tmp_path / "project"
    source = Pretrained(random_model(folder / "model"))
    judge = source.as_classifier()
    for name in ("judge", "critic"):
        judge.save(folder / name, lambda weight: source.weight(weight)[: judge.shapes[weight][0]])
    write_rows(folder / "train.jsonl", [{"prompt": f"p{i}"} for i in range(7)])
    write_rows(folder / "test.jsonl", [{"prompt": "q"}])
    (folder / "points.py").write_text("POINTS = 2\n")
    (folder / "reward.py").write_text("from .points import POINTS\ndef f(turns):\n    return [POINTS] * len(turns)\n")
    (folder / "tool.py").write_text("def look(word: str):\n    return word\n")
    (folder / "algo.py").write_text("from nanorl.losses.ppo import PPO as ALGORITHM\n")
    (folder / "recipe.toml").write_text("eval-data = 'test.jsonl'\ntool-format = 'tags'\n")
    train(out=folder / "run", **paths_in(folder), max_prompt_tokens=2000, steps=1)
    return folder


def paths_in(folder):
    names = {"model": "model", "critic": "critic", "data": "train.jsonl", "algo": "algo.py", "recipe": "recipe.toml"}
    paths = {setting: folder / name for setting, name in names.items()}
    return paths | {"reward": [f"{folder}/reward.py:f@2", f"{folder}/judge@0.5"], "tools": f"{folder}/tool.py:look"}


def test_an_edited_file_is_named_once(project, capsys):
    names = ["reward.py", "points.py", "tool.py", "recipe.toml"]
    for name in names:
        (project / name).write_text((project / name).read_text() + "# edited\n")
    sys.modules.pop(next(name for name in reversed(sys.modules) if name.endswith(".points")))  # as in a new process
    capsys.readouterr()
    resume(resume(project / "run"))
    said = capsys.readouterr().err
    assert [said.count(f"{project / name} has changed") for name in names] == [1] * 4 and "algo.py" not in said


def test_a_project_that_has_moved_resumes_unless_a_file_differs(project, tmp_path, capsys):
    moved = project.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"give their new paths:(.|\n)*--data .*project/train.jsonl"):
        resume(moved / "run")
    with pytest.raises(UserError, match="cannot change --reward"):
        resume(moved / "run", **paths_in(moved) | {"reward": [f"{moved}/reward.py:f@3", f"{moved}/judge@0.5"]})
    files = ["reward.py", "tool.py", "algo.py", "recipe.toml", "model/tokenizer.json", "critic/config.json"]
    for file in (moved / name for name in [*files, "judge/config.json"]):
        original = file.read_bytes()
        file.write_bytes(original + b"\n")
        with pytest.raises(UserError, match="differs from .*project"):
            resume(moved / "run", **paths_in(moved))
        file.write_bytes(original)
    with pytest.raises(UserError, match="the data has changed"):
        resume(moved / "run", **paths_in(moved), eval_data=write_rows(tmp_path / "other.jsonl", [{"prompt": "r"}]))

    capsys.readouterr()
    resume(moved / "run", **paths_in(moved), steps=2)
    assert metrics(resume(moved / "run", steps=3))[-1]["step"] == 3 and "has changed" not in capsys.readouterr().err


def test_a_damaged_start_is_noticed_and_can_be_made_again(tmp_path):
    out = train(None, tmp_path, steps=1, start_steps=2, kl_coef=0.1)
    weights = out / "start" / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100] + bytes(100))
    with pytest.raises(UserError, match="does not match its checksum"):
        resume(out, steps=2)
    shutil.rmtree(out / "start")
    resume(out, steps=2)
    assert weights.read_bytes() == whole


@pytest.mark.integration
def test_a_helper_that_has_moved_and_changed_is_named(model, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "points.py").write_text("POINTS = 1")
    (tmp_path / "a" / "r.py").write_text("from .points import POINTS\ndef f(prompts): return [POINTS] * len(prompts)")
    out = train(model, tmp_path / "run", reward=f"{tmp_path}/a/r.py:f", steps=1)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    (moved / "points.py").write_text("POINTS = -7")
    done = run(sys.executable, "train.py", *flags(out=out, resume=True, reward=f"{moved}/r.py:f"))
    assert f"{moved / 'points.py'} has changed" in done.stderr


def test_a_finished_run_can_be_resumed_and_extended(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    assert_identical_runs(resume(out), unbroken)
    (out / "model" / "README.md").write_text("Mine")
    rows = metrics(resume(out, steps=9, micro_batch_tokens=20, eval_every=0))
    assert rows[:8] == metrics(unbroken) and [row["step"] for row in rows[8:]] == [8, 9]
    assert (out / "model" / "README.md").read_text() == "Mine"


def test_a_stopped_run_that_is_ended_where_it_stands_gets_its_last_evaluation(settings, unbroken, tmp_path):
    stop_during(5, tmp_path, settings)
    *before, last = metrics(resume(tmp_path, steps=4))
    assert before == metrics(unbroken)[:4] and last.items() > metrics(unbroken)[4].items() and "eval/reward" in last


@pytest.mark.integration
def test_ctrl_c_saves_even_if_it_has_ended_the_pipe_that_we_write_to(settings, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "train.py", *flags(**settings, out=tmp_path)]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"SABOTAGE": "0 4 SIGINT"}, stdout=writer, stderr=writer)
    os.close(writer)
    assert (tmp_path / "checkpoints" / "step-3" / "manifest.json").is_file()


def test_a_gpu_that_runs_out_of_memory_while_sampling_saves_first(model, tmp_path, monkeypatch):
    play, calls = collect.play, itertools.count()

    def failing(*arguments, **sampling):
        if next(calls) == 3:
            raise torch.OutOfMemoryError
        return play(*arguments, **sampling)

    monkeypatch.setattr(collect, "play", failing)
    with pytest.raises(TrainingStopped, match=r"out of memory(.|\n)*saved as of step 2"):
        train(model, tmp_path)


def test_a_template_keeps_its_date_and_a_recipe_does_not_undo_the_flags(tmp_path):
    model = random_model(tmp_path / "model")
    (tmp_path / "mine.toml").write_text("steps = 9\nsave-every = 7")
    out = train(model, tmp_path / "run", recipe=tmp_path / "mine.toml")
    (model / "chat_template.jinja").write_text("{{ raise_exception(strftime_now('in %Y')) }}")
    config = Config(out=out, resume=True, recipe=tmp_path / "mine.toml")
    assert (config.steps, config.save_every) == (3, 7)
    write_json(out / "config.json", read_json(out / "config.json") | {"began": "1999-01-01T00:00:00"})
    with pytest.raises(UserError, match="in 1999"):
        resume(out)


def test_what_would_make_it_another_run_is_refused_by_name(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": f"p{i}"} for i in range(7)])
    model = random_model(tmp_path / "model")
    out = train(model, tmp_path / "run", data=data)
    before = (out / "config.json").read_bytes(), metrics(out)
    with pytest.raises(UserError, match=r"cannot change --adam-eps \(the run has 1e-08\), --seed"):
        resume(out, adam_eps=0.5, seed=1, group_size=3)
    with pytest.raises(UserError, match="already reached step 3"):
        resume(out, steps=2)
    Pretrained(model).save(model, Pretrained(out).weight)
    with pytest.raises(UserError, match="the model has changed"):
        resume(out)
    write_rows(data, [{"prompt": f"q{i}"} for i in range(7)])
    with pytest.raises(UserError, match="the data has changed"):
        resume(out)
    assert ((out / "config.json").read_bytes(), metrics(out)) == before


def test_a_run_is_never_overwritten_and_has_one_writer(model, unbroken):
    with pytest.raises(UserError, match="already holds"):
        train(model, unbroken)
    with run_folder.locked(unbroken), pytest.raises(UserError, match="another process is writing"):
        resume(unbroken)


def test_a_run_folder_of_format_1_opens_and_goes_on(tmp_path):
    """The fixture was saved by two ranks. It must never be made again: it stands for what users have stored."""
    out = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "run")
    before = metrics(out)
    assert Pretrained(out).load().arch.width == 8
    exported = {name: x.clone() for name, x in weights(out).items()}
    torch.testing.assert_close(weights(resume(out)), exported, atol=0, rtol=0)  # exported again, from the checkpoint
    after = metrics(resume(out, steps=3))
    assert after[:3] == before and after[3]["step"] == 3 and after[3]["kl"] != 0

    write_json(out / "config.json", read_json(out / "config.json") | {"format_version": 999})
    with pytest.raises(UserError, match="newer nanorl"):
        resume(out)


def test_a_run_folder_of_format_1_is_protected_though_it_has_no_checksums(tmp_path):
    out = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "run")
    saved = read_json(out / "config.json")
    write_json(out / "config.json", saved | {"fingerprints": {"data": 1}})
    with pytest.raises(UserError, match="the data has changed"):
        resume(out)
    overwrite(out / "checkpoints" / "step-2" / "rank-1.safetensors", 8, bytes(20))
    with pytest.raises(UserError, match="no checkpoint .* is whole"):
        resume(out)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(UserError, match="to go on from its model"):
        resume(out)
