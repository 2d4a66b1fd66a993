"""An edited copy of train.py keeps evaluation, checkpoints, several ranks and the exact resume."""

import sys

import pytest
import torch

import nanorl
from tests.released.golden import STOPPED
from tests.support import QUICK, ROOT, assert_identical_runs, flags, metrics, run, torchrun, train, weights

SETTINGS = QUICK | {"data": STOPPED / "sums.csv", "steps": 4, "eval_every": 0, "save_every": 0}
# Two batches in each step, an evaluation of its own in every other step, and a Ctrl-C on one rank if it is asked for.
EDITS = {
    "    import nanorl": "    import os, signal, nanorl",
    "            updates = trainer.step(batch)\n": """            updates = trainer.step(batch)
            batch = source.collect(trainer.sampling_model())
            updates = trainer.step(batch)
            if os.environ.get("STOP_AT") == f"{os.environ.get('RANK', 0)} {step}":
                os.kill(os.getpid(), signal.SIGINT)
""",
    "run.is_due(config.eval_every)": "step % 2 == 0",
}


def edited_script(folder):
    script = (ROOT / "train.py").read_text(encoding="utf-8")
    for old, new in EDITS.items():
        assert old in script
        script = script.replace(old, new)
    (folder / "mine.py").write_text(script, encoding="utf-8")
    return folder / "mine.py"


@pytest.mark.integration
@pytest.mark.parametrize(("ranks", "stop_at"), [(1, "0 3"), (2, "1 2")], ids=["between steps", "before an evaluation"])
def test_an_edited_copy_saves_on_ctrl_c_and_resumes_bit_for_bit(ranks, stop_at, model, tmp_path):
    command = [*(torchrun(ranks) if ranks > 1 else [sys.executable]), edited_script(tmp_path)]
    settings = SETTINGS | {"model": model, "algo": "ppo"}
    run(*command, *flags(**settings, out=tmp_path / "whole"))
    stopped = run(*command, *flags(**settings, out=tmp_path / "parts"), env={"STOP_AT": stop_at}, status=None)
    assert stopped.returncode and f"The run is saved as of step {stop_at[-1]}." in stopped.stderr
    run(*command, *flags(out=tmp_path / "parts", resume=True))
    assert_identical_runs(tmp_path / "whole", tmp_path / "parts")
    assert [row["step"] for row in metrics(tmp_path / "parts") if "eval/reward" in row] == [0, 2, 4]


def config(model, out, **settings):
    return nanorl.Config(**SETTINGS | {"model": model, "out": out} | settings)


def take_step(run):
    batch = run.source.collect(run.trainer.sampling_model())
    run.log(batch, run.trainer.step(batch))


def test_a_loop_that_stops_early_gets_its_evaluation_and_its_model_even_after_a_save(model, tmp_path):
    with nanorl.Run(config(model, tmp_path / "early")) as run:
        for step in run.steps():
            take_step(run)
            run.save()
            if step == 2:
                break
    assert_identical_runs(run.out, train(model, tmp_path / "short", **SETTINGS | {"steps": 2}))


def test_a_loop_may_write_its_own_loss(model, tmp_path):
    with nanorl.Run(config(model, tmp_path, steps=6)) as run:  # more steps than a run may go without an update
        learner = run.trainer.policy
        for _ in run.steps():
            batch = run.source.collect(learner.model)
            logp, _ = nanorl.token_logprobs(learner.model, batch)
            loss = -(batch.per_token(batch.score) * logp).sum()
            loss.backward()
            learner.step(loss)
            run.log(batch, [])
    assert metrics(tmp_path)[-1]["step"] == 6
    start = nanorl.load(model, device="cpu").model.norm.weight
    assert not torch.equal(weights(tmp_path)["model.norm.weight"], start)


@pytest.mark.parametrize("then", ["next step", "save", "break"])
def test_a_step_that_is_never_logged_is_an_error_and_is_not_saved(then, model, tmp_path):
    with (
        pytest.raises(nanorl.UserError, match=r"run\.log\(batch, updates\)"),
        nanorl.Run(config(model, tmp_path)) as run,
    ):
        for _ in run.steps():
            run.trainer.step(run.source.collect(run.trainer.sampling_model()))
            if then == "save":
                run.save()
            if then == "break":
                break
    assert not (tmp_path / "model").exists() and not list(tmp_path.glob("checkpoints/*"))


def test_an_exception_in_the_loop_saves_the_last_whole_step(model, tmp_path):
    with pytest.raises(KeyError) as caught, nanorl.Run(config(model, tmp_path)) as run:
        for step in run.steps():
            take_step(run)
            {1: None}[step]
    assert caught.value.__notes__ == ["The run is saved as of step 2."]
    assert (tmp_path / "checkpoints" / "step-2").is_dir()
