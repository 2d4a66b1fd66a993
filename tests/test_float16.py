"""float16, with its loss scale."""

import math

import pytest
import torch

import nanorl
from nanorl import Learner, LoRA, TrainingStopped
from nanorl.engine import loss_scale
from nanorl.engine.loss_scale import LossScale
from nanorl.pretrained import Pretrained
from nanorl.report import findings, logs
from nanorl.storage import checkpoints
from tests.support import CPU, assert_identical_runs, metrics, resume, train

BATCH = nanorl.Rollouts.of([nanorl.Episode([1, 2], 0, [3, 4, 5], [0.0] * 3)], CPU)


def learner_of(model, dtype=torch.float16, **settings):
    source = Pretrained(model)
    return Learner(source.arch, source.weight, CPU, dtype, lr=1e-3, **settings)


def step(learner, size, scaled=True):
    loss = size * nanorl.token_logprobs(learner.model, BATCH)[0].sum()
    learner.backward(loss) if scaled else loss.backward()
    return learner.step(loss)


def test_the_scale_saves_a_gradient_that_float16_would_round_to_zero(model):
    exact = step(learner_of(model, torch.float32), 1e-8)
    assert step(learner_of(model), 1e-8, scaled=False) == 0
    assert step(learner_of(model), 1e-8) == pytest.approx(exact, rel=0.02)


def test_a_plain_backward_pass_is_not_divided_by_a_scale_that_it_never_had(model):
    learner = learner_of(model)
    assert step(learner, 1e-2) == pytest.approx(step(learner, 1e-2, scaled=False), rel=0.1)


@pytest.mark.parametrize("lora", [None, LoRA(2)])
def test_an_overflow_skips_the_step_and_halves_the_scale(lora, model):
    learner = learner_of(model, lora=lora)
    before = {name: tensor.clone() for name, tensor in learner.tensors().items()}
    assert not math.isfinite(step(learner, 100.0))
    assert (learner.steps, learner.loss_scale.value) == (0, loss_scale.FIRST_SCALE / 2)
    torch.testing.assert_close(learner.tensors(), before, atol=0, rtol=0)

    norms = [step(learner, 100.0) for _ in range(12)]
    first_finite = next(norm for norm in norms if math.isfinite(norm))
    assert first_finite == pytest.approx(step(learner_of(model, torch.float32, lora=lora), 100.0), rel=0.02)


def test_a_loss_that_is_not_finite_is_not_blamed_on_the_scale(model):
    learner = learner_of(model)
    assert math.isnan(step(learner, math.nan)) and learner.loss_scale == LossScale()


def test_the_scale_doubles_after_enough_clean_steps():
    scale = LossScale(8.0).after_step(overflowed=True)
    for _ in range(loss_scale.GROWS_EVERY):
        assert scale.value == 4
        scale = scale.after_step(overflowed=False)
    assert scale == LossScale(8.0)


def loud(factor):
    """REINFORCE, with a loss so large that it overflows until the scale has come down."""
    from nanorl.losses.reinforce import REINFORCE

    def token_loss(logp, batch, hp):
        return factor * REINFORCE.token_loss(logp, batch, hp)

    return nanorl.Algorithm(**vars(REINFORCE) | {"token_loss": token_loss})


def test_a_run_outlasts_its_overflows_and_a_resume_keeps_the_scale(model, tmp_path, capsys):
    settings = {"algo": loud(1e4), "dtype": "float16", "lr_decay": "constant", "eval_every": 7}
    rows = metrics(train(model, tmp_path / "unbroken", **settings, steps=14))[1:]
    assert [row["updates_overflowed"] for row in rows[:7]] == [1] * 7 and rows[-1]["updates"]
    assert [row["loss_scale"] for row in rows[:3]] == [2048, 1024, 512]
    said = capsys.readouterr()
    assert "float16 overflowed" in said.out and "not finite" not in said.err
    assert "skipped_steps" not in [finding.kind for finding in findings.findings(logs.read(tmp_path / "unbroken"))]

    train(model, tmp_path / "broken", **settings, steps=7)
    assert checkpoints.read_state(tmp_path / "broken" / "checkpoints" / "step-7")["loss_scales"] == {"policy": [32, 0]}
    assert_identical_runs(resume(tmp_path / "broken", algo=settings["algo"], steps=14), tmp_path / "unbroken")


def test_a_gradient_that_no_scale_can_save_stops_the_run(model, tmp_path):
    with pytest.raises(TrainingStopped, match="not finite for 5 steps"):
        train(model, tmp_path, algo=loud(1e12), dtype="float16", steps=50)
    assert metrics(tmp_path)[-1]["loss_scale"] == 1


def test_an_overflow_in_the_critic_is_no_fault_either(model, tmp_path, capsys):
    train(model, tmp_path, algo="ppo", dtype="float16", value_coef=1e4, steps=1)
    said = capsys.readouterr()
    assert "float16 overflowed in the critic" in said.out and "not finite" not in said.err


def test_a_resume_may_change_to_float16_and_back(model, tmp_path):
    train(model, tmp_path, algo="ppo", lora_rank=2, steps=1)
    resume(tmp_path, dtype="float16", steps=2)
    assert ["loss_scale" in row for row in metrics(resume(tmp_path, dtype="bfloat16", steps=3))[1:]] == [0, 1, 0]


def test_the_sampler_and_the_trainer_agree_better_than_in_bf16(model, tmp_path):
    float16, bf16 = (metrics(train(model, tmp_path / name, dtype=name))[1:] for name in ("float16", "bfloat16"))
    assert 3 * sum(row["gap/mean"] for row in float16) < sum(row["gap/mean"] for row in bf16)
