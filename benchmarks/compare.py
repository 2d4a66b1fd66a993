"""The algorithms at an equal budget of sampled tokens, for the tables `algorithms` and `distillation` of tables.py.

Within a seed, every algorithm starts from the same warmed-up tiny model. Each keeps its own defaults.
DAPO's discarded groups and ReMax's greedy answers count towards the budget.

For distillation, each seed first gets a teacher: GRPO's default run. Its tokens do not count.
"""

import contextlib
import csv
import io
import multiprocessing
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

import nanorl
from nanorl.report.comparison import Result
from nanorl.report.intervals import mean_of
from nanorl.run.algorithms import load_algorithm
from nanorl.run.config import values_of
from nanorl.storage.run_folder import read_log

BUDGETS = {"addition": 120_000, "sorting": 100_000}
# A step's batch, for every algorithm without a teacher.
PROMPTS = {"addition": 64, "sorting": 16}
GROUP_SIZES = {"addition": 4, "sorting": 8}
SEEDS = 5
SMALL = {"start_steps": 0, "eval_problems": 4, "token_budget": 100}


class Point(NamedTuple):
    task: str
    algo: str
    seed: int
    step: int
    tokens: int
    accuracy: float
    length: float


def train(config: nanorl.Config) -> list[Point]:
    """A run's evaluations. One that a former call finished is read back, and one that it began goes on."""
    assert config.out and config.task
    out = Path(config.out)
    if not (out / "model").is_dir():
        torch.set_num_threads(1)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            nanorl.train(replace(config, resume=(out / "config.json").is_file()))
    rows = [row for row in read_log(out / "metrics.jsonl") if "eval/accuracy" in row]
    return [
        Point(config.task, str(config.algo), config.seed, row["step"], row.get("tokens/sampled_total", 0), *figures)
        for row in rows
        for figures in [(round(row["eval/accuracy"], 4), round(row["eval/length"], 2))]
    ]


def from_start(start: Path, **settings: Any) -> nanorl.Config:
    """A run from a warmed-up tiny model. Given only `model=start`, it would get a pretrained model's defaults."""
    with_tiny_defaults = values_of(nanorl.Config(**settings))
    return nanorl.Config(**with_tiny_defaults | {"model": start, "save_every": 0})


def measure(
    tasks: list[str], algorithms: list[str], work: Path, small: bool
) -> tuple[list[Point], list[nanorl.Config]]:
    starts, teachers, runs = [], [], []
    for task in tasks:
        for seed in range(2 if small else SEEDS):
            start, teacher = work / f"{task}-{seed}", work / f"{task}-{seed}-teacher"
            shared = {"task": task, "seed": seed, "quiet": True, "eval_greedy": False, "eval_problems": 500}
            shared |= SMALL if small else {}
            starts.append(nanorl.Config(**shared, steps=0, out=start))
            if any(load_algorithm(algo).teacher for algo in algorithms):
                teachers.append(from_start(start, **shared, eval_every=0, out=teacher))
            shared |= {"prompts_per_step": PROMPTS[task], "group_size": GROUP_SIZES[task]}
            shared |= {"steps": 10**6, "token_budget": shared.get("token_budget", BUDGETS[task])}
            for algo in algorithms:
                own = shared | {"algo": algo, "eval_every": 15, "out": f"{start}-{Path(algo).stem}"}
                if load_algorithm(algo).teacher:  # the same number of samples, each with its own prompt
                    samples = PROMPTS[task] * GROUP_SIZES[task]
                    own |= {"teacher": teacher, "group_size": 1, "prompts_per_step": samples}
                runs.append(from_start(start, **own))
    points = []
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 8)) as pool:
        pool.map(train, starts, chunksize=1)
        for curve in pool.imap(train, teachers):
            print(f"teacher: {curve[-1]}", file=sys.stderr)
        for done, curve in enumerate(pool.imap(train, runs), 1):
            print(f"{done} of {len(runs)}: {curve[-1]}", file=sys.stderr)
            points += curve
    return points, runs


def accuracies(points: list[Point], task: str, algo: str, tokens: NDArray[np.float64]) -> NDArray[np.float64]:
    """[seeds, tokens], in percent. Runs evaluate by steps, so their curves are read between points."""
    runs = [[p for p in points if p[:3] == (task, algo, seed)] for seed in sorted({p.seed for p in points})]
    return 100 * np.array([np.interp(tokens, [p.tokens for p in run], [p.accuracy for p in run]) for run in runs])


def draw(points: list[Point], tasks: list[str], algorithms: list[str], plot: Path) -> None:
    figure = Figure(figsize=(5.5 * len(tasks), 4.2), layout="constrained")
    for number, task in enumerate(tasks, 1):
        axes, tokens = figure.add_subplot(1, len(tasks), number), np.linspace(0, BUDGETS[task], 41)
        for algo in algorithms:
            estimates = [mean_of(seeds) for seeds in accuracies(points, task, algo, tokens).T.tolist()]
            axes.plot(tokens / 1000, [estimate.mean for estimate in estimates], label=Path(algo).stem)
            axes.fill_between(tokens / 1000, *np.array([estimate.interval for estimate in estimates]).T, alpha=0.1)
        axes.set(title=f"{task}: mean of {SEEDS} seeds, with 95% intervals", ylim=(0, 100))
        axes.set(xlabel="sampled tokens (thousands)", ylabel="held-out sampled accuracy (%)")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(plot, dpi=110)


def final_results(tasks: list[str], algorithms: list[str], out: Path, small: bool) -> dict[str, list[Result]]:
    """For each task, each algorithm's last evaluation against the first algorithm's. The curves go into `out`."""
    points, runs = measure(tasks, algorithms, out, small)
    with (out / "curves.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([Point._fields, *points])
    draw(points, tasks, algorithms, out / "curves.png")
    results = {}
    for task in tasks:
        folders = [str(run.out) for algo in algorithms for run in runs if (run.task, run.algo) == (task, algo)]
        results[task] = nanorl.compare(folders).results
    return results
