"""--logger: copies of the metrics for TensorBoard and Weights & Biases. metrics.jsonl stays the record."""

import importlib.util
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nanorl.storage import run_folder
from nanorl.support.console import UserError, brief, warn

Write = Callable[[int, dict[str, float]], None]


def _tensorboard(out: Path, first_step: int, stack: ExitStack) -> Write:
    from torch.utils.tensorboard import SummaryWriter

    # A resumed run repeats the steps after its checkpoint, so their old points are dropped.
    writer = stack.enter_context(SummaryWriter(str(out / "tensorboard"), purge_step=first_step, flush_secs=10))

    def write(step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)

    return write


def _wandb(out: Path, first_step: int, stack: ExitStack) -> Write:
    import wandb

    saved = run_folder.saved_config(out)
    identity = f"{zlib.crc32(ascii([saved['began'], out.resolve().name, saved['fingerprints']]).encode()):08x}"
    project = os.environ.get("WANDB_PROJECT", "nanorl")
    run = wandb.init(project=project, name=out.name, id=identity, resume="allow", dir=out, config=saved["settings"])
    stack.enter_context(run)
    run.define_metric("*", step_metric="step")  # wandb's own counter cannot go back, as a resumed run's must
    return lambda step, figures: run.log(figures | {"step": step})


_LOGGERS = {"tensorboard": _tensorboard, "wandb": _wandb}


def check(names: Sequence[str]) -> None:
    for name in names:
        if name not in _LOGGERS:
            raise UserError(f"--logger must be {' or '.join(_LOGGERS)}, not {brief(name)}.")
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin:  # without an origin, it is only a folder of logs with that name
            raise UserError(f"--logger {name} needs its package. Run: pip install {name}")


@contextmanager
def opened(names: Sequence[str], out: Path, first_step: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that logs a row. A logger that fails is dropped with a warning, and training goes on."""
    writers: dict[str, Write] = {}

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            writers.pop(name, None)
            warn(f"--logger {name} failed ({type(error).__name__}: {error}). metrics.jsonl still gets everything.")

    def log(row: Mapping[str, Any]) -> None:
        figures = {name: x for name, x in row.items() if name != "step" and x is not None and math.isfinite(x)}
        for name, write in list(writers.items()):
            with guarded(name):
                write(row["step"], figures)

    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            with guarded(name):
                writers[name] = _LOGGERS[name](out, first_step, stack)
        yield log
