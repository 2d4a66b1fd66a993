"""Measure one table of the docs, and print it as they show it: `python benchmarks/tables.py step`.

It needs the dev extra. For a table with times, run nothing else on the machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import compare
import largest_model
import sentiment
import stories
import torch
from turns import DTYPE, MODEL

import nanorl
from nanorl.report.headline import wilson

ROOT = Path(__file__).resolve().parents[1]
SMALL = ["--steps", "1", "--eval-problems", "2", "--prompts-per-step", "2", "--start-steps", "0"]
Rows = Iterator[list[str]]


@dataclass(frozen=True)
class Options:
    out: Path
    small: bool
    data: str | None
    algos: list[str] | None

    def data_flags(self) -> list[str]:
        return ["--data", self.data] if self.data else []


def python(*words: object, threads: int | None = None) -> str:
    """Run Python in a process of its own, so that its time and its peak memory are its own. Returns its last line."""
    print("python", *words, file=sys.stderr, flush=True)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    result = subprocess.run([sys.executable, *map(str, words)], env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout[-2000:] + result.stderr[-2000:])
    sys.stderr.writelines(line for line in result.stderr.splitlines(keepends=True) if line.startswith("warning: "))
    return result.stdout.strip().rpartition("\n")[2]


def train(options: Options, name: str, *flags: object) -> Path:
    out = options.out / name
    python(ROOT / "train.py", *flags, *(SMALL if options.small else []), "--out", out, threads=1)
    return out


def timed_script(options: Options, script: str, *flags: str, threads: int | None = None) -> dict[str, Any]:
    """The figures of one of the scripts whose sides take turns."""
    size = ["--small", "--rounds", "1"] if options.small else []
    return json.loads(python(ROOT / "benchmarks" / script, *flags, *size, "--json", threads=threads))


def span(values: Sequence[float], style: str) -> str:
    """The lowest and the highest, or one figure if they look the same."""
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


def with_interval(accuracy: float, problems: int) -> str:
    low, high = wilson(accuracy, problems)
    return f"{accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def over_seeds(options: Options, name: str, seeds: int, metric: str, *flags: object) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {"before": [], "after": [], "seconds": [], "memory": []}
    for seed in range(1 if options.small else seeds):
        began = time.perf_counter()
        steps = nanorl.read_metrics(train(options, f"{name}-{seed}", *flags, "--seed", seed))
        figures["seconds"].append(time.perf_counter() - began)
        figures["before"].append(steps[0][metric])
        figures["after"].append(steps[-1][metric])
        figures["memory"].append(steps[-1]["speed/peak_memory_gb"])
    return figures


def accuracies(figures: dict[str, list[float]]) -> list[str]:
    return [str(len(figures["after"])), span(figures["before"], ".1%"), span(figures["after"], ".1%")]


def tiny_model(options: Options) -> Rows:
    """The tiny model on three built-in tasks. It also draws the README's plot, default_run.png."""
    yield ["`--task`", "Seeds", "Before", "After", "Seconds"]
    for task, seeds, metric in [("addition", 5, "accuracy"), ("calculator", 3, "accuracy"), ("guess", 3, "reward")]:
        figures = over_seeds(options, task, seeds, f"eval/{metric}", "--task", task)
        yield [f"`{task}`", *accuracies(figures), span(figures["seconds"], ".0f")]
    plots = ["--plot", "eval/accuracy", "--plot", "reward", "--plot", "entropy"]
    runs = sorted(options.out.glob("addition-*"))
    python("-m", "nanorl", "report", *runs, *plots, "--out", options.out / "default_run.png")


def pretrained(options: Options) -> Rows:
    """SmolLM2 on the word problems, with LoRA and without."""
    yield ["Trained", "Seeds", "Before", "After", "Minutes", "Peak GB"]
    for label, seeds, rank in [("LoRA", 3, 8), ("Every weight", 2, 0)]:
        flags = ["--model", MODEL, "--task", "word-problems", "--lora-rank", rank]
        figures = over_seeds(options, f"rank-{rank}", seeds, "eval/accuracy", *flags)
        minutes = [seconds / 60 for seconds in figures["seconds"]]
        yield [label, *accuracies(figures), span(minutes, ".0f"), span(figures["memory"], ".1f")]


