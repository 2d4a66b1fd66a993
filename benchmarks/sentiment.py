"""What did the sentiment recipe learn? This judges its models, for the table `rlhf` of tables.py.

Each model continues the same held-out openings. The judge is a classifier that no stage of training saw, and needs
transformers. The KL is from the first model.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from nanorl import Config, Rollouts
from nanorl.engine.batching import map_rows
from nanorl.logprobs import token_logprobs
from nanorl.model import Transformer
from nanorl.pretrained import Pretrained
from nanorl.report.headline import wilson
from nanorl.sampler import generate
from nanorl.tasks import sentiment

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def distinct_pairs(texts: list[str], count: int = 2000) -> float:
    """The share of different ones among the first `count` pairs of neighbouring words. More text would lower it."""
    pairs = [pair for text in texts for pair in itertools.pairwise(text.split())][:count]
    return len(set(pairs)) / max(1, len(pairs))


@torch.no_grad()
def mean_kl(batch: Rollouts, reference: Transformer, temperature: float) -> float:
    ref_logp = map_rows(lambda rows: token_logprobs(reference, rows, temperature)[0], batch, 4096)
    return float((batch.sampler_logp - ref_logp).sum(-1).mean())


def judged(models: dict[str, Path], data: str | None, most_openings: int | None) -> Iterator[list[str]]:
    """For each model: its label, the share of positive continuations with its interval, the KL, and the diversity."""
    from transformers import pipeline

    config = Config(recipe="sentiment", reward="answer")
    held_out = sentiment.load(Path(data) if data else None, pairs=False, settings=config).held_out
    openings = list(dict.fromkeys(str(problem.prompt) for problem in held_out))[:most_openings]
    sources = {label: Pretrained(folder) for label, folder in models.items()}
    judge, reference = pipeline("text-classification", JUDGE, device="cpu"), next(iter(sources.values())).load()

    for label, source in sources.items():
        tokenizer = source.tokenizer
        episodes = generate(
            source.load(),
            [replace(tokenizer, raw=True).encode_prompt(opening) for opening in openings],
            range(len(openings)),
            max_new_tokens=config.max_new_tokens,
            stop_ids=tokenizer.stop_ids,
            temperature=config.temperature,
        )
        texts = [tokenizer.text(episode.completion) for episode in episodes]
        share = sum(verdict["label"] == "POSITIVE" for verdict in judge(texts, batch_size=32)) / len(texts)
        low, high = wilson(share, len(texts))
        kl = mean_kl(Rollouts.of(episodes, torch.device("cpu")), reference, config.temperature)
        yield [
            label,
            f"{share:.1%} ({100 * low:.1f} to {100 * high:.1f})",
            f"{kl:z.1f}",
            f"{distinct_pairs(texts):.0%}",
        ]
