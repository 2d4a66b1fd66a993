"""A loop inside a Run: its own optimizer, its own state, and its completions under other prompts."""

import collections
import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

import nanorl
from nanorl import UserError
from nanorl.losses.grpo import GRPO
from nanorl.storage.packed import pack, unpack
from tests.released.golden import STOPPED
from tests.support import CPU, QUICK, assert_identical_runs, random_model, resume

pytestmark = pytest.mark.usefixtures("no_curves")
SETTINGS = QUICK | {"data": STOPPED / "sums.csv", "eval_problems": 2, "mini_batches": 2}


def config(model, out, **settings):
    return nanorl.Config(**SETTINGS | {"model": model, "out": out} | settings)


def take_step(run):
    batch = run.source.collect(run.trainer.sampling_model())
    run.log(batch, run.trainer.step(batch))
    run.evaluate()


def train_with(optimizer, config):
    with nanorl.Run(config) as run:
        run.trainer.policy.use_optimizer(optimizer(run.trainer.policy.trained().values(), lr=config.lr))
        for _ in run.steps():
            take_step(run)
    return run.out


# Their state: scalars beside the moments; vectors of other shapes; moments that exist before the first step; none.
@pytest.mark.parametrize("name", ["NAdam", "Adafactor", "Adagrad", "SGD"])
def test_any_torch_optimizer_resumes_bit_for_bit(name, model, tmp_path):
    optimizer = getattr(torch.optim, name)
    train_with(optimizer, config(model, tmp_path / "parts", steps=1))
    train_with(optimizer, config(model, tmp_path / "parts", steps=2, resume=True))
    assert_identical_runs(tmp_path / "parts", train_with(optimizer, config(model, tmp_path / "whole", steps=2)))


def test_a_run_goes_on_only_with_its_own_optimizer_but_any_script_can_export_it(model, tmp_path):
    train_with(torch.optim.SGD, config(model, tmp_path, steps=1))
    with pytest.raises(UserError, match="the policy was trained with SGD"):
        resume(tmp_path, steps=2)
    resume(tmp_path, steps=1, export_dtype="bfloat16")


def test_a_step_that_fails_after_an_update_is_undone_in_the_users_optimizer_too(model, tmp_path):
    calls = []

    def weights(batch, hp):
        calls.append(batch.step)
        if calls == [1, 1, 2, 2]:
            raise UserError("enough.")
        return GRPO.weights(batch, hp)

    settings = {"algo": replace(GRPO, weights=weights), "steps": 2}
    with pytest.raises(UserError, match="saved as of step 1"):
        train_with(torch.optim.NAdam, config(model, tmp_path / "parts", **settings))
    train_with(torch.optim.NAdam, config(model, tmp_path / "parts", resume=True, **settings))
    assert_identical_runs(tmp_path / "parts", train_with(torch.optim.NAdam, config(model, tmp_path / "b", **settings)))


def test_an_optimizers_own_learning_rate_follows_the_schedule_and_adamw_keeps_the_other_weights(model):
    learner = nanorl.load(model, device="cpu").learner(lr=0.01, max_grad_norm=0)
    ours, adamws = learner.trained()["norm.weight"], learner.trained()["head.weight"]
    learner.use_optimizer(torch.optim.SGD([ours], lr=0.5))
    before, loss = [ours.clone(), adamws.clone()], 3 * ours.sum() + 3 * adamws.sum()
    learner.lr /= 2
    loss.backward()
    learner.step(loss)
    torch.testing.assert_close(ours, before[0] - 3 * 0.25)
    torch.testing.assert_close(adamws, before[1] - 0.005)


def test_an_optimizer_of_the_rounded_copy_is_refused_since_it_would_train_nothing(model):
    learner = nanorl.load(model, device="cpu", dtype="bfloat16").learner(lr=0.01)
    with pytest.raises(UserError, match=r"from learner.trained\(\)"):
        learner.use_optimizer(torch.optim.SGD(learner.model.parameters()))