def token_limit(options: Options) -> Rows:
    """The same model before training, with the task's limit on tokens and with ten times as many."""
    yield ["`--max-new-tokens`", "Cut off", "Accuracy"]
    for limit in (20, 200):
        flags = ["--model", MODEL, "--task", "word-problems", "--temperature", 0.7, "--max-new-tokens", limit]
        flags += ["--eval-problems", 2 if options.small else 200, "--out", options.out / f"{limit}.jsonl"]
        figures = json.loads(python(ROOT / "sample.py", *flags, "--json", threads=1))
        yield [str(limit), f"{figures['truncated']:.0%}", with_interval(figures["accuracy"], figures["problems"])]


def real_tool_use(options: Options) -> Rows:
    """Granite 4.0 350M with the calculator, on story problems with large products."""
    flags: list[object] = ["--model", "ibm-granite/granite-4.0-350m", "--tools", "calculator", "--max-new-tokens", 128]
    flags += ["--data", stories.write(options.out / "train.jsonl", 200, "train")]
    flags += ["--eval-data", stories.write(options.out / "test.jsonl", 100, "test"), "--eval-every", 0]
    flags += ["--lora-rank", 8, "--lr", 5e-5, "--lr-decay", "linear", "--steps", 12, "--mini-batches", 1]
    steps = nanorl.read_metrics(train(options, "granite", *flags, "--prompts-per-step", 6, "--group-size", 4))
    yield ["Step", "Accuracy", "Cut off"]
    for row in (steps[0], steps[-1]):
        yield [
            str(row["step"]),
            with_interval(row["eval/accuracy"], row["eval/problems"]),
            f"{row['eval/truncated']:.0%}",
        ]


def against_grpo(options: Options, tasks: list[str], others: list[str]) -> Rows:
    algos = ["grpo", *(algo for algo in others if algo != "grpo")]
    results = compare.final_results(tasks, algos, options.out, options.small)
    yield ["`--algo`", *(title for task in tasks for title in (f"`{task}`", "Minus GRPO, in points"))]
    for index, algo in enumerate(algos):
        cells = [f"`{algo}`"]
        for task in tasks:
            result, difference = results[task][index], ""
            if result.difference is not None and result.interval:
                difference = f"{100 * result.difference:+.1f} ({100 * result.interval[0]:+.1f} to "
                difference += f"{100 * result.interval[1]:+.1f})" + ("" if result.differs else ", not proven")
            cells += [f"{result.mean:.1%}", difference]
        yield cells


def algorithms(options: Options) -> Rows:
    """The algorithms at an equal budget of sampled tokens. It also writes curves.csv and curves.png."""
    others = ["ppo"] if options.small else ["reinforce", "rloo", "remax", "ppo", "dr-grpo", "dapo"]
    return against_grpo(options, ["addition", "sorting"], options.algos or others)


def distillation(options: Options) -> Rows:
    """Distillation against GRPO, at the same budget."""
    return against_grpo(options, ["addition"], ["distill"])


def rlhf(options: Options) -> Rows:
    """The sentiment recipe: SFT, a reward model and PPO, and DPO in place of the last two."""
    recipe = ["--recipe", "sentiment", *options.data_flags()]
    sft = train(options, "sft", *recipe, "--algo", "sft")
    reward_model = train(options, "reward", *recipe, "--algo", "reward")
    ppo = train(options, "ppo", *recipe, "--model", sft, "--reward", reward_model)
    dpo = train(options, "dpo", *recipe, "--model", sft, "--algo", "dpo")
    yield ["After", "Positive", "KL", "Diversity"]
    yield from sentiment.judged({"SFT": sft, "PPO": ppo, "DPO": dpo}, options.data, 4 if options.small else None)


