"""One GRPO step, here and in TRL: `python benchmarks/step.py`. It needs trl, and nothing else running.

SmolLM2-135M-Instruct answers GSM8K's first prompts: 4 prompts x 8 samples of up to 128 tokens, a KL of 0.001, and one
update. Each side's first step is not counted. The speedup is per sampled token, since the sides' answers differ.
With --lora-rank, both sides train adapters on every linear layer of the blocks.
"""

import functools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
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
)

import nanorl
from nanorl import collect
from nanorl.engine import packed_weights
from nanorl.pretrained import Pretrained
from nanorl.run import hardware, memory


def varied(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """It differs within every group, so that neither side can skip a row."""
    return [float(row % GROUP) for row in range(len(completion_ids))]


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
        reward=f"{__file__}:varied",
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


def peft_config(lora_rank: int) -> Any:
    """PEFT's settings for the adapters that --lora-rank makes."""
    from peft import LoraConfig

    if not lora_rank:
        return None
    alpha = int(nanorl.LoRA(lora_rank).alpha)
    return LoraConfig(r=lora_rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")


def trl_config(dtype: torch.dtype = DTYPE, **settings: Any) -> Any:
    """With no recomputation, and no float32 copy of bf16 weights."""
    from trl import GRPOConfig

    return GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        model_init_kwargs={"dtype": str(dtype).removeprefix("torch.")},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )


def run_trl(
    asked: list[Any], turn: Turn, rows_at_once: int, lora_rank: int, dtype: torch.dtype, new_tokens: int
) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOTrainer

    tokens = []

    def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return varied(completion_ids)

    callback = TrainerCallback()
    callback.on_step_begin = lambda *_, **__: turn.begin()
    callback.on_step_end = lambda *_, **__: turn.end(tokens[-1])
    config = trl_config(
        dtype,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=PROMPTS * GROUP // rows_at_once,
        num_generations=GROUP,
        max_completion_length=new_tokens,
        beta=KL,
        max_steps=100,
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in asked])
    adapters = peft_config(lora_rank)
    GRPOTrainer(MODEL, reward, args=config, train_dataset=data, callbacks=[callback], peft_config=adapters).train()


def matrix_rate(rows: int, dtype: torch.dtype) -> float:
    """FLOP/s of the model's widest product, by the faster of PyTorch's two ways, with the matrix in the cache."""
    x, weight = torch.randn(rows, 576).to(dtype), torch.randn(3072, 576).to(dtype)
    products: list[Any] = [functools.partial(torch.nn.functional.linear, weight=weight)]
    products += [packed_weights.PackedLinear(weight)] if packed_weights.packing_works(dtype) else []

    def seconds(product: Any) -> float:
        began = time.perf_counter()
        product(x)
        return time.perf_counter() - began

    return 2 * rows * weight.numel() / min(statistics.median(seconds(p) for _ in range(50)) for p in products)


def floor(prompt_tokens: float, new_tokens: float, lora_rank: int, dtype: torch.dtype) -> float:
    """Seconds for the products alone: sampling, the reference, and a forward and a backward pass.

    The backward pass counts as two forward ones, or as one if the weights are frozen.
    """
    passes = 3 if lora_rank else 4
    hardware.reuse_freed_memory()
    arch = Pretrained(MODEL).arch
    weights = memory.parameter_count(arch)
    prefill, decode = 2 * (weights - arch.vocab * arch.width) * prompt_tokens, 2 * weights * new_tokens
    large_products = prefill + passes * (prefill + decode)
    return decode / matrix_rate(PROMPTS * GROUP, dtype) + large_products / matrix_rate(2048, dtype)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--trl-rows", type=int, default=4, choices=[1, 2, 4, 8, 16, 32], help="in its micro-batch")
    parser.add_argument("--lora-rank", type=int, default=0, help="on both sides")
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", "bfloat16", "float32"], help="on both sides; auto is the faster one"
    )
    given = parser.parse_args()
    dtype = DTYPE if given.dtype == "auto" else getattr(torch, given.dtype)
    asked, turn = questions(given.data)[: PROMPTS * (given.rounds + 1)], Turn(warm_up=True)
    asked, new_tokens = (["Hi"] * len(asked), 2) if given.small else (asked, NEW_TOKENS)
    if given.side == "TRL":
        return run_trl(asked, turn, given.trl_rows, given.lora_rank, dtype, new_tokens)
    if given.side:
        return run_ours(asked, turn, lora_rank=given.lora_rank, dtype=given.dtype, new_tokens=new_tokens)
    figures = take_turns(["nanorl", "TRL"], given.rounds, {"TRL": ALLOCATOR})
    tokenizer, ours = Pretrained(MODEL).tokenizer, figures["nanorl"]
    prompt_tokens = sum(len(tokenizer.encode_prompt(question)) for question in asked[PROMPTS:]) / given.rounds
    least = floor(prompt_tokens, ours["tokens"], given.lora_rank, dtype)
    ratios = {"speedup": ours["rate"] / figures["TRL"]["rate"], "floor_ratio": ours["seconds"] / least}
    words = (
        f"{ratios['speedup']:.2f} times TRL's speed, and {ratios['floor_ratio']:.2f} times the floor of {least:.1f} s"
    )
    conclude(words, figures | ratios | {"floor": least}, given.json, dtype)


if __name__ == "__main__":
    main()
