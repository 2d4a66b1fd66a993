"""What did the sentiment recipe learn? `python benchmarks/sentiment.py runs/sft runs/ppo`

Each model continues the same held-out openings. The judge is a classifier that no stage of training saw, and needs
transformers. The KL is from the first model.
"""

import argparse
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import torch

from nanorl import Config, Rollouts, UserError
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


def main() -> None:
    from transformers import pipeline

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="run folders, the starting model first")
    parser.add_argument("--data", type=Path, help="as for train.py; without it, the sentences are downloaded")
    given = parser.parse_args()
    config, sources = Config(recipe="sentiment", reward="answer"), [Pretrained(name) for name in given.models]
    held_out = sentiment.load(given.data, pairs=False, settings=config).held_out
    openings = list(dict.fromkeys(str(problem.prompt) for problem in held_out))
    judge, reference = pipeline("text-classification", JUDGE, device="cpu"), sources[0].load()

    def positive(texts: list[str]) -> str:
        share = sum(verdict["label"] == "POSITIVE" for verdict in judge(texts, batch_size=32)) / len(texts)
        low, high = wilson(share, len(texts))
        return f"{share:.1%} ({100 * low:.1f} to {100 * high:.1f})"

    print(f"{len(openings)} held-out openings, with 95% intervals\n")
    print("| Model | Positive | With its opening | KL | Distinct word pairs | Tokens | Example |\n" + "|---" * 7 + "|")
    for name, source in zip(given.models, sources, strict=True):
        tokenizer = source.tokenizer
        episodes = generate(
            source.load(),
            [replace(tokenizer, raw=True).encode_prompt(opening) for opening in openings],
            range(len(openings)),
            max_new_tokens=config.max_new_tokens,
            stop_ids=tokenizer.stop_ids,
            temperature=config.temperature,
        )
        texts, batch = [tokenizer.text(e.completion) for e in episodes], Rollouts.of(episodes, torch.device("cpu"))
        whole = [opening + text for opening, text in zip(openings, texts, strict=True)]
        print(
            f"| {name} | {positive(texts)} | {positive(whole)} | {mean_kl(batch, reference, config.temperature):.1f} "
            f"| {distinct_pairs(texts):.0%} | {batch.acted.sum() / len(batch):.1f} | {texts[0]!r} |"
        )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
