"""Every family on the default device: `python -m tests.gpu_families`. It prints a row for each check.

The scheduler, with its kernels and CUDA graphs, must agree with the plain sampler and with the trainer.
"""

import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch

from nanorl import Hyperparameters, Learner, LoRA, Rollouts, Trainer, token_logprobs
from nanorl.engine import graphs, scheduler, self_check
from nanorl.losses.grpo import GRPO
from nanorl.pretrained import Pretrained
from nanorl.run import hardware
from tests.families import CONFIGS, episodes_of_many_lengths, random_family

HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 88}  # one shape, so Triton compiles once
MEAN_GAP = {torch.float32: 1e-4, torch.bfloat16: 0.05, torch.float16: 0.01}  # nats a token


def gap(batch, logp):
    return float((batch.sampler_logp - logp)[batch.acted].abs().mean())


def gradient(net, batch):
    logp, _ = token_logprobs(net, batch)
    parts = torch.autograd.grad(logp.sum(), list(net.parameters()))
    return logp.detach().to("cpu"), torch.cat([part.flatten().float() for part in parts]).to("cpu")


def agreement(source, device, dtype):
    """The reference is the trainer in float32 on the CPU, which the parity tests compare with transformers."""
    net, exact = source.load(dtype, device), source.load()
    with mock.patch.object(scheduler, "is_needed", return_value=False):
        plain = Rollouts.of(episodes_of_many_lengths(net), torch.device("cpu"))
    with mock.patch.object(graphs, "record", wraps=graphs.record) as record:
        episodes = episodes_of_many_lengths(net, max_rows=7)
    scheduled = Rollouts.of(episodes, torch.device("cpu"))
    logp, ours = gradient(net, Rollouts.of(episodes, device))
    exact_logp, expected = gradient(exact, scheduled)
    with torch.no_grad():
        gaps = {"plain": gap(plain, token_logprobs(exact, plain)[0])}
    gaps |= {"scheduler": gap(scheduled, exact_logp), "scheduler to trainer": gap(scheduled, logp)}
    error = float((ours - expected).norm() / expected.norm())
    report = ", ".join(f"{name} {value:.1e}" for name, value in gaps.items()) + f", gradient {error:.1e}"
    assert all(value < MEAN_GAP[dtype] for value in gaps.values()) and error < 5 * MEAN_GAP[dtype], report
    return f"{report}, {record.call_count} graphs"


def grpo_steps(source, device, dtype):
    for lora in (None, LoRA(2)):
        learner = Learner(source.arch, source.weight, device, dtype, lr=1e-3, lora=lora, recompute=bool(lora))
        trainer, before = (
            Trainer(GRPO, Hyperparameters(mini_batches=1), learner),
            learner.unsharded().blocks[-1].state_dict(),
        )
        before = {name: value.clone() for name, value in before.items()}
        for _ in range(2):  # the second samples from the new weights
            batch = Rollouts.of(episodes_of_many_lengths(learner.unsharded()), device)
            with torch.no_grad():
                distance = gap(batch, token_logprobs(learner.model, batch)[0])
            assert distance < MEAN_GAP[dtype], distance
            trainer.step(batch)
        after = learner.unsharded().blocks[-1].state_dict()
        assert learner.steps == 2 and any(not torch.equal(after[name], before[name]) for name in before)
    return f"gap after a step {distance:.1e}"


def checks(folder, kind, half=torch.bfloat16):
    source = Pretrained(random_family(folder / kind, kind, **HEADS))
    device = hardware.choose_device("auto", source.arch)
    yield "float32", lambda: agreement(source, device, torch.float32)
    yield "16 bits", lambda: agreement(source, device, half)
    yield "GRPO", lambda: grpo_steps(source, device, half)


def main():
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[1:] or CONFIGS:
            for title, check in checks(Path(folder), kind):
                began = time.perf_counter()
                try:
                    outcome = f"ok      {check()}"
                except Exception:
                    outcome, failures = f"FAILED\n{traceback.format_exc(-8)}", failures + 1
                print(f"{kind:17} {title:8} {time.perf_counter() - began:4.1f} s  {outcome}", flush=True)
    print(f"{failures} failed. Fast paths that fell back: {', '.join(self_check.failed) or 'none'}.")
    sys.exit(bool(failures or self_check.failed))


if __name__ == "__main__":
    main()
