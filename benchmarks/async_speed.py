"""examples/one_step_ahead.py against the plain loop, with a slow reward: `python benchmarks/async_speed.py`.

The tiny model learns addition. For each batch, the reward waits as long as the trainer needs to learn from one. That
time is measured first, in a short run without a wait. Run nothing else on the machine.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

import nanorl

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "one_step_ahead.py"
SETTINGS: dict[str, Any] = {  # the tiny model's defaults
    **{"lr": 1e-3, "lr_decay": "linear", "warmup_steps": 10, "adam_beta2": 0.99, "weight_decay": 0.3},
    **{"task": "addition", "prompts_per_step": 128, "group_size": 4, "micro_batch_tokens": 16384},
    **{"eval_every": 0, "eval_problems": 1000, "save_every": 0, "device": "cpu", "quiet": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--small", action="store_true", help="only check that the script works")
    options = parser.parse_args()
    steps, accuracy = (2, 0.0) if options.small else (options.steps, 0.2)
    torch.set_num_threads(1)  # for each of the two threads
    wait = 0.0

    def slow_answer(completions: list[str], answer: list[str]) -> list[float]:
        time.sleep(wait)
        return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        start = nanorl.tiny_model(nanorl.task_rows("addition")[0], accuracy=accuracy).save(Path(folder, "start"))

        def logged(name: str, loop: Any, steps: int) -> list[dict[str, Any]]:
            loop(nanorl.Config(model=start, reward=slow_answer, steps=steps, out=Path(folder, name), **SETTINGS))
            return nanorl.read_metrics(Path(folder, name))

        trial = logged("trial", nanorl.train, min(steps, 10))[1:]
        wait = statistics.median(row["time/weigh"] + row["time/update"] for row in trial)
        loops = {"Plain": nanorl.train, "One step ahead": runpy.run_path(str(EXAMPLE))["train"]}
        runs = {name: logged(name, loop, steps) for name, loop in loops.items()}

    print(f"{steps} steps. The reward waits {wait:.3f} s for each batch.\n")
    print("| Loop | Seconds per step | Speed | Held-out accuracy before | After | Sampler's log-prob gap |")
    print("|---|---|---|---|---|---|")
    seconds = {name: statistics.fmean(row["time/step"] for row in rows[1:]) for name, rows in runs.items()}
    for name, rows in runs.items():
        gap = statistics.fmean(row["gap/mean"] for row in rows[1:])
        cells = [f"{seconds[name]:.3f}", f"{seconds['Plain'] / seconds[name]:.2f}×"]
        cells += [f"{rows[0]['eval/reward']:.1%}", f"{rows[-1]['eval/reward']:.1%}", f"{gap:.2g}"]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
