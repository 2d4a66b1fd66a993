"""The defaults that follow the device, and the memory estimate."""

import platform
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nanorl import Architecture, Config, UserError
from nanorl.run import hardware, memory
from nanorl.run.memory import GB
from nanorl.storage import run_folder
from nanorl.support.given import given
from tests.support import CPU, resume, run, train

CUDA = torch.device("cuda")
T4, COLAB_RAM = 15.8 * GB, 13 * GB
QWEN = {"vocab": 151_936, "layers": 28, "head_dim": 128, "tied": True}
QWEN_1_5B = Architecture(**QWEN, width=1536, heads=12, kv_heads=2, mlp_width=8960)
QWEN3_0_6B = Architecture(**QWEN, width=1024, heads=16, kv_heads=8, mlp_width=3072, qk_norm=True)


def test_apples_gpu_is_used_only_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.choose_device("auto", QWEN_1_5B) == CPU
    assert hardware.choose_device("mps", QWEN_1_5B).type == "mps"


@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "for the CPU only"), ("13.0", "CUDA 13.0.* newer driver than 550.54")]
)
def test_a_card_that_torch_cannot_use_is_pointed_out(cuda, cause, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="Tesla T4, 550.54\n"))
    assert hardware.choose_device("auto", QWEN_1_5B) == CPU
    assert "has a GPU (Tesla T4)" in capsys.readouterr().err
    with pytest.raises(UserError, match=cause):
        hardware.choose_device("cuda", QWEN_1_5B)

    hardware.choose_device("cpu", QWEN_1_5B)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware.choose_device("auto", QWEN_1_5B)
    assert not capsys.readouterr().err


def on_a_gpu(config, arch=QWEN_1_5B):
    return memory.estimate(config, arch, device="cuda", itemsize=2, ranks=1, prompt=256, sampler_rows=48)


def test_on_colab_offloading_does_not_fit_in_ram_and_lora_is_the_first_advice():
    config = Config(model="any", task="gsm8k", kl_coef=0.01, activation_checkpointing=True)
    assert "will not fit. Try these, in this order: --lora-rank 8" in on_a_gpu(config).describe(T4, COLAB_RAM)
    offloaded = on_a_gpu(replace(config, offload_optimizer=True))
    assert offloaded.host_total > 25 * GB and "will not fit in RAM" in offloaded.describe(T4, COLAB_RAM)
    assert on_a_gpu(replace(config, lora_rank=8)).fits(T4, COLAB_RAM)


def test_the_padded_batch_counts_in_full_on_every_rank():
    config = Config(recipe="tool-math", data="train.parquet", eval_data="test.parquet")
    needed = memory.estimate(config, QWEN_1_5B, device="cuda", itemsize=2, ranks=8, prompt=2048, sampler_rows=48)
    assert needed.held["the padded batch"] > 186 * 512 * 16 * (2048 + 10240)  # an H100 held 186 bytes for each cell
    assert "lower --prompts-per-step" in needed.advice


def test_the_t4_recipe_is_estimated_to_fit():
    assert on_a_gpu(Config(recipe="gsm8k-qwen3-lora"), QWEN3_0_6B).fits(0.8 * T4, 0.8 * COLAB_RAM)


def test_the_micro_batch_grows_with_a_gpus_free_memory_unless_someone_has_chosen_it(tmp_path):
    def size(free_gb, device=CUDA, **settings):
        config = Config(model="any", task="gsm8k", lora_rank=8, prompts_per_step=64, **settings)
        fitted = memory.with_fitting_micro_batch(config, partial(on_a_gpu, arch=QWEN3_0_6B), device, free_gb * GB)
        assert given(fitted) == given(config)
        return fitted.micro_batch_tokens

    assert size(6) < 2048 < size(24) < size(80)
    assert size(80, CPU) == 2048 and size(6, CPU) == size(6)
    assert size(80, micro_batch_tokens=2048) == 2048
    assert size(80, recipe="gsm8k-qwen-0.5b") == 4096
    (tmp_path / "mine.toml").write_text("micro-batch-tokens = 2048")
    assert size(80, recipe=tmp_path / "mine.toml") == 2048
    assert size(1) == 512  # nothing fits, and this comes closest


def test_short_prompts_among_long_ones_raise_the_estimate():
    config = Config(model="any", task="gsm8k", lora_rank=8, prompts_per_step=32, micro_batch_tokens=16384)
    estimate = partial(memory.estimate, config, QWEN3_0_6B, device="cuda", itemsize=2, ranks=1, sampler_rows=8)
    mixed = estimate(prompt=512, shortest_prompt=50)
    assert mixed.total >= estimate(prompt=50).total > 1.3 * estimate(prompt=512).total
    assert mixed.phases[memory._UPDATING] == estimate(prompt=50).phases[memory._UPDATING]


def test_a_run_saves_the_micro_batch_that_it_chose_and_a_resume_keeps_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MICRO_BATCH_SIZES", (512,))
    train(model, tmp_path, steps=1)
    monkeypatch.undo()
    assert run_folder.saved_config(resume(tmp_path, steps=2))["settings"]["micro_batch_tokens"] == 512


@pytest.mark.integration
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_an_evaluation_returns_the_memory_that_the_heap_has_kept(tmp_path):
    script = f"""
import resource, torch, nanorl
from nanorl.run import hardware

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

hardware.reuse_freed_memory()
torch.ones(250_000_000)  # 1 GB, freed at once
before = resident()
nanorl.train(nanorl.Config(steps=1, start_accuracy=0, eval_problems=2, device="cpu", out={str(tmp_path)!r}))
print(before - resident())
"""
    assert int(run(sys.executable, "-c", script).stdout.split()[-1]) > 0.6e9
