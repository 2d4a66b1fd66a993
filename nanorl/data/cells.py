"""Finding a cell in a row, however its column is spelled."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Row = tuple[str, dict[str, Any]]  # its origin, such as "train.jsonl line 7", and its cells by column


def plain_name(column: str) -> str:
    """Column names are compared in this form, so that `Final Answer` is `final_answer`."""
    return column.strip().lower().replace(" ", "_").replace("-", "_")


def lookup(cells: Any, name: str | None) -> Any:
    """The cell of this column, or None. a.b is b inside a."""
    if name is None or not isinstance(cells, dict):
        return None
    if cells.get(name) is not None:
        return cells[name]
    if name not in cells:
        for column, cell in cells.items():
            if plain_name(str(column)) == plain_name(name):
                return cell
    outer, dot, inner = name.partition(".")
    return lookup(parsed(lookup(cells, outer)), inner) if dot else None


def parsed(cell: Any, is_nested: bool = False) -> Any:
    """A table holds messages and objects as text: as JSON, or as Python or numpy prints them.

    Only text that starts like an object is parsed, unless the caller knows that the cell `is_nested`.
    """
    if isinstance(cell, str) and (is_nested or re.match(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""", cell)):
        for parse in (json.loads, _literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def _literal(text: str) -> Any:
    return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text.strip()))  # numpy prints no comma between items


def strings_in(cell: Any) -> Iterator[str]:
    """The cell itself, or the strings in its nested lists and dicts."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | tuple | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from strings_in(item)
