"""The run folder: its lock, its config.json and its logs. docs/training.md describes the format."""

import itertools
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from nanorl.storage import upgrade
from nanorl.support.console import UserError, warn
from nanorl.support.files import flush, read_json, recover, replacing, write_json

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl")
_REPORTS = ("curves.png", "calibration.png", "report.html")
_CONTENTS = ("config.json", *LOGS, *_REPORTS, "checkpoints", "model", "adapter", "start", "inputs")
# --resume lets these change. They alter how a run is computed or watched, not what it learns.
FREE_ON_RESUME = (
    *("steps", "token_budget", "out", "resume", "dry_run"),
    *("micro_batch_tokens", "sampler_rows", "dtype", "device", "timeout_minutes"),
    *("activation_checkpointing", "offload_reference", "offload_optimizer"),
    *("save_every", "keep_checkpoints", "keep_best", "export_dtype", "save_all_rollouts"),
    *("eval_every", "quiet", "logger", "tool_workers", "unsandboxed_python"),
    *("env_seconds", "env_workers"),
    *("allow", "encoding"),  # the data's fingerprint shows whether they change anything
    "reward_input",  # a reward that fails for lack of it must be able to go on with it
)
# --resume lets these change too. They alter the run's results, so config.json lists each change.
RECORDED_ON_RESUME = ("lr", "critic_lr", "eval_problems")


def is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and "format_version" in read_json(folder / "config.json")


def run_of(model: Path) -> Path | None:
    """The run that has trained this model, if `model` is its folder, its model/, its adapter/ or a checkpoint."""
    model = model.expanduser().resolve()
    if model.parent.name == "checkpoints":
        run = model.parent.parent
    else:
        run = model.parent if model.name in ("model", "adapter") and is_run(model.parent) else model
    return run if is_run(run) else None


def kept_copy(folder: Path, role: str) -> Path:
    """Where a run keeps a model that it uses. It starts from start/, unless it starts from an adapter."""
    is_start = role == "model" and not (folder / "inputs" / role).is_dir()
    return folder / "start" if is_start else folder / "inputs" / role


def saved_config(folder: Path) -> dict[str, Any]:
    if not is_run(folder):
        raise UserError(f"{folder} holds no run to resume. Check --out, or leave out --resume to start one.")
    saved = read_json(folder / "config.json")
    if saved["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} was written by a newer nanorl (format {saved['format_version']}). Upgrade to open it."
        )
    missing = [key for key in ("settings", "fingerprints", "began") if key not in saved]
    if missing:
        raise UserError(f"{folder / 'config.json'} is damaged: it lacks {', '.join(missing)}. Restore it from a copy.")
    logged_steps = (row["step"] for row in read_log(folder / "metrics.jsonl"))
    return upgrade.config(saved, logged_steps if (folder / "model").is_dir() else None)


def check_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file. Give a folder.")
    found = [name for name in _CONTENTS if (folder / name).exists()]
    if found:
        raise UserError(
            f"--out {folder} already holds {', '.join(found)}. Choose another folder, or continue it with --resume."
        )


def fresh(label: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for count in itertools.count(1):
        folder = Path("runs", stem if count == 1 else f"{stem}-{count}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            if not folder.parent.is_dir():
                raise UserError("runs is not a folder here. Choose another place with --out.") from None
        except OSError as error:
            raise UserError(f"cannot make {folder}: {error.strerror}. Choose another place with --out.") from None
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops this lock when its process dies, so a killed run leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"another process is writing to {folder}. Stop it first, or choose another --out.") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with held:
        for name in ("model", "adapter", "checkpoints/best"):
            recover(folder / name)
        yield


def without_nan(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has none."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}


def append(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with log.open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(without_nan(row)) + "\n" for row in rows)


def read_log(log: Path) -> Iterator[dict[str, Any]]:
    """Its whole rows. A kill may have cut the last one short."""
    if not log.is_file():
        return
    with log.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):  # also for a byte that is not UTF-8
                row = None
            if not isinstance(row, dict) or not isinstance(row.get("step"), int):
                raise UserError(f"{log} line {number} is damaged. Remove that line.")
            yield row


def read_metrics(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One dict for each step of a run, from step 0 on. The run may still be going."""
    path = Path(folder).expanduser()
    log = path if path.name == "metrics.jsonl" else path / "metrics.jsonl"
    if not log.is_file():
        raise UserError(f"{path} holds no metrics.jsonl. Give the folder that nanorl.train returned.")
    return list(read_log(log))


def keep_algorithm_source(folder: Path, source: str) -> Path:
    """As algorithm.py. A version that differs from the kept ones goes beside them, as algorithm-2.py and so on."""
    content = source.encode(errors="replace")
    for version in itertools.count(1):
        path = folder / ("algorithm.py" if version == 1 else f"algorithm-{version}.py")
        if not path.exists():
            with replacing(path) as draft:
                draft.write_bytes(content)
        if path.is_file() and path.read_bytes() == content:
            break
    return path


def model_step(folder: Path) -> int:
    """The step whose weights model/ holds, or 0 if there is none."""
    return saved_config(folder)["model_step"] if (folder / "model").is_dir() else 0


def add_to_config(folder: Path, **values: Any) -> None:
    write_json(folder / "config.json", saved_config(folder) | values)


def set_aside(folder: Path, step: int, unusable_checkpoints: list[Path]) -> None:
    """The run goes back to `step`. Keep all that it made after that, which it would otherwise write over."""
    later_rows = {name: [row for row in read_log(folder / name) if row["step"] > step] for name in LOGS}
    later_folders = list(unusable_checkpoints)
    if model_step(folder) > step:
        later_folders += [folder / name for name in ("model", "adapter") if (folder / name).is_dir()]
    if not later_folders and not any(later_rows.values()):
        return
    number = 1
    while (folder / "superseded" / str(number)).exists():
        number += 1
    place = folder / "superseded" / str(number)
    place.mkdir(parents=True)
    for name, rows in later_rows.items():
        append(place / name, rows)
    flush_logs(place)
    for path in later_folders:
        path.rename(place / path.name)
    kept = ["the logs' lines"] * any(later_rows.values()) + [f"{path.name}/" for path in later_folders]
    warn(f"the run goes on from step {step}. What came later or is damaged is kept in {place}: {', '.join(kept)}")


def rewind_logs(folder: Path, last_step: int) -> None:
    """Forget the steps after `last_step`, which are about to be run again."""
    for name in LOGS:
        with replacing(folder / name) as draft:
            append(draft, (row for row in read_log(folder / name) if row["step"] <= last_step))


def unevaluated(folder: Path, step: int) -> tuple[dict[str, Any], list[dict[str, Any]]] | None:
    """A step's metrics and samples, if they were logged without an evaluation."""
    rows, samples = ([row for row in read_log(folder / name) if row["step"] == step] for name in LOGS)
    return (rows[0], samples) if rows and "eval/problems" not in rows[0] else None


def flush_logs(folder: Path) -> None:
    for name in LOGS:
        flush(folder / name)
