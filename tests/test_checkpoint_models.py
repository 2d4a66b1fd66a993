"""Any checkpoint is a model. So are the best one, a bf16 export, and one revision on the hub."""

import shutil

import pytest
import torch
import transformers

import nanorl
from nanorl import TrainingStopped, UserError
from nanorl.pretrained import Pretrained, open_model
from nanorl.run import held_out
from nanorl.run.cli import main
from nanorl.storage import checkpoints
from nanorl.support.files import read_json, write_json
from tests.support import ROOT, SMOLLM, flags, metrics, random_model, resume, train, vowel_pairs, weights

EITHER_WAY = pytest.mark.parametrize("lora_rank", [0, 2])
STEADY = {"lr_decay": "constant", "lr": 0.01}


def state(name):
    return open_model(str(name), may_score=True).load().state_dict()


def assert_same_weights(a, b):
    torch.testing.assert_close(state(a), state(b), atol=0, rtol=0)


@EITHER_WAY
@pytest.mark.parametrize("finished", [True, False])
def test_a_checkpoint_is_the_model_of_a_run_that_ended_there(finished, lora_rank, model, tmp_path, capsys):
    settings = STEADY | {"algo": "ppo", "lora_rank": lora_rank}
    shorter, out = train(model, tmp_path / "two", **settings, steps=2), tmp_path / "three"
    train(model, out, **settings, steps=3, save_every=2)
    if not finished:
        shutil.rmtree(out / "model")
    assert_same_weights(out / "checkpoints" / "step-2", shorter)

    capsys.readouterr()
    for name in (out / "checkpoints" / "step-2", shorter):
        assert main(["sample", *flags(model=name, json=True), "hi"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first == second


@EITHER_WAY
@pytest.mark.parametrize("then_lora_rank", [0, 3])
def test_training_from_a_checkpoint_is_training_from_its_export(then_lora_rank, lora_rank, model, tmp_path, capsys):
    first = train(model, tmp_path / "first", **STEADY, lora_rank=lora_rank)
    settings = STEADY | {"lora_rank": then_lora_rank, "kl_coef": 0.1}
    a = train(first / "checkpoints" / "step-3", tmp_path / "a", **settings, steps=1, eval_every=1)
    b = train(first, tmp_path / "b", **settings, steps=2, eval_every=1)
    with pytest.raises(UserError, match="the model has changed"):
        resume(a, steps=2, model=model)
    shutil.rmtree(first)  # the new run has its own copy
    capsys.readouterr()
    assert metrics(resume(a, steps=2)) == metrics(b)
    assert "has changed" not in capsys.readouterr().err
    torch.testing.assert_close(weights(a), weights(b), atol=1e-6, rtol=0)
    assert_same_weights(a / "checkpoints" / "step-2", a)
    if then_lora_rank:
        assert_same_weights(a / "adapter", a)


def test_a_checkpoint_that_is_replaced_while_it_is_read_is_refused(model, tmp_path):
    folder = train(model, tmp_path, save_every=2) / "checkpoints"
    opened = open_model(str(folder / "step-2"))
    shutil.rmtree(folder / "step-2")
    (folder / "step-3").rename(folder / "step-2")
    with pytest.raises(UserError, match="replaced while it was being read"):
        opened.load()


def test_adapters_are_not_merged_into_a_base_model_that_has_changed_during_the_run(model, tmp_path):
    base, other = shutil.copytree(model, tmp_path / "base"), random_model(tmp_path / "other", seed=5)

    def replaces_the_base(completions):
        shutil.copy(other / "model.safetensors", base)
        return [float(len(text)) for text in completions]

    with pytest.raises(TrainingStopped, match="has changed during this run"):
        train(base, tmp_path / "run", lora_rank=2, reward=replaces_the_base)
    assert not (tmp_path / "run" / "model").exists()


def test_a_resume_notices_that_the_starting_adapter_has_another_alpha(model, tmp_path):
    first = train(model, tmp_path / "first", **STEADY, lora_rank=2)
    config = shutil.copytree(first / "adapter", tmp_path / "adapter") / "adapter_config.json"
    out = train(config.parent, tmp_path / "second", steps=1)
    write_json(config, read_json(config) | {"lora_alpha": 1})
    with pytest.raises(UserError, match="the model has changed"):
        resume(out, steps=2)


def test_keep_best_says_so_if_it_has_nothing_to_compare_with(model, tmp_path, capsys):
    out = train(model, tmp_path, keep_best=True, steps=1)
    (out / "checkpoints" / "best" / "manifest.json").write_text("{")
    resume(out, steps=2)
    assert "only the evaluations from step 1 on" in capsys.readouterr().err
    scores = {row["step"]: row["eval/reward"] for row in metrics(out)[1:]}
    assert checkpoints.read_state(out / "checkpoints" / "best")["step"] == max(scores, key=scores.get)


def test_a_checkpoint_of_the_first_release_is_a_model():
    out = ROOT / "tests" / "fixtures" / "format-1"
    assert_same_weights(out / "checkpoints" / "step-2", out)


@EITHER_WAY
def test_a_reward_models_checkpoint_is_a_reward(lora_rank, model, tmp_path):
    settings = {"algo": "reward", "reward": (), "data": vowel_pairs(tmp_path / "pairs.jsonl"), "raw": True}
    judge = train(model, tmp_path / "judge", **settings, lora_rank=lora_rank)
    checkpoint = judge / "checkpoints" / "step-3"
    assert_same_weights(checkpoint, judge)
    shutil.rmtree(judge / "model")
    assert open_model(str(checkpoint), may_score=True).raw
    assert metrics(train(model, tmp_path / "run", algo="ppo", reward=checkpoint, critic=checkpoint))[-1]["updates"]
    with pytest.raises(UserError, match="is a reward model"):
        nanorl.load(checkpoint)


def test_a_checkpoint_that_is_damaged_or_has_left_its_run_is_refused(model, tmp_path):
    checkpoint = train(model, tmp_path / "run") / "checkpoints" / "step-3"
    with pytest.raises(UserError, match="needs the run folder"):
        nanorl.load(shutil.copytree(checkpoint, tmp_path / "else" / "where"))
    with (checkpoint / "rank-0.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\x01\x02\x03\x04")
    with pytest.raises(UserError, match="does not match its checksum"):
        nanorl.load(checkpoint)


@EITHER_WAY
def test_the_best_checkpoint_outlives_pruning_and_a_resume(lora_rank, model, tmp_path, monkeypatch, capsys):
    scores, evaluate = [0.1, 0.2, 0.7, 0.3, 0.7, 0.5], held_out.evaluate

    def scripted(inputs, trainer, out):
        figures, attempts = evaluate(inputs, trainer, out)
        return figures | {"eval/reward": scores[trainer.steps]}, attempts

    monkeypatch.setattr(held_out, "evaluate", scripted)
    settings = STEADY | {"lora_rank": lora_rank, "eval_every": 1, "save_every": 1, "keep_checkpoints": 1}
    out = resume(train(model, tmp_path / "run", **settings, keep_best=True, steps=3), steps=5)
    assert {folder.name for folder in (out / "checkpoints").iterdir()} == {"best", "step-5"}
    assert "the best evaluation score was at step 2" in capsys.readouterr().out
    assert_same_weights(out / "checkpoints" / "best", train(model, tmp_path / "two", **settings, steps=2))


@pytest.mark.parametrize(("algo", "figure", "sign"), [("sft", "eval/loss", -1), ("reward", "eval/accuracy", 1)])
def test_without_a_reward_the_best_is_chosen_by_the_algorithms_own_figure(algo, figure, sign, model, tmp_path):
    pairs = {"data": vowel_pairs(tmp_path / "pairs.jsonl"), "reward": (), "eval_problems": 40}
    settings = STEADY | (pairs if algo == "reward" else {})
    out = train(model, tmp_path / "run", **settings, algo=algo, keep_best=True, eval_every=1)
    scores = [sign * row[figure] for row in metrics(out)]
    assert len(set(scores)) > 1
    best = checkpoints.read_state(out / "checkpoints" / "best")
    assert best == {"step": scores.index(max(scores)), "score": max(scores)}


@EITHER_WAY
def test_a_bf16_export_is_the_float32_one_rounded_and_a_resume_can_ask_for_it(lora_rank, model, tmp_path):
    exact = {name: weight.clone() for name, weight in weights(train(model, tmp_path, lora_rank=lora_rank)).items()}
    resume(tmp_path, export_dtype="bfloat16")
    torch.testing.assert_close(weights(tmp_path), {name: x.bfloat16() for name, x in exact.items()}, atol=0, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.bfloat16


def test_a_commit_can_be_pinned():
    newest = Pretrained(SMOLLM).folder
    assert open_model(f"{SMOLLM}@{newest.name}").folder == newest
