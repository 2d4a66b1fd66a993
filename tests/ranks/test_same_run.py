"""One seed is one run, on any number of ranks."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from nanorl.pretrained import Pretrained, open_model
from nanorl.storage import run_folder
from tests.support import (
    QUICK,
    REWARDS,
    ROOT,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    fitting,
    flags,
    metrics,
    random_model,
    resume,
    run,
    torchrun,
    train,
    vowel_pairs,
    weights,
    write_rows,
)

pytestmark = pytest.mark.integration

# Five prompts divide evenly on neither 2 ranks nor 3, and the small micro-batches give ranks unequal numbers of passes.
COMMON = QUICK | {"prompts_per_step": 5, "micro_batch_tokens": 45, "kl_coef": 0.1, "entropy_coef": 0.01, "steps": 4}
COMMON |= {"lr_decay": "constant", "adam_eps": 1e-5}  # with 1e-8, Adam turns the rounding of a 0 into a whole step
PAIRS = {"reward": (), "kl_coef": 0, "entropy_coef": 0, "micro_batch_tokens": 30}
CASES = {
    "reinforce": {"algo": "reinforce"},
    "remax": {"algo": "remax"},
    "ppo": {"algo": "ppo", "kl_target": 0.1, "kl_horizon": 20, "whiten_rewards": True},
    "grpo": {"algo": "grpo"},
    "dapo": {"algo": "dapo", "reward": f"{REWARDS}:starts_odd"},
    "sft": {"algo": "sft"},
    "a rank with nothing": {"algo": "ppo", "prompts_per_step": 1, "group_size": 1, "eval_problems": 1},
    "offloaded": {
        "algo": "ppo",
        "offload_optimizer": True,
        "offload_reference": True,
        "activation_checkpointing": True,
    },
    "tied groups": {"algo": "rloo", "reward": f"{REWARDS}:starts_odd", "kl_coef": 0, "entropy_coef": 0},
    "rejection": {"algo": "rejection", "kl_coef": 0, "entropy_coef": 0},
    "reward": {"algo": "reward", **PAIRS},
    "own algorithm": {"algo": ROOT / "examples" / "high_entropy_tokens.py", "set": "top_share=0.5"},
    "reward model": {"algo": "ppo"},
    "tiny model": {"model": None, "start_steps": 3, "steps": 1, "eval_greedy": False},  # one rank warms it up
    "lora": {"lora_rank": 2, "keep_best": True},
    "lora with a critic": {"algo": "ppo", "lora_rank": 1},  # some adapters have fewer rows than there are ranks
    "lora, offloaded": {"algo": "ppo", "lora_rank": 2, "offload_optimizer": True, "activation_checkpointing": True},
    "lora reward": {"algo": "reward", "lora_rank": 2, **PAIRS},
    "dpo": {"algo": "dpo", **PAIRS},
    "distill": {"algo": "distill", "reward": (), "group_size": 1, "offload_reference": True},
    "lora dpo": {"algo": "dpo", "lora_rank": 2, **PAIRS},
    "lora distill": {"algo": "distill", "lora_rank": 2},
    "lora gspo": {"algo": "gspo", "lora_rank": 2, "clip_low": 0.02, "clip_high": 0.02},  # rounding must not decide it
    "lora cispo": {"algo": "cispo", "lora_rank": 2, "importance_level": "sequence"},
    "tied": {},
    "held out": {},
}


def on_ranks(ranks, jobs):
    run(*torchrun(ranks), "-m", "tests.ranks.jobs", json.dumps(jobs, default=str), timeout=1200)  # about 30 runs


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """A folder with RANKS/CASE for every case, and PPO's first two steps on 2 ranks, resumed on 1 and on 3."""
    root = tmp_path_factory.mktemp("ranks")
    (root / "hit.py").write_text("def f(hit):\n    return [x or 0 for x in hit]\n")
    five = write_rows(root / "five.jsonl", [{"prompt": str(i), "hit": i == 4} for i in range(5)])
    cases = {name: fitting(COMMON, {"model": model} | case) for name, case in CASES.items()}
    cases["tied"] |= {"model": random_model(root / "tied", tie_word_embeddings=True)}
    for name in ("reward", "lora reward", "dpo", "lora dpo"):
        cases[name] |= {"data": vowel_pairs(root / "pairs.jsonl")}
    teacher = random_model(root / "teacher", seed=1, num_hidden_layers=3)
    for name in ("distill", "lora distill"):
        cases[name] |= {"teacher": teacher}
    cases["reward model"] |= dict.fromkeys(["reward", "critic"], root / "1" / "reward")
    cases["held out"] |= {"eval_data": five, "reward": f"{root / 'hit.py'}:f", "steps": 0}

    def jobs(ranks):
        return [settings | {"out": root / str(ranks) / name} for name, settings in cases.items()]

    for settings in jobs(1):
        train(**settings | {"offload_optimizer": False, "offload_reference": False, "activation_checkpointing": False})
    bf16 = COMMON | {"model": model, "dtype": "bfloat16", "epochs": 2, "mini_batches": 1}
    rounded = {
        "bf16": bf16,
        "bf16 lora": bf16 | {"lora_rank": 2},
        "float16": bf16 | {"dtype": "float16", "algo": "ppo"},
    }
    for name, settings in rounded.items():
        train(**settings, out=root / "1" / name)
    rounded_jobs = [settings | {"out": root / "2" / name} for name, settings in rounded.items()]
    on_ranks(2, [*jobs(2), cases["ppo"] | {"steps": 2, "out": root / "half"}, *rounded_jobs])
    resume(shutil.copytree(root / "half", root / "1" / "resumed"), steps=4)
    on_ranks(3, [*jobs(3), {"out": shutil.copytree(root / "half", root / "3" / "resumed"), "resume": True, "steps": 4}])
    return root


