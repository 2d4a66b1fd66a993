"""Launches and waits for a decode step and for a micro-batch: `python -m tests.simulated_gpu.counts [H100 | T4]`.

These are counts on a simulated card, and no times. One of PyTorch's operations counts as one launch, although a real
card needs several kernels for some. Each figure is the difference of two runs, so what a batch does once cancels.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from nanorl import Hyperparameters, Rollouts
from nanorl.engine import chunked_logits
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses.built_in import BUILT_IN
from nanorl.pretrained import Pretrained
from nanorl.sampler import generate
from tests.simulated_gpu import simulated_card
from tests.simulated_gpu.card import MODELS
from tests.support import random_model

LAYERS = 16
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "weight_std": 0.02}  # a Llama
COLUMNS = ("launches in graphs", "launches", "waits")
PROMPTS, GROUP, STEPS = [[1] * 8, [2] * 8], 2, 32


def table(card, folder, layers=LAYERS):
    """A title -> a figure for each of the COLUMNS."""
    source = Pretrained(random_model(folder / "model", num_hidden_layers=layers, **SHAPE))
    device, dtype = torch.device("cuda", 0), torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    learner = Learner(source.arch, source.weight, device, dtype, lr=1e-6)

    def counted(work, size):
        card.counts.clear()
        work(size)
        return [card.counts[name] for name in COLUMNS]

    def for_one_more(work, few, many):
        for size in (few, many):  # this checks the kernels, and records the graphs
            work(size)
        pairs = zip(counted(work, few), counted(work, many), strict=True)
        return [(larger - smaller) / (many - few) for smaller, larger in pairs]

    def sample(steps):
        return generate(learner.model, PROMPTS, range(2), max_new_tokens=steps, stop_ids=(), samples=GROUP)

    def trainer(micro_batches):
        """With two epochs, the old log-probs need a pass without gradients."""
        tokens = int(batch.length.sum()) // micro_batches
        hp = Hyperparameters(group_size=GROUP, epochs=2, mini_batches=1, micro_batch_tokens=tokens)
        return Trainer(BUILT_IN["grpo"], hp, learner)

    batch = Rollouts.of(sample(STEPS), device)
    batch = replace(batch, score=torch.arange(len(batch), device=device).float())
    with mock.patch.object(chunked_logits, "CHUNK_LOGITS", 0):  # as with a real vocabulary, the kernels are used
        batch = trainer(1).compute_advantages(batch)
        return {
            "a decode step": for_one_more(sample, STEPS, 2 * STEPS),
            "a micro-batch without gradients": for_one_more(lambda n: trainer(n).compute_advantages(batch), 1, 2),
            "a micro-batch with gradients": for_one_more(lambda n: trainer(n).update(batch), 1, 2),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", nargs="?", choices=MODELS, default="H100")
    with tempfile.TemporaryDirectory() as folder, simulated_card(parser.parse_args().card) as card:
        rows = table(card, Path(folder))
    print(f"Counted on a {card.name}, which is no real GPU, for a model with {LAYERS} layers.")
    print(f"{'':32}{'launches in a graph':>21}{'other launches':>16}{'waits':>8}")
    for title, (in_graph, others, waits) in rows.items():
        print(f"{title:32}{in_graph:21,.0f}{others:16,.0f}{waits:8.2f}")


if __name__ == "__main__":
    main()
