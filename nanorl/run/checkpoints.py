"""Checkpoints: each rank writes the pieces that it holds, and any number of ranks can read them back.

A piece is a run of rows of a tensor, so a tensor is its pieces in rank order. The manifest is written last,
and only then does the folder get its name: a folder called step-N was whole when it was made.
"""

import functools
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from nanorl.engine import parallel
from nanorl.support.console import UserError, warn
from nanorl.support.files import read_json, remove, replacing, write_json, write_tensors


def save(checkpoints: Path, step: int, tensors: Mapping[str, Tensor], state: dict[str, Any], keep: int) -> None:
    with ExitStack() as writing:  # only the first rank's has anything in it

        def begin() -> Path:
            for leftover in (*checkpoints.glob("step-*.partial"), *checkpoints.glob("step-*.deleted")):
                remove(leftover)
            draft = writing.enter_context(replacing(checkpoints / f"step-{step}"))
            draft.mkdir(parents=True)
            return draft

        def finish() -> None:
            write_json(draft / "manifest.json", {"files": sizes, "state": state})
            writing.close()  # the folder now gets its name
            whole = [folder for number, folder in saved(checkpoints) if number <= step and not _damage(folder)]
            for old in whole[keep:]:
                remove(old)

        draft = parallel.on_first_rank(begin)
        sizes = dict(parallel.gather(functools.partial(_write_my_pieces, draft, tensors)))
        parallel.on_first_rank(finish)


def _write_my_pieces(folder: Path, tensors: Mapping[str, Tensor]) -> tuple[str, int]:
    path = folder / f"rank-{parallel.rank()}.safetensors"
    write_tensors(path, {name: parallel.piece(tensor) for name, tensor in tensors.items()})
    return path.name, path.stat().st_size


def saved(checkpoints: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    named = [(re.fullmatch(r"step-(\d+)", folder.name), folder) for folder in checkpoints.glob("step-*")]
    return sorted(((int(match[1]), folder) for match, folder in named if match), reverse=True)


def _damage(folder: Path) -> str | None:
    try:
        files = read_json(folder / "manifest.json")["files"]
    except (UserError, KeyError):
        return "its manifest.json is missing or unreadable"
    for name, size in files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (folder / name).stat().st_size != size:
            return f"{name} has {(folder / name).stat().st_size:,} of its {size:,} bytes"
    return None


def newest_whole(checkpoints: Path) -> Path | None:
    for draft in checkpoints.glob("step-*.partial"):
        warn(f"passing over {draft}, which was only half written.")
    found = saved(checkpoints)
    for _, folder in found:
        damage = _damage(folder)
        if not damage:
            return folder
        warn(f"passing over {folder}: {damage}.")
    if found:
        raise UserError(f"no checkpoint in {checkpoints} is whole. Restore one, or delete them to start from step 0.")
    return None


def read_state(folder: Path) -> dict[str, Any]:
    return read_json(folder / "manifest.json")["state"]


def load(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill this rank's piece of each tensor from whichever saved pieces overlap it."""
    paths = [folder / name for name in read_json(folder / "manifest.json")["files"]]
    for name, tensor in tensors.items():
        mine, wanted, start = parallel.piece(tensor), parallel.piece_rows(tensor), 0
        for path in paths:
            with safe_open(path, "pt") as file:  # opened for each tensor, so that pages read do not pile up
                stored = file.get_tensor(name)  # mapped, so only the rows that are copied are read
                stop = start + len(stored)
                low, high = max(start, wanted.start), min(stop, wanted.stop)
                if low < high:
                    mine[low - wanted.start : high - wanted.start] = stored[low - start : high - start]
            start = stop
        if start != len(tensor):
            raise UserError(f"{folder} holds {start} rows of {name}, and the model has {len(tensor)}.")
