"""Checkpoints: each rank writes the pieces that it holds, and any number of ranks can read them back.

A piece is a run of rows of a tensor, so a tensor is its pieces in rank order. The manifest is written last,
and only then does the folder get its name: a folder called step-N was whole when it was made. The manifest's
checksums show whether it still is.
"""

import functools
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanorl.engine import parallel
from nanorl.storage import upgrade
from nanorl.support.console import UserError, warn
from nanorl.support.files import checksum, digest, read_json, remove, replacing, write_json, write_tensors


def save(checkpoints: Path, step: int, tensors: Mapping[str, Tensor], state: dict[str, Any], keep: int) -> None:
    """As step-N. Then only the `keep` newest stay."""

    def remove_leftovers() -> None:
        for leftover in (*checkpoints.glob("step-*.partial"), *checkpoints.glob("step-*.deleted")):
            remove(leftover)

    def remove_old_ones() -> None:
        # No old checkpoint is read again: this one is good, and a resume sets aside those that it finds damaged.
        for old in [folder for number, folder in saved(checkpoints) if number <= step][keep:]:
            remove(old)

    parallel.on_first_rank(remove_leftovers)
    write(checkpoints / f"step-{step}", tensors, state)
    parallel.on_first_rank(remove_old_ones)


def write(folder: Path, tensors: Mapping[str, Tensor], state: dict[str, Any]) -> None:
    with ExitStack() as writing:  # only the first rank's has anything in it

        def begin() -> Path:
            draft = writing.enter_context(replacing(folder, outdated=r"rank-\d+\.safetensors"))
            draft.mkdir(parents=True)
            return draft

        def finish() -> None:
            sizes = {name: size for name, size, _ in written}
            checksums = {name: sha256 for name, _, sha256 in written} | {"state": digest(state)}
            write_json(draft / "manifest.json", {"files": sizes, "sha256": checksums, "state": state})
            writing.close()  # the folder now gets its name

        draft = parallel.on_first_rank(begin)
        written = parallel.gather(functools.partial(_write_my_pieces, draft, tensors))
        parallel.on_first_rank(finish)


def _write_my_pieces(folder: Path, tensors: Mapping[str, Tensor]) -> tuple[str, int, str]:
    """Returns the file's name, size and checksum."""
    path = folder / f"rank-{parallel.rank()}.safetensors"
    write_tensors(path, {name: parallel.piece(tensor) for name, tensor in tensors.items()})
    return path.name, path.stat().st_size, checksum(path)


def saved(checkpoints: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    named = [(re.fullmatch(r"step-(\d+)", folder.name), folder) for folder in checkpoints.glob("step-*")]
    return sorted(((int(match[1]), folder) for match, folder in named if match), reverse=True)


def is_checkpoint(folder: Path) -> bool:
    return any(folder.glob("rank-*.safetensors"))


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything is."""
    try:
        manifest = read_json(folder / "manifest.json")
        sizes, state, checksums = dict(manifest["files"]), dict(manifest["state"]), dict(manifest.get("sha256", {}))
    except (UserError, KeyError, TypeError, ValueError):
        return "its manifest.json is missing or unreadable"
    if checksums and checksums.get("state") != digest(state):
        return "the state in its manifest.json does not match its checksum"
    for name, size in sizes.items():
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        if path.stat().st_size != size:
            return f"{name} has {path.stat().st_size:,} of its {size:,} bytes"
        if checksums and checksums.get(name) != checksum(path):
            return f"{name} does not match its checksum"
        if not checksums and not upgrade.looks_sound(path):
            return f"{name} is unreadable, or holds numbers that are not finite"
    return None


def newest_whole(checkpoints: Path) -> Path | None:
    for draft in checkpoints.glob("step-*.partial"):
        warn(f"passing over {draft}, which was only half written.")
    for _, folder in saved(checkpoints):
        problem = damage(folder)
        if not problem:
            return folder
        warn(f"passing over {folder}: {problem}.")
    return None


def read_state(folder: Path) -> dict[str, Any]:
    return read_json(folder / "manifest.json")["state"]


def _pieces(folder: Path) -> list[Path]:
    return [folder / name for name in read_json(folder / "manifest.json")["files"]]


def names(folder: Path) -> list[str]:
    with safe_open(_pieces(folder)[0], "pt") as file:
        return list(file.keys())


def whole(folder: Path, name: str) -> Tensor:
    """One tensor, from all its pieces."""
    pieces = []
    try:
        for path in _pieces(folder):
            with safe_open(path, "pt") as file:
                pieces.append(file.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {name} from the checkpoint {folder}: {error}") from None
    return torch.cat(pieces)


def load(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill this rank's piece of each tensor from whichever saved pieces overlap it."""
    paths = _pieces(folder)
    for name, tensor in tensors.items():
        mine = parallel.piece(tensor)
        wanted = parallel.piece_rows(tensor)
        start = 0
        for path in paths:
            with safe_open(path, "pt") as file:  # opened for each tensor, so that pages read do not pile up
                if name not in set(file.keys()):
                    raise UserError(f"{path} lacks {name}. If it is damaged, move {folder} away, and resume again.")
                stored = file.get_tensor(name)  # mapped, so only the rows that are copied are read
                stop = start + len(stored)
                low, high = max(start, wanted.start), min(stop, wanted.stop)
                if low < high:
                    mine[low - wanted.start : high - wanted.start] = stored[low - start : high - start]
            start = stop
        if start != len(tensor):
            raise UserError(f"{folder} holds {start} rows of {name}, and the model has {len(tensor)}.")
