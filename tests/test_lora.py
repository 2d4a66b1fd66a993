"""LoRA: what trains, what is saved, and that sampling sees the adapters. tests/parity/test_peft.py has the files."""

import sys

import pytest
import torch
from safetensors.torch import load_file

import nanorl
from nanorl import Config, Learner, LoRA, UserError
from nanorl.engine import packed_weights
from nanorl.lora import adapters_off
from nanorl.pretrained import Pretrained, open_model
from nanorl.run import models
from nanorl.support.files import read_json
from tests.support import (
    CPU,
    QUICK,
    REWARDS,
    RL_ALGORITHMS,
    SMOLLM,
    assert_identical_runs,
    flags,
    logits,
    metrics,
    random_model,
    resume,
    run,
    train,
    vowel_pairs,
    weights,
)

IDS = list(range(1, 30, 2))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def adapted(source, dtype=torch.float32, trained=True):
    learner = Learner(source.arch, source.weight, CPU, dtype, lr=1e-2, lora=LoRA(rank=2, alpha=4))
    generator = torch.Generator().manual_seed(0)
    for parameter in learner.trained().values() if trained else ():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return learner


def trainer_of(monkeypatch, model, out, **settings):
    made, make = [], models.make_trainer
    monkeypatch.setattr(models, "make_trainer", lambda *given: made.append(make(*given)) or made[-1])
    train(model, out, **settings)
    return made[-1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_before_the_first_step_the_policy_is_exactly_the_base_model(dtype, model):
    source = Pretrained(model)
    learner, expected = adapted(source, dtype, trained=False), logits(source.load(dtype), IDS)
    assert torch.equal(logits(learner.model, IDS), expected)
    assert torch.equal(logits(learner.unsharded(), IDS), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_with_its_adapters_off_a_trained_policy_is_exactly_the_base_model_however_often_it_was_merged(dtype, model):
    source = Pretrained(model)
    learner, expected = adapted(source, dtype), logits(source.load(dtype), IDS)
    first = logits(learner.unsharded(), IDS)
    for _ in range(20):
        assert torch.equal(logits(learner.unsharded(), IDS), first)
    with adapters_off(learner.model):
        assert torch.equal(logits(learner.model, IDS), expected)
    assert not torch.equal(logits(learner.model, IDS), expected)


def test_sampling_uses_a_plain_model_with_the_same_logits(model):
    learner = adapted(Pretrained(model))
    merged = learner.unsharded()
    assert {name: weight.shape for name, weight in merged.named_parameters()} == Pretrained(model).shapes
    torch.testing.assert_close(logits(merged, IDS), logits(learner.model, IDS), atol=1e-5, rtol=0)


def test_the_fast_path_for_decoding_keeps_adapters_that_are_not_merged(tmp_path):
    wide = Pretrained(random_model(tmp_path / "wide", hidden_size=512, num_hidden_layers=1))
    learner = adapted(wide)
    fast = packed_weights.for_few_rows(learner.model)
    if fast is learner.model:
        pytest.skip("this torch cannot pack weights")
    torch.testing.assert_close(logits(fast, IDS), logits(learner.model, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("algo", [*RL_ALGORITHMS, "rejection", "sft"])
def test_every_algorithm_trains_the_matrices_of_the_blocks_and_nothing_else(algo, model, tmp_path):
    before, after = load_file(model / "model.safetensors"), weights(train(model, tmp_path, algo=algo, lora_rank=2))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith("_proj.weight")}
    assert all(torch.linalg.matrix_rank(after[name] - before[name], atol=1e-6) == 2 for name in changed)


def test_a_checkpoint_holds_only_the_adapters_and_the_critics_head(model, tmp_path):
    train(model, tmp_path, algo="ppo", lora_rank=2)
    names = load_file(tmp_path / "checkpoints" / "step-3" / "rank-0.safetensors")
    assert {name.split("/")[1] for name in names if "lora_" not in name} == {"head.weight"}
    assert names["critic/head.weight"].any() and names["critic/blocks.0.mlp.up.lora_b"].any()


def test_the_kl_is_to_the_base_model_and_needs_no_second_model(model, tmp_path, monkeypatch):
    settings = {"lora_rank": 2, "kl_coef": 0.1, "lr": 0.02}
    trainer = trainer_of(monkeypatch, model, tmp_path / "shared", **settings)
    assert trainer.reference is trainer.policy.model
    monkeypatch.undo()

    def with_a_copy(inputs, start, make=models.make_trainer):
        trainer = make(inputs, start)
        trainer.reference = start.load()
        return trainer

    monkeypatch.setattr(models, "make_trainer", with_a_copy)
    assert_identical_runs(tmp_path / "shared", train(model, tmp_path / "copy", **settings))
    assert metrics(tmp_path / "shared")[-1]["kl"] > 0.01


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_gradients_and_optimizer_state_take_a_third_or_less(dtype, tmp_path, monkeypatch):
    model = random_model(tmp_path / "model", hidden_size=256, intermediate_size=512)

    def bytes_held(name, **settings):
        trainer = trainer_of(monkeypatch, model, tmp_path / name, kl_coef=0.1, steps=1, dtype=dtype, **settings)
        policy = trainer.policy
        policy.backward(nanorl.token_logprobs(policy.model, batch)[0].sum())
        parameters = [p for net in (policy.master, policy.model, trainer.reference) for p in net.parameters()]
        tensors = [*parameters, *(p.grad for p in parameters if p.grad is not None), *policy.tensors().values()]
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())

    batch = nanorl.Rollouts.of([nanorl.Episode([1], 0, [2, 3], [0.0, 0.0])], CPU)
    assert bytes_held("lora", lora_rank=8) <= bytes_held("full") / 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.integration
def test_a_killed_run_resumes_bit_for_bit(dtype, model, tmp_path):
    settings = QUICK | {"model": model, "algo": "ppo", "lora_rank": 2, "kl_coef": 0.1, "dtype": dtype}
    settings |= {"reward": [QUICK["reward"], f"{REWARDS}:sabotage"], "steps": 5, "save_every": 2}
    killed, unbroken = tmp_path / "killed", train(out=tmp_path / "unbroken", **settings)
    run(sys.executable, "train.py", *flags(**settings, out=killed), env={"SABOTAGE": "0 4 SIGKILL"}, status=-9)
    assert [folder.name for folder in (killed / "checkpoints").iterdir()] == ["step-2"]
    assert_identical_runs(resume(killed), unbroken)
    adapters = [(out / "adapter" / "adapter_model.safetensors").read_bytes() for out in (killed, unbroken)]
    assert adapters[0] == adapters[1]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("algo", ["gspo", "cispo", "dpo", "distill"])
def test_the_algorithms_beside_the_ladder_resume_bit_for_bit(algo, lora_rank, model, tmp_path):
    settings = {"algo": algo, "lora_rank": lora_rank, "lr_decay": "constant", "eval_every": 2}
    if algo == "dpo":
        settings |= {"data": vowel_pairs(tmp_path / "pairs.jsonl"), "reward": ()}
    if algo == "distill":
        settings |= {"teacher": random_model(tmp_path / "teacher", seed=1), "reward": ()}
    unbroken, broken = (train(model, tmp_path / str(steps), **settings, steps=steps) for steps in (4, 2))
    assert_identical_runs(resume(broken, steps=4), unbroken)
    assert all(row["grad_norm"] > 0 for row in metrics(unbroken)[1:])


def test_the_default_learning_rate_is_ten_times_as_high_and_a_chosen_one_is_kept():
    for settings in ({}, {"model": SMOLLM}, {"model": SMOLLM, "task": "word-problems"}, {"recipe": "tldr-ppo"}):
        settings |= {"reward": "length"}
        assert Config(**settings, lora_rank=8).lr == pytest.approx(10 * Config(**settings).lr)
    assert Config(lora_rank=8, lr=1e-5).lr == 1e-5
    assert Config(recipe="gsm8k-qwen3-lora").lr == 2e-5  # it was written for LoRA
    assert Config(recipe="gsm8k-qwen3-lora", lora_rank=0).lr == 2e-6


def test_an_alpha_without_a_rank_and_a_rank_of_zero_are_refused():
    with pytest.raises(UserError, match="--lora-alpha does nothing without --lora-rank"):
        Config(lora_alpha=16)
    with pytest.raises(UserError, match="whole rank"):
        LoRA(rank=0)


def test_the_tiny_models_adapter_finds_its_base_after_the_run_has_moved(tmp_path):
    train(None, tmp_path / "here", lora_rank=2, start_steps=2, eval_greedy=False)
    out = (tmp_path / "here").rename(tmp_path / "there")
    for name in ("adapter", "checkpoints/step-3"):
        assert torch.equal(logits(open_model(str(out / name)).load(), IDS), logits(Pretrained(out).load(), IDS))


def test_adapters_are_refused_once_their_base_model_has_been_trained_on(tmp_path):
    base = random_model(tmp_path / "base")
    out = train(base, tmp_path / "run", lora_rank=2)
    Pretrained(base).save(base, Pretrained(out).weight)
    for name in ("adapter", "checkpoints/step-3"):
        with pytest.raises(UserError, match="has changed since the adapters"):
            nanorl.load(out / name)


def test_an_adapter_names_its_base_model_by_hub_name_and_commit(tmp_path):
    source = Pretrained(SMOLLM)
    train(SMOLLM, tmp_path, lora_rank=1, steps=0, eval_problems=1, max_new_tokens=1, export_dtype="bfloat16")
    config = read_json(tmp_path / "adapter" / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == (SMOLLM, source.folder.name)
    assert open_model(str(tmp_path / "adapter")).folder == source.folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_in_your_own_loop(dtype, model, tmp_path):
    policy, hp = nanorl.load(model, dtype=dtype), nanorl.Hyperparameters(prompts_per_step=2, kl_coef=0.1, kl_in="loss")
    source = nanorl.make_source(policy, [{"prompt": "a"}], QUICK["reward"], hp, algo="grpo")
    texts = [policy.generate("a", max_new_tokens=30, samples=8)]
    for stage in ("first", "second"):  # the second starts from what the first has learned
        before = logits(policy.model, IDS)
        learner = policy.learner(lr=0.03, lora=LoRA(rank=2))
        torch.testing.assert_close(logits(policy.model, IDS), before, atol=1e-4 if dtype == "float32" else 0.2, rtol=0)
        trainer = nanorl.Trainer(source.algorithm, hp, learner, reference=policy.model)
        assert nanorl.step_metrics(trainer, trainer.step(source.collect(learner.unsharded())))["kl"] == 0
        texts.append(policy.generate("a", max_new_tokens=30, samples=8))
        saved = nanorl.load(policy.save(tmp_path / stage), dtype=dtype)
        assert saved.generate("a", max_new_tokens=30, samples=8) == texts[-1] != texts[-2]
