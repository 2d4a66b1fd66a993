"""One GRPO step, here and in TRL: `python benchmarks/step.py`. It needs trl, and nothing else running.

SmolLM2-135M-Instruct answers GSM8K's first prompts: 4 prompts x 8 samples of up to 128 tokens, a KL of 0.001, and one
update. Each side's first step is not counted. The speedup is per sampled token, since the sides' answers differ.
With --lora-rank, both sides train adapters on every linear layer of the blocks.
"""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from floor import floor
from peer import SAMPLERS, Tuning, peft_config, sampler_settings, train_in_turns, trl_settings
from turns import (
    ALLOCATOR,
    DTYPE,
    GROUP,
    KL,
    MODEL,
    NEW_TOKENS,
    PROMPTS,
    Turn,
    conclude,
    flags,
    questions,
    take_turns,
    timed_steps,
    varied,
)

import nanorl
from nanorl import collect
from nanorl.pretrained import Pretrained


def run_ours(
    asked: list[Any],
    turn: Turn,
    prompts: int = PROMPTS,
    lora_rank: int = 0,
    dtype: str = "auto",
    new_tokens: int = NEW_TOKENS,
) -> None:
    """A run like that of the training command, with its default memory settings."""
    folder = Path(tempfile.mkdtemp())
    data = folder / "rows.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": question}) for question in asked), encoding="utf-8")
    config = nanorl.Config(
        model=MODEL,
        data=data,
        eval_data=data,
        reward=varied,
        prompts_per_step=prompts,
        group_size=GROUP,
        max_new_tokens=new_tokens,
        kl_coef=KL,
        mini_batches=1,
        lora_rank=lora_rank,
        dtype=dtype,
        device="cpu",
        out=folder / "run",
        quiet=True,
    )
    with mock.patch.object(collect, "stream", lambda rows, seed, places: [rows[i % len(rows)] for i in places]):
        timed_steps(config, turn.begin, lambda run: turn.end(sum(e.action_count for e in run.source.episodes)))


def run_trl(asked: list[Any], turn: Turn, tuning: Tuning, lora_rank: int, dtype: torch.dtype, new_tokens: int) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    longest_prompt = max(len(ids) for ids in map(Pretrained(MODEL).tokenizer.encode_prompt, asked))
    config = GRPOConfig(
        per_device_train_batch_size=tuning.rows,
        gradient_accumulation_steps=PROMPTS * GROUP // tuning.rows,
        num_generations=GROUP,
        max_completion_length=new_tokens,
        beta=KL,
        max_steps=100,
        shuffle_dataset=False,
        **trl_settings(dtype),
        **sampler_settings(tuning.sampler, PROMPTS * GROUP, longest_prompt + new_tokens),
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in asked])
    train_in_turns(GRPOTrainer(MODEL, varied, config, data, peft_config=peft_config(lora_rank)), turn)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--trl-rows", type=int, default=4, choices=[1, 2, 4, 8, 16, 32], help="in its micro-batch")
    parser.add_argument("--trl-sampler", default="static", choices=SAMPLERS)
    parser.add_argument("--lora-rank", type=int, default=0, help="on both sides")
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", "bfloat16", "float32"], help="on both sides; auto is the faster one"
    )
    given = parser.parse_args()
    dtype = DTYPE if given.dtype == "auto" else getattr(torch, given.dtype)
    asked, turn = questions(given.data)[: PROMPTS * (given.rounds + 1)], Turn(warm_up=True)
    asked, new_tokens = (["Hi"] * len(asked), 2) if given.small else (asked, NEW_TOKENS)
    if given.side == "TRL":
        return run_trl(asked, turn, Tuning(given.trl_rows, given.trl_sampler), given.lora_rank, dtype, new_tokens)
    if given.side:
        return run_ours(asked, turn, lora_rank=given.lora_rank, dtype=given.dtype, new_tokens=new_tokens)
    figures = take_turns(["nanorl", "TRL"], given.rounds, {"TRL": ALLOCATOR})
    tokenizer, ours = Pretrained(MODEL).tokenizer, figures["nanorl"]
    prompt_tokens = sum(len(tokenizer.encode_prompt(question)) for question in asked[PROMPTS:]) / given.rounds
    passes = 3 if given.lora_rank else 4  # the reference, a forward pass, and a backward pass
    least = floor(prompt_tokens, ours["tokens"], PROMPTS * GROUP, passes, dtype=dtype)
    ratios = {"speedup": ours["rate"] / figures["TRL"]["rate"], "floor_ratio": ours["seconds"] / least}
    words = (
        f"{ratios['speedup']:.2f} times TRL's speed, and {ratios['floor_ratio']:.2f} times the floor of {least:.1f} s"
    )
    conclude(words, figures | ratios | {"floor": least}, given.json, dtype)


if __name__ == "__main__":
    main()