def step(options: Options) -> Rows:
    """One GRPO step, here and in TRL."""
    yield ["Trained", "nanorl", "TRL", "Speedup", "Floor"]
    for label, rank in [("Every weight", "0"), ("LoRA", "8")]:
        figures = timed_script(options, "step.py", "--lora-rank", rank, *options.data_flags())
        side = "{seconds:.1f} s ({fastest:.1f} to {slowest:.1f}), {peak_memory_gb:.2f} GB"
        sides = [side.format(**figures[name]) for name in ("nanorl", "TRL")]
        yield [label, *sides, f"{figures['speedup']:.2f}", f"{figures['floor']:.1f} s"]


def time_to_accuracy(options: Options) -> Rows:
    """The training time until 75% of the held-out word problems are solved, here and in TRL."""
    yield ["Seed", "nanorl", "TRL", "Speedup"]
    seeds = ["0"] if options.small else ["0", "1"]
    with ThreadPoolExecutor() as pool:  # a core for each seed
        races = list(pool.map(lambda seed: timed_script(options, "accuracy.py", "--seed", seed, threads=1), seeds))
    for seed, figures in zip(seeds, races, strict=True):
        sides = [
            f"{side['seconds']:,.0f} s for {side['steps']} steps: "
            + (f"{side['held_out']:.1%}" if side["held_out"] >= 0.75 else "not there yet")
            for side in (figures["nanorl"], figures["TRL"])
        ]
        yield [seed, *sides, figures["speedup"]]


def features(options: Options) -> Rows:
    """Every feature's time and memory, beside TRL's or the floor."""
    return iter(timed_script(options, "features.py", *options.data_flags())["table"])


def families(options: Options) -> Rows:
    """Qwen3.5 and a mixture of experts, here and in transformers. It needs about 16 GB of RAM."""
    yield ["Model", "Phase", "nanorl", "`transformers`", "Speedup"]
    for model, phases in timed_script(options, "families.py")["seconds"].items():
        for phase, (ours, theirs) in phases.items():
            yield [model, phase, f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.2f}"]


def log_probs(options: Options) -> Rows:
    """Log-probs and entropy, from all the logits at once and in chunks."""
    yield ["Method", "Tokens", "Seconds", "Peak GB"]
    for name, side in timed_script(options, "log_softmax.py")["sides"].items():
        method = name.partition(",")[0].capitalize()
        yield [method, f"{side['tokens']:,.0f}", f"{side['seconds']:.1f}", f"{side['peak_memory_gb']:.2f}"]


def what_fits(options: Options) -> Rows:
    """The largest model that fits each of three GPU set-ups, by the estimate of --dry-run."""
    return largest_model.rows()


LEARNING = (tiny_model, pretrained, token_limit, real_tool_use, algorithms, distillation, rlhf)
SPEED = (step, time_to_accuracy, features, families, log_probs)
TABLES: dict[str, Callable[[Options], Rows]] = {
    table.__name__.replace("_", "-"): table for table in (*LEARNING, *SPEED, what_fits)
}


def machine() -> str:
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    instructions = "with" if torch.bfloat16 == DTYPE else "without"
    return f"{cpu}, {os.cpu_count()} cores, {instructions} bf16 instructions; torch {torch.__version__}"


def main() -> None:
    tables = "\n".join(f"  {name:18}{table.__doc__}" for name, table in TABLES.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\ntables:\n{tables}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=TABLES, metavar="TABLE")
    parser.add_argument("--small", action="store_true", help="only check that it runs: the figures mean nothing")
    parser.add_argument("--data", help="a local copy of GSM8K for step and features, or of the film reviews for rlhf")
    parser.add_argument("--algos", nargs="+", help="for algorithms: those to compare with GRPO, or your own .py files")
    parser.add_argument("--out", type=Path, help="the folder for runs and plots; algorithms continues what it holds")
    given = parser.parse_args()
    (given.out or Path("runs")).mkdir(parents=True, exist_ok=True)
    out = (given.out or Path(tempfile.mkdtemp(prefix=f"{given.table}-", dir="runs"))).resolve()

    head, *rows = TABLES[given.table](Options(out, given.small, given.data, given.algos))
    print(f"Machine: {machine()}\nFiles: {out}\n")
    print("|", " | ".join(head), "|\n|" + "---|" * len(head))
    for row in rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    try:
        main()
    except nanorl.UserError as error:
        sys.exit(f"error: {error}")
