"""What is particular to each example that rebuilds a paper's idea."""

import ast
import copy
import math
import sys
import threading
from dataclasses import replace

import pytest
import torch

import nanorl
from examples import curriculum, gdpo, muon, one_step_ahead, self_distillation
from nanorl.losses.ppo import sampler_correction
from tests.released.golden import STOPPED
from tests.rewards import odd_share
from tests.support import (
    CPU,
    QUICK,
    ROOT,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    batch_of,
    metrics,
    run,
    torchrun,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_curves")
SETTINGS = QUICK | {"data": STOPPED / "sums.csv", "eval_problems": 2, "eval_every": 1, "mini_batches": 1}
ON_RANKS = [curriculum, muon, self_distillation]
LOOPS = [*ON_RANKS, one_step_ahead]


def each(examples):
    return pytest.mark.parametrize("example", examples, ids=lambda module: module.__name__)


def train(example, model, out, **settings):
    example.train(nanorl.Config(**SETTINGS | {"model": model, "out": out} | settings))
    return out


@pytest.fixture
def steps(monkeypatch):
    """For each step, the policy before it, and its first update."""
    seen, step = [], nanorl.Trainer.step

    def watched(trainer, batch):
        before = copy.deepcopy(trainer.policy.model)
        epochs = step(trainer, batch)
        seen.append((before, epochs[0][0]))
        return epochs

    monkeypatch.setattr(nanorl.Trainer, "step", watched)
    return seen


@each([gdpo, *LOOPS])
def test_an_example_is_short_and_uses_only_public_names(example):
    source = (ROOT / f"{example.__name__.replace('.', '/')}.py").read_text(encoding="utf-8")
    assert source.count("\n") <= 60
    for node in ast.walk(ast.parse(source)):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanorl."):
            assert node.module.startswith("nanorl.losses")


@each(LOOPS)
def test_a_loop_resumes_bit_for_bit(example, model, tmp_path):
    settings = {
        "data": [{"prompt": f"{n}=", "answer": "1"} for n in range(6)],
        "eval_data": [{"prompt": "7=", "answer": "1"}],
    }
    train(example, model, tmp_path / "parts", steps=2, **settings)
    train(example, model, tmp_path / "parts", resume=True, **settings)
    assert_identical_runs(tmp_path / "parts", train(example, model, tmp_path / "whole", **settings))


@pytest.mark.slow
def test_loops_on_two_ranks_resume_bit_for_bit_and_equal_those_on_one(model, tmp_path):
    run(*torchrun(2), "-m", "tests.ranks.own_loops", model, tmp_path, timeout=1500)
    for name in ["NAdam", *(example.__name__ for example in ON_RANKS)]:
        assert_identical_runs(tmp_path / name / "whole", tmp_path / name / "parts")
    for example in ON_RANKS:
        sharded = tmp_path / example.__name__ / "whole"
        alone = train(example, model, sharded.with_name("alone"))
        if example is muon:  # it orthogonalises in bfloat16. Each step moves a weight by about 2e-4.
            assert max((x - weights(sharded)[name]).abs().mean() for name, x in weights(alone).items()) < 3e-5
        else:
            assert_same_run_up_to_rounding(alone, sharded)


def test_gdpos_advantages_by_hand():
    nan, r = math.nan, math.sqrt(0.5)
    batch = replace(
        batch_of([[1]] * 6, group=[0, 0, 1, 1, 2, 2], ignored=[0, 0, 0, 0, 1, 1]),
        rewards={"a": torch.tensor([0, 100, 1, 1, nan, nan]), "b": torch.tensor([0, 0.01, 5, 3, nan, nan])},
        reward_weights={"a": torch.full([6], 2.0), "b": torch.ones(6)},
    )
    # In a group of two that is not tied, a reward's advantages are -r and r, whatever its scale.
    total = torch.tensor([-2 * r - r, 2 * r + r, r, -r, 0, 0])
    std = math.sqrt((9 + 9 + 1 + 1) * r**2 / 3)
    torch.testing.assert_close(gdpo.gdpo_advantages(batch, None)[:, 0], total / std, atol=2e-4, rtol=0)


def test_gdpo_in_a_run_does_not_depend_on_a_rewards_scale(model, tmp_path, steps):
    for scale in (1, 1000):

        def size(completions, scale=scale):
            return [scale * len(text) for text in completions]

        train(nanorl, model, tmp_path / str(scale), algo=gdpo.ALGORITHM, reward=[odd_share, size], steps=1)
    small, large = (update.batch.advantage for _, update in steps)
    torch.testing.assert_close(small, large, atol=1e-4, rtol=0)
    assert small.abs().max() > 0.5


def test_self_distillations_advantage_is_what_the_hint_adds_to_a_tokens_logprob(model, tmp_path, steps):
    rows = [{"prompt": "2+3=", "answer": "5"}]
    train(self_distillation, model, tmp_path, data=rows, eval_data=rows, reward=(), steps=2)
    policy, update = steps[1]  # the teacher has learned with the student
    batch, tokenizer = update.batch[:1], nanorl.load(model, device="cpu").tokenizer

    def logp_after(prompt):
        episode = nanorl.Episode(tokenizer.encode_prompt(prompt), completion=batch.tokens[batch.acted].tolist())
        return nanorl.token_logprobs(policy, nanorl.Rollouts.of([episode], CPU))[0][0, len(episode.prompt) :]

    expected = logp_after("Hint: the answer is 5.\n2+3=") - logp_after("2+3=")
    torch.testing.assert_close(batch.advantage[batch.acted], expected, atol=1e-4, rtol=0)
    assert expected.abs().max() > 0.05


def test_the_curriculum_comes_to_prefer_the_problems_that_are_passed_some_of_the_time(model, tmp_path, steps):
    def passes(kind):
        return [{"easy": 1.0, "hard": 0.0}.get(each, row % 2) for row, each in enumerate(kind)]

    rows = [{"prompt": f"{n}=", "kind": ["easy", "hard", "mixed"][n % 3]} for n in range(12)]
    settings = {"prompts_per_step": 3, "group_size": 2, "max_new_tokens": 1, "eval_every": 0}
    train(curriculum, model, tmp_path, data=rows, eval_data=rows[:1], reward=passes, steps=20, **settings)
    problems = torch.cat([update.batch.problem for _, update in steps])
    assert len(problems.unique()) == 12 and (problems[60:] % 3 == 2).float().mean() > 0.65  # by chance, a third


def test_the_curriculum_averages_the_new_pass_rate_with_the_old():
    rates = torch.tensor([math.nan, 1.0, math.nan])
    curriculum.update(rates, batch_of([[1]] * 4, group=[0, 0, 1, 1], problem=[2, 2, 1, 1], score=[1, 1, 0, 1]))
    assert rates.nan_to_num(9).tolist() == [9, 0.75, 1]


def test_one_step_ahead_samples_with_the_weights_of_the_step_before_and_corrects_for_that(model, tmp_path, steps):
    train(one_step_ahead, model, tmp_path, lr=1e-2)
    (older, _), (current, update) = steps[1:]
    batch = update.batch
    then, now = (nanorl.token_logprobs(policy, batch)[0].detach() for policy in (older, current))
    torch.testing.assert_close(batch.sampler_logp, then, atol=1e-4, rtol=0)
    correction = (now - then).exp().clamp(max=2)
    torch.testing.assert_close(sampler_correction(batch, nanorl.Hyperparameters()), correction, atol=1e-3, rtol=0)
    assert update.loss == pytest.approx(-(batch.weight * correction * batch.advantage).sum().item(), abs=1e-4)
    assert (correction - 1).abs().max() > 0.1
    assert metrics(tmp_path)[-1]["reward"] == pytest.approx(batch.score.mean().item())  # and not the next batch's


def test_one_step_ahead_scores_the_next_batch_while_the_trainer_learns(model, tmp_path, monkeypatch):
    meeting, step = threading.Barrier(2, timeout=200), nanorl.Trainer.step

    def reward(completions, trainer_state):
        if trainer_state.global_step == 1:  # the second batch
            meeting.wait()
        return [float(len(text)) for text in completions]

    monkeypatch.setattr(nanorl.Trainer, "step", lambda *arguments: (meeting.wait(), step(*arguments))[1])
    train(one_step_ahead, model, tmp_path, reward=reward, steps=1)
    assert not meeting.broken


def test_muon_orthogonalises_the_blocks_matrices_and_leaves_the_rest_to_adamw(model, tmp_path):
    start = nanorl.load(model, device="cpu").model
    end = nanorl.load(train(muon, model, tmp_path, steps=1), device="cpu").model
    moved = {name: (x - start.get_parameter(name)).detach() / QUICK["lr"] for name, x in end.named_parameters()}
    step = moved["blocks.0.mlp.down.weight"]
    singular_values = torch.linalg.svdvals(step) / (0.2 * math.sqrt(max(step.shape)))
    assert singular_values.min() > 0.5 and singular_values.max() < 1.5
    assert moved["head.weight"].abs().median() == pytest.approx(1, abs=0.01)  # AdamW's first step is the sign


@pytest.mark.slow
@pytest.mark.parametrize("name", ["curriculum_gain", "async_speed"])
def test_a_benchmark_prints_its_table(name):
    assert run(sys.executable, ROOT / "benchmarks" / f"{name}.py", "--small").stdout.count("\n| ") >= 2
