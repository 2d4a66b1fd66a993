"""Does RL teach a model to work a problem out before it answers? It prints the tables in Markdown.

    python benchmarks/thinking.py tiny                        # --task think
    python benchmarks/thinking.py granite --seeds 0 --more    # --recipe think

On one core, a seed of `tiny` takes a minute, and its --more two minutes. A seed of `granite` takes about six
minutes, and its unseen form generates about 15,000 tokens. Its --more generates about 55,000, for pass@k and for the
untrained model when it is asked for steps.

Runs and evaluations are kept in --runs, and are used again. A run that was stopped is resumed, and then has no time.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import nanorl

ROOT = Path(__file__).resolve().parents[1]
TRAINING = {"tiny": ["--task", "think"], "granite": ["--recipe", "think"]}
NAMES = {"tiny": "tiny-think", "granite": "think"}
UNSEEN_FORM = ["--data", ROOT / "data" / "brackets.jsonl"]
ASK_FOR_STEPS = ["--prompt-template", "{prompt} Work it out step by step."]
LENGTH_PENALTY = ["--algo", "dr-grpo", "--reward", "answer", "--reward", "length@0.8", "--steps", 100]
LENGTH_PENALTY += ["--lr", 6e-4, "--kl-coef", 0.03]  # without a KL term it soon stops trying direct answers
Figures = dict[str, float]
Rows = Iterator[list[str]]


def python(script: str, *flags: object) -> str:
    """In a process of its own, so that its time and its peak memory are its own. Returns what it printed."""
    print("python", script, *flags, file=sys.stderr, flush=True)
    result = subprocess.run([sys.executable, ROOT / script, *map(str, flags)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout[-2000:] + result.stderr[-2000:])
    return result.stdout


def train(run: Path, *flags: object) -> Path:
    if not run.exists():
        began = time.perf_counter()
        python("train.py", *flags, "--out", run)
        beside(run, "seconds.json").write_text(json.dumps(time.perf_counter() - began))
    elif not (run / "model").exists():
        python("train.py", "--resume", "--out", run)
    return run


def beside(run: Path, name: str) -> Path:
    """A file for what is measured of a run. The run's own folder is left as train.py wrote it."""
    return run.with_name(f"{run.name}-{name}")


def settings_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "config.json").read_bytes())["settings"]


def evaluate(run: Path, name: str, *flags: object, trained: bool = True) -> Figures:
    """The run's model, or the one that it started from, at the run's temperature and length limit."""
    name = f"{name}-{'after' if trained else 'before'}"
    kept, completions, settings = beside(run, f"{name}.json"), beside(run, f"{name}.jsonl"), settings_of(run)
    if not kept.exists():
        completions.unlink(missing_ok=True)  # of an evaluation that was stopped
        model = run if trained else settings["model"] or run / "start"
        limits = ["--temperature", settings["temperature"], "--max-new-tokens", settings["max_new_tokens"]]
        kept.write_text(python("sample.py", "--model", model, *limits, *flags, "--json", "--out", completions))
    return json.loads(kept.read_bytes())


def evaluations(run: Path) -> list[Figures]:
    """The run's own, on its held-out problems."""
    steps = [step for step in nanorl.read_metrics(run) if "eval/accuracy" in step]
    return [{name.removeprefix("eval/"): step[name] for name in step if name.startswith("eval/")} for step in steps]


def change(before: Figures, after: Figures, name: str, style: str) -> str:
    return f"{before[name]:{style}} → {after[name]:{style}}"


def by_seed(runs: dict[int, Path]) -> Rows:
    yield ["Seed", "Problems", "Accuracy", "Tokens", "Times as long", "Cut off", "Seconds", "Peak GB"]
    for seed, run in runs.items():
        before, *_, after = evaluations(run)
        seconds = beside(run, "seconds.json")
        yield [
            str(seed),
            f"{after['problems']:,}",
            change(before, after, "accuracy", ".1%"),
            change(before, after, "length", ".1f"),
            f"{after['length'] / before['length']:.1f}",
            change(before, after, "truncated", ".0%"),
            f"{json.loads(seconds.read_bytes()):.0f}" if seconds.exists() else "not timed",
            f"{max(step.get('speed/peak_memory_gb', 0) for step in nanorl.read_metrics(run)):.1f}",
        ]


