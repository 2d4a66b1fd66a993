"""Whole runs on one process: what they write, and how they compute."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import nanorl
from nanorl import Config, Learner, TrainingStopped, lr_factor
from nanorl.losses.grpo import GRPO
from nanorl.pretrained import Pretrained
from nanorl.report import glossary
from nanorl.storage import checkpoints
from nanorl.support.files import read_json, write_tensors
from tests.internals import hardware
from tests.sums import FEW_SUMS, MANY_HELD_OUT, resume, train
from tests.support import (
    CPU,
    EXAMPLES,
    PYTHIA,
    QUICK,
    REWARDS,
    RL_ALGORITHMS,
    ROOT,
    SMOLLM,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    fitting,
    metrics,
    random_model,
    samples,
    train_without_curves,
    weights,
    write_rows,
)

# About a quarter of the groups are tied, and with a single update their rows may be skipped.
WITH_TIES = {"reward": f"{REWARDS}:starts_odd", "epochs": 1, "mini_batches": 1, "adam_eps": 1e-5}


def watched_run(model, out, **settings):
    """Its trainer, its updates, and the number of prompts that the policy has read in those updates."""
    config = Config(**fitting(QUICK, {"model": model, "out": out, "data": FEW_SUMS} | settings))
    updates, prompts = [], []

    def counted(model, hp, batch, forward=nanorl.loop.forward):
        prompts.append(batch.groups)
        return forward(model, hp, batch)

    with mock.patch("nanorl.report.curves.draw"), nanorl.Run(config) as run:
        for step in run.steps():
            run.trainer.set_lr(lr_factor(step, config))
            batch = run.source.collect(run.trainer.sampling_model())
            with mock.patch("nanorl.loop.forward", counted):
                epochs = run.trainer.step(batch)
            run.log(batch, epochs)
            updates += [update for epoch in epochs for update in epoch]
    return SimpleNamespace(out=run.out, trainer=run.trainer, updates=updates, prompts_read=sum(prompts))


def test_a_run_folder_holds_what_the_contract_says(model, tmp_path):
    out = nanorl.train(Config(**QUICK | {"steps": 5}, model=model, out=tmp_path / "run", eval_every=2))
    names = {"config.json", "metrics.jsonl", "samples.jsonl", "curves.png", "report.html", "checkpoints", "model"}
    assert {path.name for path in out.iterdir()} - {".lock"} == names
    assert {p.suffix for p in out.rglob("*.*")} <= {".json", ".jsonl", ".png", ".html", ".md", ".safetensors", ""}
    config = read_json(out / "config.json")
    assert (config["format_version"], config["settings"]["steps"]) == (1, 5) and "torch" in config["versions"]
    rows = nanorl.read_metrics(out)
    assert [row["step"] for row in rows] == list(range(6))
    assert [row["step"] for row in rows if {"eval/reward", "eval/accuracy"} <= row.keys()] == [0, 2, 4, 5]
    assert all(row["grad_norm"] > 0 and row["time/step"] > 0 and 0 < row["reward"] < 1 for row in rows[1:])


@pytest.mark.parametrize("algo", [*RL_ALGORITHMS, *EXAMPLES], ids=lambda name: name[-9:])
def test_every_algorithm_learns(algo, model, tmp_path):
    steps = 12 if Config(algo=algo).mini_batches > 1 else 25  # several updates in a step learn sooner
    settings = {"reward": f"{REWARDS}:starts_odd", "lr": 2e-2, "prompts_per_step": 16, "max_new_tokens": 4}
    rows = metrics(train(model, tmp_path, algo=algo, steps=steps, **settings, **MANY_HELD_OUT))
    assert rows[-1]["eval/reward"] > rows[0]["eval/reward"] + 0.2


def test_sft_learns_the_completions_of_a_file(tmp_path):
    model = random_model(tmp_path / "start", eos_token_id=256)
    data = ROOT / "data" / "conversations.jsonl"
    rows = metrics(
        train(model, tmp_path / "run", algo="sft", data=data, reward=(), max_new_tokens=30, steps=50, lr=2e-2)
    )
    assert rows[0]["eval/loss"] > 5 and rows[-1]["eval/loss"] < 1.5
    assert samples(tmp_path / "run")[-1]["completion"].startswith("The ans")


def test_every_metric_is_logged_and_documented(model, tmp_path):
    settings = {"algo": "ppo", "kl_coef": 0.1, "kl_target": 1e-9, "kl_horizon": 12, "dual_clip": 3.0, "lr": 3e-2}
    train(model, tmp_path, **settings, eval_samples=2, eval_greedy=True)
    rows = nanorl.read_metrics(tmp_path)
    assert [row["kl/coef"] for row in rows[1:]] == pytest.approx([0.1, 0.08, 0.096])
    assert rows[1]["kl"] == 0 < rows[3]["kl/sequence"] and rows[1]["epoch_2/clip/low"] > 0
    assert all(map(glossary.explain, rows[-1]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_the_first_update_on_a_fresh_batch_has_ratio_one(dtype, epochs, model, tmp_path):
    rows = metrics(train(model, tmp_path, dtype=dtype, epochs=epochs, mini_batches=1, micro_batch_tokens=40, lr=3e-2))
    first = "epoch_1/" if epochs > 1 else ""
    for row in rows[1:]:
        assert row[first + "drift/k2"] == row[first + "clip/low"] == row[first + "clip/high"] == 0
        # After each update the sampler has the new weights, so only rounding separates it from the trainer.
        assert row["gap/max"] < (1e-5 if dtype == "float32" else 0.1)


def test_the_reference_shares_the_temperature_and_is_not_loaded_without_a_kl_term(model, tmp_path):
    rows = metrics(train(model, tmp_path / "with", kl_coef=0.1, temperature=0.5))
    assert rows[1]["kl"] == 0 < rows[2]["kl"] and rows[1]["gap/max"] < 1e-5
    without = watched_run(model, tmp_path / "without")
    assert without.trainer.reference is None and "kl" not in metrics(without.out)[-1]


@pytest.mark.parametrize(("terms", "skips"), [({}, True), ({"kl_coef": 0.1}, False), ({"entropy_coef": 0.1}, False)])
def test_tied_groups_skip_the_backward_pass_where_that_changes_nothing(terms, skips, model, tmp_path):
    # A loss of one's own makes no promise about rows without an advantage, so none is skipped.
    thorough = replace(GRPO, token_loss=lambda logp, batch, hp: GRPO.token_loss(logp, batch, hp))
    skipping = watched_run(model, tmp_path / "a", **WITH_TIES, **terms)
    whole = watched_run(model, tmp_path / "b", **WITH_TIES, **terms, algo=thorough)
    assert any(row["tied_groups"] for row in metrics(skipping.out)[1:])
    assert torch.cat([update.idle for update in skipping.updates]).any() == skips
    assert all(update.idle is None for update in whole.updates)
    assert_same_run_up_to_rounding(skipping.out, whole.out)


def test_under_the_scheduler_they_take_no_pass_at_all_and_the_metrics_stay(model, tmp_path):
    plain = watched_run(model, tmp_path / "plain", **WITH_TIES, temperature=0.7)
    assert plain.prompts_read == 3 * 4
    scheduled = watched_run(model, tmp_path / "scheduled", **WITH_TIES, temperature=0.7, sampler_rows=6)
    untied = sum(4 * (1 - row["tied_groups"]) for row in metrics(scheduled.out)[1:])
    assert 0 < scheduled.prompts_read == untied < 3 * 4
    assert_same_run_up_to_rounding(scheduled.out, plain.out)


def test_the_gap_is_not_diluted_by_rows_that_the_trainer_never_saw(model):
    policy, hp = nanorl.load(model), nanorl.Hyperparameters(epochs=1, mini_batches=1)
    episodes = nanorl.generate(policy.model, [[1], [2]], [0, 1], max_new_tokens=4, stop_ids=[], samples=2, max_rows=2)
    batch = nanorl.Rollouts.of(episodes, CPU)
    batch = replace(batch, score=torch.tensor([1.0, 1, 0, 1]), sampler_logp=batch.sampler_logp - 0.25 * batch.acted)
    trainer = nanorl.Trainer(GRPO, hp, policy.learner(0.0))
    assert nanorl.step_metrics(trainer, trainer.step(batch))["gap/mean"] == pytest.approx(0.25, abs=1e-4)


def test_a_generation_config_does_not_change_how_training_samples(model, tmp_path):
    other = random_model(tmp_path / "model")
    (other / "generation_config.json").write_text('{"top_k": 1, "top_p": 0.1, "temperature": 0.1}')
    assert_identical_runs(train(model, tmp_path / "a"), train(other, tmp_path / "b"))


def test_steps_of_1e_minus_6_move_a_bf16_weight_across_a_save_a_resume_and_an_export(tmp_path):
    start = random_model(tmp_path / "start" / "model")
    rounded = {name: torch.full_like(x, 0.02).bfloat16() for name, x in weights(start.parent).items()}
    write_tensors(start / "model.safetensors", rounded)
    source = Pretrained(start)

    def fifty_steps(learner):
        for _ in range(50):
            (loss := learner.model.norm.weight.sum()).backward()
            learner.step(loss)

    first, second = (Learner(source.arch, source.weight, CPU, torch.bfloat16, lr=1e-6) for _ in range(2))
    fifty_steps(first)
    checkpoints.save(tmp_path, 50, first.tensors(), {}, keep=1)
    checkpoints.load(tmp_path / "step-50", second.tensors())
    second.changed(50)
    fifty_steps(second)
    source.save(tmp_path / "model", second.master.get_parameter)
    moved = source.weight("norm.weight").float() - Pretrained(tmp_path / "model").weight("norm.weight")
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-4), atol=1e-6, rtol=0)


def test_gradients_are_clipped_to_the_norm_and_the_norm_before_is_reported(model):
    source, seen = Pretrained(model), []
    learner = Learner(source.arch, source.weight, CPU, lr=0, max_grad_norm=0.5)
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(float(learner.master.norm.weight.grad.norm())))
    (loss := 3 * learner.model.norm.weight.sum()).backward()
    assert (learner.step(loss), *seen) == pytest.approx((3 * 16**0.5, 0.5))


def test_the_rate_warms_up_and_decays():
    def factors(decay, steps, warmup_steps):
        config = Config(lr_decay=decay, steps=steps, warmup_steps=warmup_steps)
        return [lr_factor(step, config) for step in range(1, steps + 1)]

    assert factors("linear", 6, 2) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors("cosine", 3, 0) == pytest.approx([1, 0.75, 0.25])
    assert factors("constant", 6, 2) == [0.5, 1, 1, 1, 1, 1]


def test_a_token_budget_ends_the_run_and_the_decay_and_counts_dropped_groups(model, tmp_path):
    settings = {"algo": "dapo", "reward": f"{REWARDS}:starts_odd", "lr_decay": "linear"}
    *_, before, last = rows = metrics(train(model, tmp_path, **settings, steps=10**6, token_budget=900))
    assert before["tokens/sampled_total"] < 900 <= last["tokens/sampled_total"] and "eval/reward" in last
    assert last["lr"] == pytest.approx(1e-3 * (1 - before["tokens/sampled_total"] / 900))
    for row in rows[1:]:
        assert row["tokens/sampled"] == pytest.approx(row["length"] * 3 * (4 + row["groups_dropped"]))
    assert any(row["groups_dropped"] for row in rows[1:])


def test_auto_takes_bf16_only_for_a_model_that_tolerates_it_on_hardware_that_is_fast_at_it(monkeypatch):
    for fast, name, dtype in [(True, SMOLLM, torch.bfloat16), (True, PYTHIA, torch.float32), (False, SMOLLM, None)]:
        monkeypatch.setattr(hardware, "fast_at_bf16", lambda device, fast=fast: fast)
        assert hardware.choose_dtype("auto", Pretrained(name), CPU) == (dtype or torch.float32)


@pytest.mark.parametrize(("algo", "lora_rank"), [("ppo", 0), ("ppo", 2), ("remax", 0), ("dapo", 0), ("sft", 0)])
def test_no_tensor_is_made_on_the_default_device(algo, lora_rank, model, tmp_path):
    """On a GPU, such a tensor would be on the CPU by mistake. Here it is on `meta`, where any use of it fails."""
    settings = {
        "algo": algo,
        "lora_rank": lora_rank,
        "kl_coef": 0.1,
        "entropy_coef": 0.1,
        "dtype": "bfloat16",
        "activation_checkpointing": True,
        "eval_every": 1,
    }
    with torch.device("meta"):
        train(model, tmp_path / "meta", **settings, steps=2, lr_decay="constant")
        resume(tmp_path / "meta", steps=3)
    assert_identical_runs(tmp_path / "meta", train(model, tmp_path / "plain", **settings))


def test_the_tiny_model_is_made_and_warmed_up_on_any_text(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": f"日本{i}", "answer": "é"} for i in range(30)])
    config = Config(data=data, out=tmp_path / "run", steps=2, prompts_per_step=4, max_new_tokens=4, kl_coef=0.1)
    assert 0 < metrics(nanorl.train(replace(config, eval_samples=30)))[0]["eval/accuracy"] < 1
    assert Pretrained(tmp_path / "run" / "start").arch == Pretrained(tmp_path / "run").arch


def test_a_reward_that_is_always_zero_stops_dapo_with_the_counts_and_keeps_progress(model, tmp_path):
    with pytest.raises(TrainingStopped, match=r"12 all wrong and 0 all right(.|\n)*saved as of step 5"):
        train(model, tmp_path, algo="dapo", reward=f"{REWARDS}:zero", max_refills=2, steps=50)
    assert [row["groups_dropped"] for row in metrics(tmp_path)[1:]] == [12] * 5


def always_says_seven(folder):
    """A model whose next token depends only on the last: 7 follows =, and the stop token follows 7."""
    policy = nanorl.load(random_model(folder / "blank", weight_std=0, eos_token_id=256), device="cpu")
    equals, seven = policy.tokenizer.encode("=7")
    for feature, (token, following) in enumerate([(equals, seven), (seven, 256)]):
        policy.model.embedding.weight.detach()[token, feature] = 1
        policy.model.head.weight.detach()[following, feature] = 20
    return policy.save(folder / "model")


def test_right_answers_end_dapo_early_only_if_they_are_what_the_reward_pays_for(tmp_path, capsys):
    model, data = always_says_seven(tmp_path), [{"prompt": f"{a}+{7 - a}=", "answer": 7} for a in range(8)]
    settings = {"algo": "dapo", "data": data, "max_refills": 0, "steps": 50}
    train(model, tmp_path / "a", **settings, reward="answer")
    assert "every answer was right" in capsys.readouterr().out
    with pytest.raises(TrainingStopped, match=r"no group had different scores(.|\n)*resume with --steps 5"):
        train(model, tmp_path / "b", **settings, reward=f"{REWARDS}:zero")
    assert weights(resume(tmp_path / "b", data=data, steps=5))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lr": 1e39}, "policy's weights have overflowed.*--lr"),
        ({"lr": 1e39, "save_every": 1}, "policy's weights have overflowed by step 1"),
        ({"lr": 1e30, "steps": 1, "mini_batches": 1}, "policy's weights have overflowed"),  # they are still finite
        ({"lr": 1e12, "steps": 1, "mini_batches": 1}, "policy's weights have overflowed"),  # and so are their squares
        ({"algo": "ppo", "critic_lr": 1e30, "steps": 12}, "critic's loss .* not finite for 5 steps.*--critic-lr"),
        ({"algo": "ppo", "critic_lr": 1e30}, "critic's weights have overflowed.*--critic-lr"),
    ],
    ids=str,
)
def test_a_ruined_model_is_neither_saved_nor_exported(settings, said, model, tmp_path, capsys):
    with pytest.raises(TrainingStopped, match=said) as stop:
        train(model, tmp_path, **settings)
    assert stop.value.status == 1 and not list(tmp_path.rglob("*.safetensors"))
    assert ("the critic skipped" in capsys.readouterr().err) == ("critic_lr" in settings)


def test_a_ruined_model_is_not_saved_when_something_else_stops_the_run(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SABOTAGE", "0 3 raise")
    with pytest.raises(TrainingStopped, match=r"overflowed(.|\n)*No checkpoint was saved"):
        train(model, tmp_path, lr=1e39, reward=[QUICK["reward"], f"{REWARDS}:sabotage"])


def test_a_loop_of_ones_own_cannot_save_weights_that_are_not_finite(model, tmp_path):
    policy = nanorl.load(model, device="cpu")
    policy.model.norm.weight.detach()[0] = math.inf
    with pytest.raises(TrainingStopped, match="not finite"):
        policy.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_tied_groups_and_truncation_are_warned_of_once_with_the_flag_to_change(model, tmp_path, capsys):
    train(model, tmp_path, reward="answer", max_new_tokens=2, steps=5)
    said = capsys.readouterr().err
    assert said.count("groups are tied") == said.count("--group-size") == said.count("raise --max-new-tokens") == 1


def test_steps_that_are_not_finite_are_skipped_and_several_stop_the_run(model, tmp_path, capsys):
    (tmp_path / "algo.py").write_text(
        "from dataclasses import replace\nfrom nanorl.losses.grpo import GRPO\n"
        "def loss(logp, batch, hp):\n"
        "    return GRPO.token_loss(logp, batch, hp) * (float('nan') if batch.group.min() >= 8 else 1)\n"
        "ALGORITHM = replace(GRPO, token_loss=loss)\n"
    )
    with pytest.raises(TrainingStopped, match=r"not finite for 5 steps(.|\n)*saved as of step 2"):
        train(model, tmp_path / "run", algo=tmp_path / "algo.py", steps=50, save_every=1)
    assert [row["updates_skipped"] for row in metrics(tmp_path / "run")[1:]] == [0, 0, 4, 4, 4, 4, 4]
    assert "step 3: skipped 4 update(s)" in capsys.readouterr().err
    assert checkpoints.newest_whole(tmp_path / "run" / "checkpoints").name == "step-2"


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "nanorl" / "recipes").glob("gsm8k*.toml")), ids=lambda path: path.stem
)
def test_a_recipe_runs_on_a_small_model_of_its_architecture(recipe, tmp_path):
    scaling = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    layouts = {
        "meta-llama/Llama-3.2-1B-Instruct": {"rope_scaling": {"rope_type": "llama3", **scaling}},
        "Qwen/Qwen2.5-0.5B-Instruct": {"model_type": "qwen2"},
        "Qwen/Qwen3-0.6B": {"model_type": "qwen3", "head_dim": 8},
        "ibm-granite/granite-4.0-350m": {"model_type": "granite"},
    }
    full = Config(recipe=recipe.stem)
    small = random_model(tmp_path / "model", tie_word_embeddings=True, **layouts[full.model])
    shrunk = {name: QUICK[name] for name in ("reward", "steps", "max_new_tokens", "eval_problems", "device")}
    data = ROOT / "data" / "questions.jsonl"
    out = train_without_curves(
        recipe=recipe.stem, model=small, data=data, out=tmp_path / "run", prompts_per_step=4, **shrunk
    )
    last = metrics(out)[-1]
    assert last["updates"] == full.mini_batches * full.epochs and 0 < last["grad_norm"] < math.inf
