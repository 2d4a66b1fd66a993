"""Writing a CSV file that a spreadsheet opens safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nanorl.support.console import printable


def write(path: Path, rows: Iterable[Sequence[str | float]], for_import: bool = False) -> None:
    """A course site finds its students by the cells of a file `for_import`, so there only formulas are changed."""
    as_text = _without_formula if for_import else _as_text
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # the BOM tells Excel the encoding
        csv.writer(file).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _without_formula(cell: str) -> str:
    """A spreadsheet would run =1+1. A leading apostrophe stops that. +4412 and @ada call nothing."""
    cell = re.sub(r";(?=[\s\"]*[=+@-])", "; '", printable(cell))  # where a semicolon parts cells, it would start one
    return f"'{cell}" if re.match(r"\s*(=|[+@-](?![\w.@]*$))", cell) else cell


def _as_text(cell: str) -> str:
    """A spreadsheet would also turn 007 into 7, and 3-4 into a date."""
    cell = _without_formula(" ".join(cell.encode(errors="replace").decode().split())[:2000])
    return cell if not cell or cell[0].isalpha() or re.fullmatch(r"(?s)[1-9]\d{0,10}|'.*", cell) else f"'{cell}"
