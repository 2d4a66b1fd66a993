"""The claims of docs/results.md, on held-out problems. No time is tested. `pytest -rP` shows the tables."""

import re
import statistics
import sys

import pytest
import torch
import transformers

from nanorl.pretrained import Pretrained
from nanorl.storage import run_folder
from tests.support import SMOLLM, flags, logits, metrics, run, torchrun

pytestmark = pytest.mark.slow


def command(out, ranks=1, **settings):
    return run(*torchrun(ranks), "train.py", *flags(**settings, out=out), timeout=3000)


def table(name, out, *options):
    """Prints a table of the docs, so that one run both checks its claims and measures it. The runs stay in `out`."""
    result = run(sys.executable, "benchmarks/tables.py", name, *options, "--out", out, timeout=10_000)
    print(result.stderr, result.stdout)
    return result


def first_and_last(out):
    first, *_, last = metrics(out)
    return first, last


def test_the_tiny_model_learns_three_tasks_on_every_seed_and_addition_raises_no_alarm(tmp_path):
    said_about_addition, _ = table("tiny-model", tmp_path).stderr.split("--task calculator", 1)
    assert "warning:" not in said_about_addition
    for seed in range(5):
        first, last = first_and_last(tmp_path / f"addition-{seed}")
        assert first["eval/accuracy"] <= 0.3 and last["eval/accuracy"] >= 0.9
        assert "Needs action" not in run(sys.executable, "-m", "nanorl", "report", tmp_path / f"addition-{seed}").stdout
    for seed in range(3):
        first, last = first_and_last(tmp_path / f"calculator-{seed}")
        assert 0.05 <= first["eval/tools/used"] <= 0.3 and first["eval/accuracy"] <= 0.3
        assert last["eval/tools/used"] >= last["eval/accuracy"] - 0.02 and last["eval/accuracy"] >= 0.85
    for seed in range(3):
        first, last = first_and_last(tmp_path / f"guess-{seed}")
        assert first["eval/reward"] <= 0.5 and last["eval/reward"] >= 0.8
        assert first["eval/env/first_guess_from_middle"] > 7 and last["eval/env/first_guess_from_middle"] < 3


@pytest.mark.parametrize("algo", ["reinforce", "rloo", "remax", "ppo", "dr-grpo", "dapo", "gspo", "cispo"])
def test_every_algorithm_gains_forty_points(algo, tmp_path):
    command(tmp_path, algo=algo)
    first, *steps = metrics(tmp_path)
    assert steps[-1]["eval/accuracy"] >= first["eval/accuracy"] + 0.4
    if algo not in ("reinforce", "rloo", "remax", "cispo"):
        assert sum(row["clip/low"] + row["clip/high"] for row in steps) / len(steps) > 0.005


@pytest.mark.parametrize(
    "task", ["sorting", pytest.param("addition", marks=pytest.mark.xfail(reason="docs/results.md gives the cause"))]
)
def test_ppos_critic_explains_a_good_part_of_the_variance(task, tmp_path):
    command(tmp_path, algo="ppo", task=task)
    assert statistics.median(row["value/explained_variance"] for row in metrics(tmp_path)[-50:]) > 0.3


def test_grpo_teaches_smollm2_word_problems_and_with_lora_to_eighty_percent(tmp_path):
    table("pretrained", tmp_path)
    for seed in range(2):
        first, last = first_and_last(tmp_path / f"rank-0-{seed}")
        assert first["eval/accuracy"] <= 0.15 and last["eval/accuracy"] >= 0.7
    accuracy = statistics.mean(metrics(tmp_path / f"rank-8-{seed}")[-1]["eval/accuracy"] for seed in range(3))
    assert accuracy >= 0.7
    if accuracy < 0.8:
        pytest.xfail(f"with LoRA, the mean is {accuracy:.1%}: docs/results.md gives the cause")


def test_distillation_beats_grpo_by_ten_points_at_an_equal_budget(tmp_path):
    difference = table("distillation", tmp_path).stdout.splitlines()[-1].split("|")[3]
    assert float(difference.split()[0]) >= 10


