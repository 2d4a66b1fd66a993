"""One GRPO step, here and in TRL: `python benchmarks/step.py`. It needs trl, and nothing else running.

SmolLM2-135M-Instruct answers GSM8K's first prompts: 4 prompts x 8 samples of up to 128 tokens, a KL of 0.001, and one
update. Each side has a process of its own, and they take turns, a step at a time. Their first steps are not counted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import nanorl
from nanorl.pretrained import Pretrained
from nanorl.run import hardware, memory, steps
from nanorl.tasks.catalog import load_task

MODEL, PROMPTS, GROUP, NEW_TOKENS, KL = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 8, 128, 0.001
CPU, MARK = torch.device("cpu"), "step: "
# glibc otherwise hands every large tensor back to the system, and TRL pays for the page faults.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33)}
lengths: list[int] = []  # of the step's completions


def varied(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """It differs within every group, so that neither side can skip a row."""
    lengths.extend(map(len, completion_ids))
    return [float(row % GROUP) for row in range(len(completion_ids))]


class Turn:
    """In a side's process: wait to be told, and report the step afterwards."""

    def begin(self) -> None:
        if not sys.stdin.readline():
            os._exit(0)
        lengths.clear()
        self.began = time.perf_counter()

    def end(self) -> None:
        row = {"seconds": time.perf_counter() - self.began, "tokens": sum(lengths), "peak": hardware.peak_memory(CPU)}
        print("\n" + MARK + json.dumps(row), flush=True)


def run_ours(questions: list[Any], folder: Path) -> None:
    turn, take_step = Turn(), steps.Run._take_step

    def timed(run: steps.Run) -> bool:
        turn.begin()
        result = take_step(run)
        turn.end()
        return result

    (data := folder / "rows.jsonl").write_text(
        "\n".join(json.dumps({"prompt": q}) for q in questions), encoding="utf-8"
    )
    config = nanorl.Config(
        model=MODEL,
        data=data,
        eval_data=data,
        reward="__main__:varied",
        prompts_per_step=PROMPTS,
        group_size=GROUP,
        max_new_tokens=NEW_TOKENS,
        kl_coef=KL,
        mini_batches=1,
        device="cpu",
        out=folder / "run",
        quiet=True,
    )
    with (
        mock.patch.object(steps.Run, "_take_step", timed),
        mock.patch.object(steps.Run, "_finish_step"),  # no evaluation, as on TRL's side
        mock.patch.object(steps, "stream", lambda rows, seed, places: [rows[i % len(rows)] for i in places]),
    ):
        nanorl.train(config)


def run_trl(questions: list[Any], folder: Path, rows_at_once: int) -> None:
    """With no recomputation, and pure bf16 weights where the CPU is fast at them."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    turn, callback = Turn(), TrainerCallback()
    callback.on_step_begin = lambda *_, **__: turn.begin()
    callback.on_step_end = lambda *_, **__: turn.end()
    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "bfloat16" if hardware.fast_at_bf16(CPU) else "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=PROMPTS * GROUP // rows_at_once,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        beta=KL,
        shuffle_dataset=False,
        max_steps=100,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])
    GRPOTrainer(MODEL, reward_funcs=varied, args=config, train_dataset=data, callbacks=[callback]).train()


def matrix_rate(rows: int, dtype: torch.dtype) -> float:
    """FLOP/s of the model's widest product."""
    x, weight = torch.randn(rows, 576).to(dtype), torch.randn(3072, 576).to(dtype)
    times = []
    for _ in range(30):
        began = time.perf_counter()
        torch.nn.functional.linear(x, weight)
        times.append(time.perf_counter() - began)
    return 2 * rows * weight.numel() / statistics.median(times)


def floor(prompt_tokens: float, new_tokens: float) -> float:
    """Seconds for the products alone: sampling, the reference, and a forward and a backward pass, which count as 3."""
    arch, dtype = Pretrained(MODEL).arch, torch.bfloat16 if hardware.fast_at_bf16(CPU) else torch.float32
    weights = memory.parameter_count(arch)
    prefill, decode = 2 * (weights - arch.vocab * arch.width) * prompt_tokens, 2 * weights * new_tokens
    return decode / matrix_rate(PROMPTS * GROUP, dtype) + (prefill + 4 * (prefill + decode)) / matrix_rate(2048, dtype)


def one_step(name: str, side: "subprocess.Popen[str]", log: Path) -> dict[str, float]:
    assert side.stdin and side.stdout
    print(file=side.stdin, flush=True)
    line = next((line for line in side.stdout if line.startswith(MARK)), None)
    if line is None:
        sys.exit(f"error: {name} stopped.\n{log.read_text(errors='replace')[-2000:]}")
    return json.loads(line.removeprefix(MARK))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="GSM8K's folder; without it, it is downloaded")
    parser.add_argument("--steps", type=int, default=3, help="that are counted, for each side")
    parser.add_argument("--trl-rows", type=int, default=4, choices=[1, 2, 4, 8, 16, 32], help="in its micro-batch")
    parser.add_argument("--json", action="store_true", help="end with one JSON object")
    parser.add_argument("--side", choices=["nanorl", "TRL"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    questions = [p.prompt for p in load_task("gsm8k", given.data, None).train[: PROMPTS * (given.steps + 1)]]
    with tempfile.TemporaryDirectory() as scratch:
        if given.side:
            folder = Path(os.environ["BENCHMARK_FOLDER"])
            return run_trl(questions, folder, given.trl_rows) if given.side == "TRL" else run_ours(questions, folder)
        results: dict[str, list[dict[str, float]]] = {"nanorl": [], "TRL": []}
        sides, log = {}, Path(scratch, "log")
        with log.open("w") as errors:
            for step in range(given.steps + 1):
                for name, rows in results.items():
                    if not step:
                        env = os.environ | {"BENCHMARK_FOLDER": scratch} | (ALLOCATOR if name == "TRL" else {})
                        command, pipe = [sys.executable, *sys.argv, "--side", name], subprocess.PIPE
                        sides[name] = subprocess.Popen(
                            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=env
                        )
                    rows.append(one_step(name, sides[name], log))
                    print(f"step {step}, {name}: {rows[-1]['seconds']:.1f} s", file=sys.stderr)
        for side in sides.values():
            side.communicate()

    figures: dict[str, Any] = {}
    print("| | Seconds, median (range) | Tokens sampled | Peak memory |\n|---|---|---|---|")
    for name, (_, *rows) in results.items():
        seconds, tokens = [row["seconds"] for row in rows], statistics.median(row["tokens"] for row in rows)
        middle, peak = statistics.median(seconds), (rows[-1]["peak"] or 0) / 1e9
        figures[name] = {"seconds": middle, "tokens": tokens, "peak_memory_gb": peak}
        print(f"| {name} | {middle:.1f} ({min(seconds):.1f} to {max(seconds):.1f}) | {tokens:,.0f} | {peak:.1f} GB |")
    tokenizer, ours = Pretrained(MODEL).tokenizer, figures["nanorl"]
    least = floor(sum(len(tokenizer.encode_prompt(q)) for q in questions[PROMPTS:]) / given.steps, ours["tokens"])
    figures |= {"speedup": figures["TRL"]["seconds"] / ours["seconds"], "floor_ratio": ours["seconds"] / least}
    print(f"\n{figures['speedup']:.2f} times TRL's speed; {figures['floor_ratio']:.2f} times the floor, {least:.0f} s")
    if given.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
