"""Data that is given as Python objects, and not as a file."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from nanorl.data.cells import size_of
from nanorl.data.rows import SUFFIXES
from nanorl.support.console import UserError, brief
from nanorl.support.settings import Texts, path_text

_WANTED = "a file's path, or an iterable of rows such as a list of dicts"


class PythonRows(tuple[dict[str, Any], ...]):
    """Rows as plain dicts. They print as their number, so that no message or log ever holds all of them."""

    def __repr__(self) -> str:
        return f"<{len(self):,} rows from Python>"


Data = tuple[str, ...] | str | PythonRows  # several paths, one path, or the rows themselves


def paths_of(data: Data | None) -> tuple[str, ...]:
    if data is None or isinstance(data, PythonRows):
        return ()
    return (data,) if isinstance(data, str) else data


def path_or_rows(name: str, value: Any) -> "Data":
    """The check of a data setting. An iterable is read once, here, so that a generator works too."""
    if isinstance(value, str | os.PathLike):
        return path_text(name, value)
    if isinstance(value, PythonRows):
        return value
    # Both of these are iterable, but they give the names of their splits or columns, which would pass for prompts.
    if isinstance(value, Mapping):
        raise UserError(
            f"{name} must be {_WANTED}, not a {type(value).__name__} with the keys {brief(list(value))}. "
            'Of a DatasetDict, give one split, as in dataset["train"].'
        )
    if hasattr(value, "iloc") and hasattr(value, "columns"):
        raise UserError(f'{name} must be {_WANTED}, not a DataFrame. Give frame.to_dict("records").')
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise UserError(f"{name} must be {_WANTED}, not {brief(value)}.")

    items = list(value)
    if not items:
        raise UserError(f"{name} has no rows. If it is a generator, it may have been used up.")
    is_unordered = isinstance(value, set | frozenset)  # its order differs from one process to the next
    if isinstance(value, Texts) or all(_names_a_file(item) for item in items):
        paths = Texts(path_text(name, item) for item in (sorted(items) if is_unordered else items))
        return paths[0] if len(paths) == 1 else paths
    rows = [as_row(item, f"{name} row {number}") for number, item in enumerate(items, 1)]
    if is_unordered:
        rows.sort(key=str)
    return PythonRows(rows)


def as_row(item: Any, origin: str) -> dict[str, Any]:
    """A dict of columns. A string or a list of messages is a row with only a prompt."""
    if isinstance(item, str | list):
        item = {"prompt": item}
    if not isinstance(item, Mapping) or not all(isinstance(column, str) for column in item):
        raise UserError(f'{origin} must be a prompt, or a dict like {{"prompt": ...}}, not {brief(item)}.')
    size_of(dict(item), origin)
    return {column: _plain(value) for column, value in item.items()}


def _plain(value: Any) -> Any:
    """As a file would hold it. Otherwise the gold answer tensor(85) would be read as the text "tensor(85)"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value  # pandas' mark of an empty cell


def _names_a_file(item: Any) -> bool:
    if isinstance(item, str):
        has_a_suffix = item.lower().removesuffix(".gz").endswith(SUFFIXES) and " " not in item
        return has_a_suffix or os.path.exists(item)  # noqa: PTH110 (Path.exists fails on a long prompt)
    return isinstance(item, os.PathLike)