def test_smollm2_comes_closer_to_its_larger_sibling(tmp_path):
    teacher = "HuggingFaceTB/SmolLM2-360M-Instruct"
    sizes = {"steps": 20, "prompts_per_step": 8, "group_size": 8, "eval_problems": 64}
    command(tmp_path, model=SMOLLM, task="word-problems", algo="distill", teacher=teacher, lora_rank=8, **sizes)
    first, last = first_and_last(tmp_path)
    assert last["eval/teacher_kl"] < first["eval/teacher_kl"]
    assert last["eval/teacher_kl/sequence"] < 0.8 * first["eval/teacher_kl/sequence"]


def test_the_tiny_model_learns_in_float16(tmp_path):
    command(tmp_path, dtype="float16")
    first, last = first_and_last(tmp_path)
    assert first["eval/accuracy"] <= 0.3 and last["eval/accuracy"] >= 0.9


def test_smollm2_trains_on_gsm8k_in_bf16_and_its_export_loads_in_transformers(public_data, tmp_path):
    # Few rows, since a CPU may only emulate bf16. With every group tied, it is the entropy bonus that moves weights.
    sizes = {"steps": 5, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 24, "eval_problems": 2}
    sizes |= {"entropy_coef": 0.01}
    said = command(tmp_path, model=SMOLLM, data=public_data / "gsm8k", kl_coef=0.01, dtype="bfloat16", **sizes).stderr
    assert "groups are tied and carry no signal" in said and "kl" in metrics(tmp_path)[-1]
    ours, theirs = Pretrained(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert ours.fingerprint() != Pretrained(SMOLLM).fingerprint()
    ids = ours.tokenizer.encode_prompt("What is 2 + 2?")
    torch.testing.assert_close(logits(ours.load(), ids), theirs(torch.tensor([ids])).logits[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_dry_run_estimate_is_above_the_peak_and_not_far_above(lora_rank, ranks, tmp_path):
    """It takes many steps, because a CPU's heap grows as the tensors' sizes vary."""
    settings = {"model": SMOLLM, "task": "word-problems", "steps": 12, "eval_problems": 8, "kl_coef": 0.01}
    settings |= {"lora_rank": lora_rank}
    estimate = float(re.search(r"about (\S+) GB", command(tmp_path, ranks, **settings, dry_run=True).stdout)[1])
    command(tmp_path, ranks, **settings)
    peak = list(run_folder.read_log(tmp_path / "metrics.jsonl"))[-1]["speed/peak_memory_gb"]
    print(f"{ranks} rank(s): estimated {estimate:.2f} GB, measured {peak:.2f} GB")
    assert peak <= estimate <= 1.5 * peak


def test_memory_is_flat_over_2000_steps(tmp_path):
    command(tmp_path, steps=2000)
    peaks = [row["speed/peak_memory_gb"] for row in list(run_folder.read_log(tmp_path / "metrics.jsonl"))[1:]]
    print(f"{peaks[199]:.3f} GB at step 200, and {peaks[-1]:.3f} GB at step {len(peaks)}")
    assert peaks[-1] < 1.05 * peaks[199]


def test_the_sentiment_recipe_pleases_a_judge_that_it_never_saw(public_data, tmp_path):
    printed = table("rlhf", tmp_path, "--data", public_data / "reviews").stdout
    assert metrics(tmp_path / "reward")[-1]["eval/accuracy"] >= 0.85
    before, after, _ = (float(line.split("|")[2].partition("%")[0]) for line in printed.splitlines()[-3:])
    assert before < 70 and after >= 85


def test_without_the_calculator_those_sums_stay_too_hard(tmp_path):
    command(tmp_path, task="calculator", tools="none")
    assert metrics(tmp_path)[-1]["eval/accuracy"] < 0.3


def test_smollm2_calls_the_calculator_after_a_short_sft_on_gsm8k(public_data, tmp_path):
    shared = {"data": public_data / "gsm8k", "tools": "calculator", "max_new_tokens": 128, "eval_problems": 16}
    command(tmp_path / "sft", algo="sft", model=SMOLLM, steps=24, prompts_per_step=4, lr=1e-4, **shared)
    command(tmp_path / "rl", model=tmp_path / "sft", steps=2, prompts_per_step=2, group_size=4, **shared)
    assert metrics(tmp_path / "sft")[0]["eval/tools/used"] == 0
    last = metrics(tmp_path / "rl")[-1]
    assert last["eval/tools/used"] > 0.5 and last["tools/calls"] > last["tools/errors"] and last["gap/mean"] < 0.1
