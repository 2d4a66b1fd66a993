"""TRL's side of the speed benchmarks, with the settings that make it fastest on a CPU."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from turns import DTYPE, Turn

import nanorl
from nanorl.collect import stream

SAMPLERS = ("plain", "static", "continuous")  # `generate`, the same with a static cache, and continuous batching
PAGE = 32  # tokens. Continuous batching shares only whole pages between prompts, and its default is 256.
# TRL parses tool calls only for the chat templates that it knows. This describes Granite's.
GRANITE_RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close_pattern": r"</tool_call>\s*",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close_pattern": r"<\|end_of_text\|>\s*", "content": "text"},
    },
}
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Tuning:
    """What may change TRL's speed, and not its result."""

    rows: int = 4  # in a micro-batch; a pair counts as one
    sampler: str = "static"


def peft_config(lora_rank: int, task: str = "CAUSAL_LM") -> Any:
    """PEFT's settings for the adapters that --lora-rank makes."""
    from peft import LoraConfig

    if not lora_rank:
        return None
    alpha = int(nanorl.LoRA(lora_rank).alpha)
    return LoraConfig(r=lora_rank, lora_alpha=alpha, target_modules="all-linear", task_type=task)


def trl_settings(dtype: torch.dtype = DTYPE) -> dict[str, Any]:
    """For every trainer: no recomputation, no float32 copy of bf16 weights, and no checkpoints."""
    return {
        "output_dir": tempfile.mkdtemp(),
        "model_init_kwargs": {"dtype": str(dtype).removeprefix("torch.")},
        "use_cpu": True,
        "bf16": dtype == torch.bfloat16,  # autocast, without which PEFT would compute its adapters in float32
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def paged_cache(rows: int, longest_row: int) -> dict[str, int]:
    """For continuous batching. Without a size, its cache takes half of the machine's memory."""
    return {"page_size": PAGE, "num_blocks": rows * (math.ceil(longest_row / PAGE) + 1), "max_batch_tokens": 512}


def sampler_settings(sampler: str, rows: int, longest_row: int) -> dict[str, Any]:
    if sampler == "continuous":
        return {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": paged_cache(rows, longest_row),
        }
    return {"cache_implementation": "static" if sampler == "static" else None}


def batches_of(rows: Rows, config: nanorl.Config) -> Rows:
    """The batches that nanorl draws from these rows. Each is sorted by length, so that TRL pads the least."""
    ordered = []
    for step in range(config.steps):
        places = range(step * config.prompts_per_step, (step + 1) * config.prompts_per_step)
        ordered += sorted(stream(rows, config.seed, places), key=lambda row: sum(map(len, row.values())))
    return ordered


def as_messages(row: dict[str, str], system_prompt: str | None = None) -> dict[str, Any]:
    """TRL applies the chat template only to messages."""
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    answers = [name for name in ("completion", "chosen", "rejected") if name in row]
    messages = {name: [{"role": "assistant", "content": row[name]}] for name in answers}
    return messages | {"prompt": [*system, {"role": "user", "content": row["prompt"]}]}


def make_trainer(
    config: nanorl.Config, rows: Rows, tuning: Tuning, reward: Any = None, tools: Sequence[Any] = (), **changes: Any
) -> Any:
    """TRL's trainer for the run that `config` describes. `changes` are settings of TRL's."""
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    samples = config.algo in ("grpo", "distill")
    batch_rows = config.prompts_per_step * (config.group_size if samples else 1)
    rows_at_once = math.gcd(tuning.rows, batch_rows)
    settings: dict[str, Any] = trl_settings() | {
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": batch_rows // rows_at_once,
        "learning_rate": config.lr,
        "lr_scheduler_type": config.lr_decay,
        "max_steps": config.steps,
    }
    if samples:
        settings |= {"shuffle_dataset": False, "max_completion_length": config.max_new_tokens}
        settings |= {"temperature": config.temperature}
    else:
        settings |= {"train_sampling_strategy": "sequential", "max_length": None}
    settings |= changes

    data = [as_messages(row, config.system_prompt) for row in batches_of(rows, config)]
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    parts = {
        "model": config.model,
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(data),
        "peft_config": peft_config(config.lora_rank, "SEQ_CLS" if config.algo == "reward" else "CAUSAL_LM"),
    }
    if config.algo == "sft":
        return trl.SFTTrainer(args=trl.SFTConfig(**settings), **parts)
    if config.algo == "dpo":  # a precomputed reference would only move its forward pass out of the timed step
        return trl.DPOTrainer(args=trl.DPOConfig(beta=config.dpo_beta, **settings), **parts)
    if config.algo == "reward":
        return trl.RewardTrainer(args=trl.RewardConfig(**settings), **parts)
    if config.algo == "distill":  # this trainer has no continuous batching
        settings["cache_implementation"] = None if tuning.sampler == "plain" else "static"
        settings["teacher_model_init_kwargs"] = dict(settings["model_init_kwargs"])
        return trl.DistillationTrainer(teacher_model=config.teacher, args=trl.DistillationConfig(**settings), **parts)

    prompts = tokenizer.apply_chat_template([row["prompt"] for row in data], tools=tools or None, return_dict=False)
    settings |= sampler_settings(tuning.sampler, batch_rows, max(map(len, prompts)) + 2 * config.max_new_tokens)
    if tools:
        tokenizer.response_template = GRANITE_RESPONSES
    args = trl.GRPOConfig(num_generations=config.group_size, beta=config.kl_coef, loss_type="grpo", **settings)
    return trl.GRPOTrainer(reward_funcs=reward, tools=list(tools) or None, args=args, **parts)


def train_in_turns(trainer: Any, turn: Turn) -> None:
    """Each step is a turn. Its tokens are those that the model wrote, if the trainer samples."""
    from transformers import TrainerCallback

    def end(*_: Any, **__: Any) -> None:
        lengths = trainer._metrics["train"].get("completions/mean_length")
        rows = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
        turn.end(round(lengths[-1] * rows) if lengths else 0)

    callback = TrainerCallback()
    callback.on_step_begin = lambda *_, **__: turn.begin()
    callback.on_step_end = end
    trainer.add_callback(callback)
    trainer.train()
