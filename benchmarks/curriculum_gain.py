"""examples/curriculum.py against plain GRPO, at equal sampled tokens: `python benchmarks/curriculum_gain.py`.

The tiny model sorts words of 3 to 10 letters, of which the longer are harder. Both sides of a seed start from the same
warmed-up model. The warm-up, the training and the evaluation each have their own words, and share no answer.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from random import Random
from typing import Any

from scipy import stats  # type: ignore[import-untyped]

import nanorl

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "curriculum.py"
SETTINGS: dict[str, Any] = {  # the tiny model's defaults for --task sorting, tuned for neither side
    **{"lr": 3e-4, "lr_decay": "linear", "warmup_steps": 10, "adam_beta2": 0.99, "weight_decay": 0.3},
    **{"prompts_per_step": 16, "group_size": 8, "max_new_tokens": 12, "micro_batch_tokens": 16384},
    **{"steps": 100_000, "eval_every": 0, "eval_problems": 1000, "save_every": 0, "device": "cpu", "quiet": True},
}


def words(count: int) -> list[dict[str, str]]:
    random = Random("curriculum")
    by_answer: dict[str, str] = {}
    while len(by_answer) < count:
        word = "".join(random.choices("abcdefgh", k=random.randint(3, 10)))
        by_answer["".join(sorted(word))] = word
    rows = [{"prompt": f"{word}=", "answer": answer} for answer, word in by_answer.items()]
    random.shuffle(rows)
    return rows


def figures(folder: Path) -> dict[str, float]:
    first, *steps = nanorl.read_metrics(folder)
    return {
        "before": first["eval/accuracy"],
        "after": steps[-1]["eval/accuracy"],
        "tied": statistics.fmean(row["tied_groups"] for row in steps),
        "steps": len(steps),
        "tokens": steps[-1]["tokens/sampled_total"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=50_000, help="sampled tokens for each run")
    parser.add_argument("--small", action="store_true", help="only check that the script works")
    options = parser.parse_args()
    seeds, tokens, accuracy = (2, 1, 0.0) if options.small else (options.seeds, options.tokens, 0.3)
    rows = words(2200)  # a run of the default length draws about four times as many problems as it has
    train_rows, held_out_rows, warm_up_rows = rows[:200], rows[200:1200], rows[1200:]
    loops = {"GRPO": nanorl.train, "GRPO with the curriculum": runpy.run_path(str(EXAMPLE))["train"]}

    results: dict[str, list[dict[str, float]]] = {name: [] for name in loops}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        for seed in range(seeds):
            start = nanorl.tiny_model(warm_up_rows, accuracy=accuracy, seed=seed).save(Path(folder, f"start-{seed}"))
            for name, loop in loops.items():
                out = Path(folder, f"{name}-{seed}")
                task = {"data": train_rows, "eval_data": held_out_rows, "token_budget": tokens}
                loop(nanorl.Config(model=start, seed=seed, out=out, **task, **SETTINGS))
                results[name].append(figures(out))

    print("| Method | Held-out accuracy before | After | After, by seed | Tied groups | Steps | Sampled tokens |")
    print("|---|---|---|---|---|---|---|")
    for name, runs in results.items():
        mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
        by_seed = ", ".join(f"{100 * run['after']:.1f}" for run in runs)
        cells = [f"{mean['before']:.1%}", f"{mean['after']:.1%}", by_seed, f"{mean['tied']:.0%}"]
        print(f"| {name} | {' | '.join(cells)} | {mean['steps']:.0f} | {mean['tokens']:,.0f} |")
    plain, chosen = ([100 * run["after"] for run in runs] for runs in results.values())
    low, high = stats.ttest_rel(chosen, plain).confidence_interval()
    gain = statistics.fmean(chosen) - statistics.fmean(plain)
    print(f"\nThe curriculum minus GRPO: {gain:+.1f} points (95%, paired by seed: {low:+.1f} to {high:+.1f}).")


if __name__ == "__main__":
    main()
