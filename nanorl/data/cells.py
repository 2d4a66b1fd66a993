"""A row's cells: finding one however its column is spelled, parsing it, and the limits on their size."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from nanorl.support.console import UserError

Row = tuple[str, dict[str, Any]]  # its origin, such as "train.jsonl line 7", and its cells by column
LONGEST_ROW = 1_000_000  # characters
_DEEPEST = 32  # lists and objects inside each other
TOO_DEEP = f"is nested more than {_DEEPEST} deep."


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


def parsed(cell: Any, origin: str = "the data", is_nested: bool = False) -> Any:
    """A table holds messages and objects as text: as JSON, or as Python or numpy prints them.

    Only text that starts like an object is parsed, unless the caller knows that the cell `is_nested`.
    """
    if isinstance(cell, str) and (is_nested or re.match(r"""\s*+\[?\s*+\{\s*["']\w+["']\s*:""", cell)):
        for parse in (json.loads, _literal):
            try:
                value = parse(cell)
            except RecursionError:
                raise UserError(f"{origin} has a cell that {TOO_DEEP}") from None
            except (ValueError, SyntaxError, TypeError, MemoryError):
                continue
            size_of(value, f"{origin} has a cell that")
            return value
    return cell


def _literal(text: str) -> Any:
    return ast.literal_eval(re.sub(r"\}[^\S\n]*\n\s*\{", "}, {", text.strip()))  # numpy prints no comma between items


def strings_in(cell: Any) -> Iterator[str]:
    """The cell itself, or the strings in its nested lists and dicts."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, list | tuple | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from strings_in(item)


def checked(row: dict[str, Any], origin: str) -> dict[str, Any]:
    if size_of(row, origin) > LONGEST_ROW:
        raise UserError(f"{origin} is over the limit of {LONGEST_ROW:,} characters. Remove or split it.")
    return row


def size_of(value: Any, origin: str, depth: int = 0) -> int:
    """In characters. It refuses a value that is nested too deep, so other code may walk it by recursion."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, list | tuple | dict):
        return 1
    if depth == _DEEPEST:
        raise UserError(f"{origin} {TOO_DEEP}")
    items = value.values() if isinstance(value, dict) else value
    return 1 + sum(size_of(item, origin, depth + 1) for item in items)
