"""Reading JSON with clear errors, and writing so that a crash leaves the old thing or the new one."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nanorl.support.console import TrainingStopped, UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json sees through a BOM and UTF-16
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"cannot read {path}: it should hold one JSON object.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise TrainingStopped(
                f"{name} is not finite, so nothing was saved. Start again with a lower learning rate."
            )
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # a full disk arrives as this
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would make it private to its owner
    flush(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir():  # renamed first, so that its name never stands for half of it
        doomed = path.with_suffix(".deleted")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.replace(doomed))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Make a file or a folder under another name, and give it its own only when it is whole."""
    draft = path.with_name(path.name + ".partial")
    remove(draft)
    try:
        yield draft
        if draft.is_file():
            flush(draft)
        if path.is_dir():  # no system renames over a folder
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)