@pytest.mark.parametrize("ranks", "23")
@pytest.mark.parametrize("case", CASES)
def test_the_samples_rewards_gradient_norms_and_weights_are_those_of_one_process(case, ranks, runs):
    assert_same_run_up_to_rounding(runs / ranks / case, runs / "1" / case)


@pytest.mark.parametrize("ranks", "13")
def test_saved_on_two_ranks_and_resumed_on_another_number(ranks, runs):
    resumed, unbroken = runs / ranks / "resumed", runs / "1" / "ppo"
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=2e-5, rtol=0)
    for ours, theirs in zip(metrics(resumed), metrics(unbroken), strict=True):  # the first half had an extra evaluation
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize("case", ["ppo", "tied", "lora with a critic"])
def test_a_checkpoint_of_three_ranks_is_a_model(case, runs):
    names = [runs / "3" / case / "checkpoints" / "step-4", runs / "3" / case]
    torch.testing.assert_close(*(open_model(str(name)).load().state_dict() for name in names), atol=0, rtol=0)


def test_the_launcher_for_systems_without_torchrun_gives_the_same_run(runs, model, tmp_path):
    run(*torchrun(2, own_launcher=True), "train.py", *flags(**COMMON, model=model, out=tmp_path))
    assert_identical_runs(tmp_path, runs / "2" / "grpo")


def test_dapo_really_refilled(runs):
    assert sum(row.get("groups_dropped", 0) for row in metrics(runs / "3" / "dapo")) > 4


@pytest.mark.parametrize("case", ["bf16", "bf16 lora", "float16"])
def test_16_bits_are_cast_as_on_one_process_and_the_first_ratio_is_one(case, runs):
    alone, sharded = (metrics(runs / ranks / case) for ranks in "12")
    assert sharded[1]["reward"] == alone[1]["reward"]
    assert sharded[1]["grad_norm"] == pytest.approx(alone[1]["grad_norm"], rel=0.02)
    assert all(row["epoch_1/drift/k2"] == 0 and row["gap/max"] < 0.1 for row in sharded[1:])


def test_every_parameter_changes_after_an_evaluation_and_tied_embeddings_stay_one(runs):
    before, after = Pretrained(runs / "tied").load(), Pretrained(runs / "2" / "tied").load()
    assert not any(torch.equal(a, b) for a, b in zip(before.parameters(), after.parameters(), strict=True))
    assert after.head is None and "lm_head.weight" not in weights(runs / "2" / "tied")


def test_one_of_five_held_out_problems_on_two_ranks_is_a_fifth(runs):
    (row,) = metrics(runs / "2" / "held out")
    assert (row["eval/reward"], row["eval/problems"]) == (0.2, 5)


def test_each_rank_holds_and_writes_half_of_the_weights_and_the_optimizer(runs):
    def count(ranks, rank):
        shard = runs / ranks / "ppo" / "checkpoints" / "step-4" / f"rank-{rank}.safetensors"
        return sum(tensor.numel() for tensor in load_file(shard).values())

    assert count("2", 0) + count("2", 1) == count("1", 0)
    assert count("2", 0) == pytest.approx(count("2", 1), rel=0.01)


def test_balancing_by_tokens_is_logged_and_helps(runs):
    rows = list(run_folder.read_log(runs / "3" / "reinforce" / "metrics.jsonl"))[1:]
    before, after = (sum(r[f"balance/{x}_max"] - r[f"balance/{x}_min"] for r in rows) for x in ("before", "after"))
    assert after < before


def test_offloading_on_one_process_changes_nothing(runs, model, tmp_path):
    assert_same_run_up_to_rounding(train(model, tmp_path, **COMMON | CASES["offloaded"]), runs / "1" / "offloaded")


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a virtual cable and to nothing else."""
    a, b = hosts = [f"nanorl{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or run("ip", "netns", "add", a, status=None).returncode:
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        run("ip", "netns", "add", b)
        run("ip", "-n", a, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", b)
        for number, host in enumerate(hosts, 1):
            run("ip", "-n", host, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            for link in ("lo", "cable"):
                run("ip", "-n", host, "link", "set", link, "up")
        yield hosts
    finally:
        for host in hosts:
            run("ip", "netns", "delete", host, status=None)


def test_two_hosts_train_together(two_hosts, runs, model, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "192.0.2.1"]
    script = ["train.py", *flags(**COMMON, model=model, out=tmp_path)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
    nodes = [
        subprocess.Popen(["ip", "netns", "exec", host, *launch, "--node-rank", str(rank), *script], cwd=ROOT, env=env)
        for rank, host in enumerate(two_hosts)
    ]
    try:
        assert [node.wait(timeout=120) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert (tmp_path / "checkpoints" / "step-4" / "rank-1.safetensors").is_file()
    assert_same_run_up_to_rounding(tmp_path, runs / "1" / "grpo")
