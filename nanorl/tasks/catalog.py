"""From --task, --data and --eval-data to a Task."""

from pathlib import Path
from random import Random
from typing import Any

from nanorl.console import UserError, note, warn
from nanorl.tasks import generated, gsm8k
from nanorl.tasks.problems import Task
from nanorl.tasks.reader import read_problems

_GENERATED = {"addition": generated.addition, "sorting": generated.sorting, "word-problems": generated.word_problems}
# What each built-in task sets, unless a recipe or a flag says otherwise.
DEFAULTS: dict[str, dict[str, Any]] = {
    "addition": {"max_new_tokens": 6},
    "sorting": {"max_new_tokens": 32},
    "word-problems": {
        "max_new_tokens": 20,
        "temperature": 0.7,
        "lr": 4e-5,
        "lr_decay": "linear",
        "steps": 70,
        "eval_every": 35,
        "eval_problems": 200,
        "epochs": 1,
        "mini_batches": 1,
    },
    "gsm8k": {"max_new_tokens": 256},
}


def defaults(task: str | None) -> dict[str, Any]:
    if task and task not in DEFAULTS:
        raise UserError(f"--task {task} is unknown. Choose {', '.join(DEFAULTS)}, or give a file with --data.")
    return DEFAULTS[task] if task else {}


def load_task(task: str | None, data: str | None, eval_data: str | None, hold_out: bool = True) -> Task:
    """Without `hold_out`, a lone file is not split: it is all for evaluation."""
    if task in _GENERATED:
        if data:
            raise UserError(f"--task {task} makes its own problems. Give either it or --data.")
        made = _GENERATED[task]()
        return Task(made.train, read_problems(Path(eval_data))) if eval_data else made
    path = Path(data) if data else gsm8k.download()
    eval_path = Path(eval_data) if eval_data else None
    if path.is_dir():
        eval_path = eval_path or (path / "test.jsonl" if (path / "test.jsonl").is_file() else None)
        path = path / "train.jsonl"
    if not hold_out:
        return Task([], read_problems(eval_path or path))

    train = read_problems(path)
    prompts = dict.fromkeys(problem.key for problem in train)
    if len(prompts) < len(train) and train[0].rejected is None:  # a prompt often has several pairs
        warn(f"{path.name} has {len(train):,} rows but only {len(prompts):,} different prompts.")
    if eval_path:
        held_out = read_problems(eval_path)
        if overlap := sum(problem.key in prompts for problem in held_out):
            warn(f"{overlap:,} of {len(held_out):,} evaluation prompts are also in training, so they are not held out.")
        return Task(train, held_out)
    if len(prompts) < 2:
        raise UserError(f"{path.name} has one prompt, so none can be held out. Add rows, or give --eval-data.")
    held = set(Random("hold out").sample(list(prompts), min(max(1, len(prompts) // 10), 1000)))
    note(f"no --eval-data, so {len(held):,} of the {len(prompts):,} prompts in {path.name} are held out.")
    return Task([p for p in train if p.key not in held], [p for p in train if p.key in held])