def unseen_form(runs: dict[int, Path]) -> Rows:
    """Every seed starts from the same published model, so that is measured once."""
    yield ["On `(a + b) * c - d`", "Problems", "Accuracy", "Tokens", "Cut off"]
    yield _measured("Untrained", evaluate(next(iter(runs.values())), "unseen", *UNSEEN_FORM, trained=False))
    for seed, run in runs.items():
        yield _measured(f"Trained, seed {seed}", evaluate(run, "unseen", *UNSEEN_FORM))


def asking_for_steps(run: Path) -> Rows:
    yield ["On the held-out problems", "Problems", "Accuracy", "Tokens", "Cut off"]
    before, *_, after = evaluations(run)
    asked = evaluate(run, "steps", "--task", "arithmetic", *ASK_FOR_STEPS, trained=False)
    yield _measured("Untrained", before)
    yield _measured("Untrained, and asked for steps", asked)
    yield _measured("Trained", after)


def _measured(name: str, figures: Figures) -> list[str]:
    cells = [f"{figures['problems']:,}", f"{figures['accuracy']:.1%}", f"{figures['length']:.1f}"]
    return [name, *cells, f"{figures['truncated']:.0%}"]


def at_k(run: Path, problems: int, samples: int) -> Rows:
    """Could the untrained model already solve these problems, given several attempts?"""
    names = [f"pass@{2**power}" for power in range(samples.bit_length())] + [f"maj@{samples}"]
    flags = ["--task", settings_of(run)["task"], "--eval-problems", problems, "--samples", samples]
    yield [f"On {problems} held-out problems", *names]
    for trained in (False, True):
        figures = evaluate(run, "at-k", *flags, trained=trained)
        yield ["Trained" if trained else "Untrained", *(f"{figures[name]:.1%}" for name in names)]


def by_difficulty(runs: dict[str, Path]) -> Rows:
    """With a length penalty, the tiny model should skip the working only where it is right without it.

    There are too few short problems to hold many out, so these are drawn afresh, and include some that it trained on.
    """
    sizes, random = range(2, 7), Random(0)
    problems = ["".join(random.choices("1234567", k=size)) for size in sizes for _ in range(200)]
    rows = [{"prompt": f"{digits:_<6}=", "answer": str(sum(map(int, digits)) % 10)} for digits in problems]
    yield ["Writes the totals (accuracy)", *(f"{size} digits" for size in sizes)]
    for name, run in runs.items():
        data = beside(run, "sizes.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        evaluate(run, "sizes", "--data", data)
        lines = [json.loads(line) for line in beside(run, "sizes-after.jsonl").read_bytes().splitlines()]
        cells = []
        for size in sizes:
            alike = [line for line in lines if sum(map(str.isdigit, line["prompt"])) == size]
            thinks = statistics.fmean("<think>" in line["completion"] for line in alike)
            cells.append(f"{thinks:.0%} ({statistics.fmean(line['correct'] for line in alike):.0%})")
        yield [name, *cells]


def show(rows: Rows) -> None:
    head, *body = rows
    for row in [head, ["---"] * len(head), *body]:
        print("|", " | ".join(row), "|")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=TRAINING)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder that holds the runs")
    parser.add_argument("--more", action="store_true", help="the further tables, for the first seed")
    given = parser.parse_args()

    folder, flags = given.runs / NAMES[given.model], TRAINING[given.model]
    runs = {seed: train(beside(folder, str(seed)), *flags, "--seed", seed) for seed in given.seeds}
    seed, first = next(iter(runs.items()))
    show(by_seed(runs))
    if given.model == "granite":
        show(unseen_form(runs))
    if given.more and given.model == "granite":
        show(asking_for_steps(first))
        show(at_k(first, problems=30, samples=8))
    elif given.more:
        show(at_k(first, problems=200, samples=16))
        penalised = train(beside(folder, f"penalty-{seed}"), *flags, *LENGTH_PENALTY, "--seed", seed)
        show(by_difficulty({"No penalty": first, "Length penalty": penalised}))


if __name__ == "__main__":
    main()