def test_packed_values_come_back_with_their_types():
    plain = {7: [0.1, math.inf, None, True], (1, "a"): {"x", "y"}, "dict": ["list", []], "r": Random(0).getstate()}
    assert unpack(pack(plain), CPU) == plain
    tensors = [torch.tensor(math.nan), torch.eye(3, dtype=torch.bfloat16)[:, :2].T, torch.zeros(0, dtype=torch.bool)]
    torch.testing.assert_close(unpack(pack(tensors), CPU), tensors, atol=0, rtol=0, equal_nan=True)
    array = unpack(pack(np.arange(3)[::-1]), CPU)
    assert type(array) is np.ndarray and array.tolist() == [2, 1, 0]


@pytest.mark.parametrize("value", [Random(0), collections.defaultdict(int), np.array(["a"])])
def test_a_value_that_would_not_come_back_as_it_is_is_refused(value):
    with pytest.raises(UserError, match=f"cannot hold the {type(value).__name__}"):
        pack({"mine": value})


def test_a_checkpoint_holds_the_loops_state_as_of_the_last_whole_step(model, tmp_path):
    with pytest.raises(ZeroDivisionError), nanorl.Run(config(model, tmp_path)) as run:
        seen = run.state.setdefault("seen", [])
        for step in run.steps():
            seen.append(f"before {step}")
            1 / (step - 2)
            take_step(run)
            seen.append(f"after {step}")
    with nanorl.Run(config(model, tmp_path, resume=True)) as run:
        assert run.state == {"seen": ["before 1", "after 1"]}


@pytest.mark.parametrize("role", ["policy", "teacher", "reference"])
def test_reread_gives_each_tokens_logprob_after_the_new_prompt_in_its_old_place(role, model, tmp_path):
    teacher = random_model(tmp_path / "teacher", seed=1)
    settings = {"algo": "distill", "teacher": teacher, "kl_coef": 0.1, "lora_rank": 2, "temperature": 0.7, "steps": 1}
    with nanorl.Run(config(model, tmp_path / "run", micro_batch_tokens=40, **settings)) as run:
        for _ in run.steps():
            take_step(run)
        batch = run.source.collect(run.trainer.sampling_model())
        acted = batch.acted & (batch.acted.cumsum(-1) != 2)  # as if the second token came from a tool
        prompts = ["x" * (1 + 3 * row) for row in range(len(batch))]
        logp = run.reread(replace(batch, acted=acted), prompts, model=role)

    reader = nanorl.load({"policy": run.out, "teacher": teacher, "reference": model}[role], device="cpu")
    for row, episode in enumerate(run.source.episodes):
        alone = nanorl.Episode(reader.tokenizer.encode_prompt(prompts[row]), completion=episode.completion)
        expected = nanorl.token_logprobs(reader.model, nanorl.Rollouts.of([alone], CPU), 0.7)[0][0, len(alone.prompt) :]
        place = slice(len(episode.prompt), int(batch.length[row]))
        torch.testing.assert_close(logp[row, place], expected * acted[row, place], atol=1e-4, rtol=0)
    assert not logp[~acted].any() and not logp.requires_grad


def test_reread_frames_a_prompt_as_the_run_does_and_names_what_is_wrong_with_one(model, tmp_path):
    with nanorl.Run(config(model, tmp_path, steps=0, system_prompt="Be brief.")) as run:
        batch = run.source.collect(run.trainer.sampling_model(), problems=[5])
        same = run.reread(batch, [run.source.dataset[5].prompt] * 3)
        torch.testing.assert_close(same, batch.sampler_logp, atol=1e-4, rtol=0)
        mistakes = {
            "for each of the 3 rows": "abc",
            "or a list of messages": [None] * 3,
            "reads 4,096": ["x" * 5000] * 3,
        }
        for said, prompts in mistakes.items():
            with pytest.raises(UserError, match=said):
                run.reread(batch, prompts)
        with pytest.raises(UserError, match="must be 'policy', not 'teacher'"):
            run.reread(batch, ["a"] * 3, model="teacher")
