"""Every family with the kernels, FlashAttention and CUDA graphs."""

import pytest
import torch

from nanorl.engine import self_check
from nanorl.storage.run_folder import read_log
from tests import gpu_families
from tests.families import CONFIGS
from tests.simulated_gpu import simulated_card
from tests.support import train

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize("kind", CONFIGS)
def test_on_an_h100_the_sampler_replays_graphs_and_agrees_with_the_trainer(kind, tmp_path):
    with simulated_card("H100") as card:
        dict(gpu_families.checks(tmp_path, kind))["16 bits"]()
        out = train(tmp_path / kind, tmp_path / "run", device="cuda", dtype="bfloat16", steps=2, eval_problems=1)
        assert card.counts["replays"] > 60 and not self_check.failed
    assert all(row["speed/mfu"] > 0 and row["gap/mean"] < 0.05 for row in list(read_log(out / "metrics.jsonl"))[1:])


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_moe", "qwen3_5_text"])
def test_on_a_t4_they_train_in_float16(kind, tmp_path):
    with simulated_card("T4") as card:
        dict(gpu_families.checks(tmp_path, kind, torch.float16))["GRPO"]()
        assert bool(card.counts["replays"]) == (kind != "qwen3_moe") and not self_check.failed
