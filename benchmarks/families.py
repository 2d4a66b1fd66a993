"""Qwen3.5 and a mixture of experts against transformers, on this CPU: `python benchmarks/families.py`.

Each model has a few layers of its real size, with random weights. Its vocabulary is cut by as much as its layers are,
so that the output matrix has its real share of the work. The update is the forward and backward pass of the sampled
tokens' log-probs. The optimizer is left out, since it would be the same on both sides. It needs about 16 GB of RAM.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from turns import CPU, DTYPE, conclude

from nanorl import Episode, Rollouts, generate, token_logprobs
from nanorl.pretrained import Pretrained
from nanorl.run import hardware

PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 64, 64
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B, 4 of 24 layers": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "vocab_size": 248_320 * 4 // 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B, 2 of 48 layers": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "vocab_size": 151_936 * 2 // 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 8, "vocab_size": 100, "head_dim": 16}
Work = Callable[[], object]


def sides(config: dict[str, Any], folder: str) -> dict[str, tuple[Work, Work]]:
    """For each phase, our work and theirs."""
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), dtype=DTYPE)
    theirs.eval().save_pretrained(folder)
    ours = Pretrained(folder).load(DTYPE)
    prompts = torch.randint(config["vocab_size"], (PROMPTS, PROMPT_TOKENS))
    completions = torch.randint(config["vocab_size"], (PROMPTS * GROUP, NEW_TOKENS)).tolist()
    episodes = [Episode(prompts[row // GROUP].tolist(), row // GROUP, ids) for row, ids in enumerate(completions)]
    batch = Rollouts.of(episodes, CPU)

    def we_sample() -> None:
        generate(ours, prompts.tolist(), range(PROMPTS), max_new_tokens=NEW_TOKENS, stop_ids=(), samples=GROUP)

    def they_sample() -> None:
        theirs.generate(prompts, do_sample=True, top_k=0, num_return_sequences=GROUP, max_new_tokens=NEW_TOKENS)

    def we_update() -> None:
        token_logprobs(ours, batch)[0].sum().backward()
        ours.zero_grad()

    def they_update() -> None:
        logits = theirs(batch.tokens[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
        logits.float().log_softmax(-1).gather(-1, batch.tokens[:, -NEW_TOKENS:, None]).sum().backward()
        theirs.zero_grad()

    return {"Sampling": (we_sample, they_sample), "Forward and backward": (we_update, they_update)}


def seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns for each side; the fastest counts")
    parser.add_argument("--small", action="store_true", help="only check that it runs: the figures mean nothing")
    parser.add_argument("--json", action="store_true", help="end with one JSON object")
    given = parser.parse_args()
    hardware.reuse_freed_memory()  # for both sides
    transformers.logging.disable_progress_bar()
    fastest: dict[str, dict[str, list[float]]] = {name: {} for name in MODELS}
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            for phase, works in sides(config | (SMALL if given.small else {}), folder).items():
                rounds = [[seconds(work) for work in works] for _ in range(given.rounds)]
                ours, theirs = fastest[name][phase] = list(map(min, zip(*rounds, strict=True)))
                print(f"{name}, {phase}: {ours:.1f} s, and {theirs:.1f} s in transformers", flush=True)
    work = f"{PROMPTS} prompts of {PROMPT_TOKENS} tokens, each with {GROUP} completions of {NEW_TOKENS}"
    conclude(f"{work}, on {torch.get_num_threads()} threads", {"seconds": fastest}, given.json)


if __name__ == "__main__":
    main()
