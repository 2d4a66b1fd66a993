"""From a file to rows: JSON Lines, JSON, CSV, TSV, plain text or parquet, each plain or gzipped."""

import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from nanorl.data import tables
from nanorl.data.cells import LONGEST_ROW, TOO_DEEP, Row, checked, plain_name
from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError
from nanorl.support.text import check_size, decode, read_bytes

Rows = Iterator[Row]
SUFFIXES = (".jsonl", ".parquet", ".json", ".csv", ".tsv", ".txt")
_NOT_DATA = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"%PDF": "a PDF",
    b"{\\rtf": "rich text",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, and not the data itself",
}
_BETWEEN_ROWS = re.compile(r"(?:[\s,]+|(?:```|#|//).*)*+")  # commas, comments and Markdown's fences


def read_rows(
    path: Path, known: Collection[str], named: Collection[str] = (), settings: TaskSettings | None = None
) -> Rows:
    """A table's header is found by the `known` column names, and by those that the user has `named`."""
    name, content, settings = path.name, read_bytes(path), settings or TaskSettings()
    for start, kind in _NOT_DATA.items():
        if content.startswith(start):
            raise UserError(f"{name} is {kind}. Give the rows as CSV, JSON Lines or parquet.")
    if content.startswith(b"PAR1"):
        return _parquet(content, name)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    text = decode(content, name, settings.encoding, "damaged-text" not in settings.allow, flags=True)
    # Joined files have a byte-order mark in the middle, and DOS puts a mark of its own at the end.
    text = re.sub("(?m)^\ufeff+", "", text).rstrip("\x1a")
    lines = text.split("\n")  # not splitlines, which also splits at characters that JSON's strings may hold
    _check_lines(lines, name, is_one_list=suffix == ".json" or text.lstrip().startswith("[{"))

    known = {*known, *named}
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json(text, name, known)
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and tables.delimiter_of(lines[0], known) == "\t"):
        return tables.read_table(lines, name, known, named, settings)
    if suffix in (".txt", ".text"):
        return _plain_lines(lines, name)
    raise UserError(f"cannot tell what {name} holds. End its name with one of {', '.join(SUFFIXES)}.")


def _check_lines(lines: list[str], name: str, is_one_list: bool) -> None:
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise UserError(f"{name} line {number} has a zero byte, so the file is damaged or is not text.")
        if len(line) > LONGEST_ROW and not is_one_list:
            raise UserError(f"{name} line {number} is over the limit of {LONGEST_ROW:,} characters. Split it.")


def _plain_lines(lines: list[str], name: str) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{name} line {number}", {"text": line.strip()}


def _json(text: str, name: str, known: Collection[str]) -> Rows:
    """One object after another, a list of them, or a single object that holds the rows."""
    rows = list(_objects(text, name))
    inner = _unwrapped(rows[0][1], known) if len(rows) == 1 else []
    if inner:
        rows = [(f"{name} row {number}", row) for number, row in enumerate(inner, 1)]
    for origin, row in rows:
        yield origin, checked(row, origin)


def _objects(text: str, name: str) -> Rows:
    """Each is decoded alone, so that its line is known."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is pandas' mark of an empty cell
    line, counted = 1, 0  # the line at which the character `counted` stands
    place, in_list, is_first = _next_row(text, 0), False, True
    while place < len(text):
        if text[place] == "]" if in_list else text[place] == "[" and is_first:
            place, in_list = _next_row(text, place + 1), not in_list
            continue
        line, counted, is_first = line + text.count("\n", counted, place), place, False
        origin = f"{name} line {line}"
        row, end = _decode_row(decoder, text, place, origin)
        if isinstance(row, str) and in_list:
            row = {"text": row}
        if not isinstance(row, dict):
            raise UserError(f'{origin} is not an object. A row must look like {{"prompt": ..., "answer": ...}}.')
        yield origin, row
        place = _next_row(text, end)
    if in_list:
        raise UserError(f"{name} is cut off after line {line}: its list has no closing bracket.")


def _next_row(text: str, place: int) -> int:
    gap = _BETWEEN_ROWS.match(text, place)
    return gap.end() if gap else place


def _decode_row(decoder: json.JSONDecoder, text: str, place: int, origin: str) -> tuple[Any, int]:
    """The value that starts at this place, and where it ends."""
    try:
        row, end = decoder.raw_decode(text, place)
        if re.search(r"\\u[dD]", text[place:end]):
            json.dumps(row, ensure_ascii=False).encode()  # half of a surrogate pair cannot be tokenized
    except RecursionError:
        raise UserError(f"{origin} {TOO_DEEP}") from None
    except ValueError as error:
        raise UserError(f"{origin} is not valid JSON ({error}).") from None
    return row, end


def _unwrapped(whole: dict[str, Any], known: Collection[str]) -> list[dict[str, Any]]:
    """The rows of a file that is one object: {"data": [rows]}, or pandas' {column: {index: value}}."""
    if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in whole.values()):
        by_index: dict[str, dict[str, Any]] = {}
        for name, column in whole.items():
            for index, cell in column.items():
                by_index.setdefault(index, {})[name] = cell
        return list(by_index.values())
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    lists = [value for value in lists if all(isinstance(row, dict) for row in value)]
    is_a_row = any(plain_name(name) in known for name in whole)
    return lists[0] if len(lists) == 1 and not is_a_row else []


def _parquet(content: bytes, name: str) -> Rows:
    """It stores a repeated value only once, so it is measured both as it is stored and as it would be written out."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{name} is parquet, which needs pyarrow: pip install pyarrow") from None
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
        check_size(sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks), name)
        repeating = list({chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page})
        indexed = pyarrow.parquet.ParquetFile(io.BytesIO(content), read_dictionary=repeating)
        columns = (column for number in range(len(groups)) for column in indexed.read_row_group(number).columns)
        check_size(sum(_written_out(array) for column in columns for array in column.chunks), name)

        for number, row in enumerate((row for batch in file.iter_batches(1024) for row in batch.to_pylist()), 1):
            row = {column: None if value != value else value for column, value in row.items()}  # pandas' NaN
            yield f"{name} row {number}", checked(row, f"{name} row {number}")
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(f"{name} is damaged or cut off ({error}). Copy or download it again.") from None


def _written_out(array: Any) -> int:
    """The bytes of an Arrow array, if each index into its dictionary of texts were replaced by the text."""
    from pyarrow import StructArray, compute

    if hasattr(array, "dictionary"):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, StructArray):
        return sum(map(_written_out, array.flatten()))
    return _written_out(array.values) if hasattr(array, "values") else array.nbytes
