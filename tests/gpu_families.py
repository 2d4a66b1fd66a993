"""The checks of each family in `make gpu-check`.

The scheduler, with its kernels and CUDA graphs, must agree with the plain sampler and with the trainer.
"""

from unittest import mock

import torch

from nanorl import Hyperparameters, Learner, LoRA, Rollouts, Trainer, token_logprobs
from nanorl.engine import graphs, scheduler
from nanorl.losses.grpo import GRPO
from nanorl.pretrained import Pretrained
from tests.families import episodes_of_many_lengths, random_family

HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 88}  # one shape, so Triton compiles once
MEAN_GAP = {torch.float32: 1e-4, torch.bfloat16: 0.05, torch.float16: 0.01}  # nats a token


def model_of(folder, kind):
    return Pretrained(random_family(folder / kind, kind, **HEADS))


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


def whole(folder, kind, device, half):
    """A row of the table, with its figures for 16 bits."""
    source = model_of(folder, kind)
    agreement(source, device, torch.float32)
    grpo_steps(source, device, half)
    return agreement(source, device, half)
