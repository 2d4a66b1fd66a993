"""The training runs that features.py times. Each is its rows of data and its settings, at the size asked for."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stories
from peer import Rows
from turns import MODEL, varied

import nanorl
from nanorl.data.download import fetch
from nanorl.pretrained import Pretrained
from nanorl.tasks import gsm8k

TOOL_USER = "ibm-granite/granite-4.0-350m"  # SmolLM2 does not call tools
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SOLUTIONS = "example_model_solutions.jsonl"
SOLUTIONS_SHA256 = "4bc62db838f8418365d51c627bd66294cbdca9fb7f01519cb13f0dce8c51580b"
LORA = {"lora_rank": 8}
ONE_UPDATE = {"epochs": 1, "mini_batches": 1}


@dataclass(frozen=True)
class Inputs:
    size: str  # check, small or large
    folder: str | None  # GSM8K's

    def pick(self, check: int, small: int, large: int) -> int:
        return {"check": check, "small": small, "large": large}[self.size]

    def demonstrations(self) -> Rows:
        rows = read_rows(Path(self.folder or gsm8k.download(), "train.jsonl"))
        return [{"prompt": row["question"], "completion": row["answer"]} for row in rows]

    def questions(self) -> Rows:
        return [{"prompt": row["prompt"]} for row in self.demonstrations()]

    def pairs(self) -> Rows:
        """GSM8K's own solution is chosen, and a model's wrong one is rejected."""
        remedy = "Give --data a folder that holds it."
        url = f"{gsm8k.URL}/{SOLUTIONS}"
        rows = read_rows(Path(self.folder, SOLUTIONS) if self.folder else fetch(url, "gsm8k", remedy, SOLUTIONS_SHA256))
        return [
            {"prompt": row["question"], "chosen": row["ground_truth"], "rejected": row["6b_finetuning"]["solution"]}
            for row in rows
            if not row["6b_finetuning"]["is_correct"]
        ]


def read_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_rows(rows: Rows) -> Path:
    path = Path(tempfile.mkdtemp(), "train.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


class Workload:
    def __init__(self, rows: Rows, **settings: Any) -> None:
        distinct = list({row["prompt"]: row for row in rows}.values())[:1000]
        self.held_out, self.rows = distinct[:1], distinct[1:]
        self.settings = {"model": MODEL} | settings

    def run_settings(self, steps: int) -> dict[str, Any]:
        """For a Config, or for the flags of train.py."""
        files = {"data": write_rows(self.rows), "eval_data": write_rows(self.held_out)} if self.rows else {}
        run = {"steps": steps, "eval_problems": 1, "device": "cpu", "out": Path(tempfile.mkdtemp(), "run")}
        return self.settings | files | run

    def batch(self) -> str:
        """As the table shows it."""
        prompts, group = self.settings["prompts_per_step"], self.settings.get("group_size")
        if group:
            return f"{prompts} × {group}, up to {self.settings['max_new_tokens']} tokens"
        return f"{prompts} {'pairs' if 'chosen' in self.rows[0] else 'rows'}"


def sampling(prompts: int, group: int, tokens: int) -> dict[str, Any]:
    return {"prompts_per_step": prompts, "group_size": group, "max_new_tokens": tokens} | ONE_UPDATE


def system_prompt(inputs: Inputs, prompts: int = 12) -> Workload:
    """The word problems, after worked examples that fill 400 tokens."""
    rows, examples = nanorl.task_rows("word-problems")
    tokenizer, text = Pretrained(MODEL).tokenizer, "Answer each question in one short sentence, as in these examples."
    for example in examples:
        if len(tokenizer.encode(text)) < inputs.pick(20, 400, 400):
            text += f"\n\n{example['prompt']} {example['completion']}"
    batch = sampling(min(prompts, inputs.pick(2, prompts, prompts)), inputs.pick(2, 4, 8), inputs.pick(4, 20, 20))
    asked = [{"prompt": row["prompt"]} for row in rows]
    return Workload(asked, system_prompt=text, reward=varied, **batch, **LORA)


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first factor
        b: The second factor
    """
    return int(a) * int(b)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first term
        b: The second term
    """
    return int(a) + int(b)


def tools(inputs: Inputs) -> Workload:
    rows = read_rows(stories.write(Path(tempfile.mkdtemp(), "stories.jsonl"), 200, "train"))
    asked = [{"prompt": row["prompt"]} for row in rows]
    batch = sampling(inputs.pick(1, 3, 4), inputs.pick(2, 4, 6), 80)
    return Workload(asked, model=TOOL_USER, tools=[multiply, add], reward=varied, **batch, **LORA)


def sft(inputs: Inputs, lora_rank: int = 8) -> Workload:
    batch = {"prompts_per_step": inputs.pick(2, 16, 32), "max_new_tokens": 1}  # the limit is that of evaluation
    return Workload(inputs.demonstrations(), algo="sft", lora_rank=lora_rank, **batch)


def dpo(inputs: Inputs) -> Workload:
    return Workload(inputs.pairs(), algo="dpo", prompts_per_step=inputs.pick(1, 8, 16), **LORA)


def reward_model(inputs: Inputs) -> Workload:
    return Workload(inputs.pairs(), algo="reward", prompts_per_step=inputs.pick(1, 8, 16), **LORA)


def ppo(inputs: Inputs) -> Workload:
    batch = sampling(inputs.pick(2, 16, 32), 1, inputs.pick(4, 32, 64))
    return Workload(inputs.questions(), algo="ppo", reward=varied, **batch)


def distillation(inputs: Inputs) -> Workload:
    batch = sampling(inputs.pick(2, 16, 32), 1, inputs.pick(4, 32, 48))
    return Workload(inputs.questions(), algo="distill", teacher=TEACHER, **batch, **LORA)


class CountUp:
    """The model says the next number, for five turns. The opening shows it how, so that its turns are short."""

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.number, self.turns = seed % 80, 0
        texts = ["I say a number. Reply with only the next number. 7", "8", "31", "32", str(self.number)]
        roles = ["user", "assistant", "user", "assistant", "user"]
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_right = action.strip() == str(self.number + 1)
        self.number, self.turns = self.number + 2, self.turns + 1
        return str(self.number), float(is_right), self.turns == 5, False, {}


def game(inputs: Inputs) -> Workload:
    batch = sampling(inputs.pick(1, 4, 8), inputs.pick(2, 4, 8), 96)
    return Workload([], env=CountUp, reward=varied, **batch, **LORA)
