"""From a file to rows: JSON Lines, JSON, CSV, TSV, plain text or parquet, each plain or gzipped."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

from nanorl.support.console import UserError, warn

LONGEST_ROW = 1_000_000  # characters
LONGEST_JSON = 1_000_000_000  # a .json file may be a single line
DEEPEST = 32  # lists and objects inside each other
SUFFIXES = (".jsonl", ".parquet", ".json", ".csv", ".tsv", ".txt")
Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its origin, such as "train.jsonl line 7"
_NOT_DATA = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"%PDF": "a PDF",
    b"{\\rtf": "rich text",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, and not the data itself",
}


def read_rows(path: Path, known: Collection[str]) -> Rows:
    """`known` holds the lower-case names of the columns that we look for. They show where a table starts."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with path.open("rb") as plain:
            file = cast(io.BufferedReader, gzip.GzipFile(fileobj=plain)) if plain.peek(2)[:2] == b"\x1f\x8b" else plain
            start = file.peek(64)[:64]
            if kind := next((kind for magic, kind in _NOT_DATA.items() if start.startswith(magic)), None):
                raise UserError(f"{path.name} is {kind}. Give the rows as CSV, JSON Lines or parquet.")
            if start.startswith(b"PAR1"):
                yield from _parquet(file, path.name)
                return
            encoding = json.detect_encoding(start[:4])  # by a BOM, or by where the zero bytes are
            opening = start.decode(encoding, errors="ignore")
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")  # any line ending becomes \n
            whole = suffix == ".json" or opening.lstrip().startswith("[{")
            lines = _lines(text, path.name, LONGEST_JSON if whole else LONGEST_ROW)
            if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', opening):
                yield from _json("".join(lines), path.name, known)
            elif suffix in (".csv", ".tsv") or (
                suffix == ".txt" and _delimiter(opening.splitlines()[:1], known) == "\t"
            ):
                yield from _table(lines, path.name, known)
            elif suffix in (".txt", ".text"):
                numbered = enumerate(map(str.strip, lines), 1)
                yield from ((f"{path.name} line {number}", {"text": line}) for number, line in numbered if line)
            else:
                raise UserError(f"cannot tell what {path.name} holds. End its name with one of {', '.join(SUFFIXES)}.")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path.name} is damaged or cut off ({error}). Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _lines(text: io.TextIOWrapper, name: str, longest: int) -> Iterator[str]:
    """Excel on Windows saves its plain CSV in an 8-bit encoding, so that is what we take other bytes for."""
    first: dict[bool, int] = {}  # the first line beyond ASCII that is UTF-8, and the first that is not
    for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
        if len(line) > longest:
            raise UserError(f"{name} line {number} is over the limit of {longest:,} characters. Remove or split it.")
        if "\0" in line:
            raise UserError(f"{name} line {number} has a zero byte, so the file is damaged or is not text.")
        if not line.isascii():
            valid = not re.search("[\udc80-\udcff]", line)
            first.setdefault(valid, number)
            if len(first) == 2:
                raise UserError(
                    f"{name} line {first[False]} is not UTF-8, and line {first[True]} is. Save it all as UTF-8."
                )
            if not valid:
                line = line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
                if first[False] == number:
                    example = re.search(r"\S{0,20}[^\x00-\x7f]\S{0,20}", line)
                    warn(
                        f"{name} is not UTF-8, so it is read as Windows-1252. "
                        f"Check line {number}: {example and example[0]!r}"
                    )
        yield line.lstrip("\ufeff").rstrip("\x1a")  # joined files have a BOM in the middle, and DOS's mark at the end


def _json(text: str, name: str, known: Collection[str]) -> Rows:
    """One object after another, or a list of them. Each is decoded alone, so that its line is known.

    Comments and Markdown's fences may stand between them.
    """
    decoder, gap = json.JSONDecoder(parse_constant=lambda _: None), re.compile(r"(?:[\s,]+|(?:```|#|//).*)*")
    line, counted, place, in_list, whole = 1, 0, 0, False, len(text.strip())
    while (place := gap.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        if text[place] == "]" if in_list else text[place] == "[" and not counted:
            place, in_list = place + 1, not in_list
            continue
        line, counted = line + text.count("\n", counted, place), max(place, 1)
        origin = f"{name} line {line}"
        try:
            row, end = decoder.raw_decode(text, place)
            if re.search(r"\\u[dD]", source := text[place:end]):
                json.dumps(row, ensure_ascii=False).encode()  # half of a surrogate pair cannot be tokenized
        except RecursionError:
            raise UserError(f"{origin} is nested more than {DEEPEST} deep.") from None
        except ValueError as error:
            column = f", line {error.lineno} column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise UserError(f"{origin} is not valid JSON ({getattr(error, 'msg', error)}{column}).") from None
        row = {"text": row} if isinstance(row, str) and in_list else row
        if not isinstance(row, dict):
            raise UserError(f'{origin} is not an object. A row must look like {{"prompt": ..., "answer": ...}}.')
        if len(source) == whole and (inner := _unwrapped(row, known)):
            yield from ((f"{name} row {i}", _checked(each, f"{name} row {i}")) for i, each in enumerate(inner, 1))
        else:
            plain = len(source) <= LONGEST_ROW and source.count("{") + source.count("[") <= DEEPEST
            yield origin, row if plain else _checked(row, origin)
        place = end
    if in_list:
        raise UserError(f"{name} is cut off after line {line}: its list has no closing bracket.")


def _unwrapped(whole: dict[str, Any], known: Collection[str]) -> list[dict[str, Any]]:
    """The rows of a file that is one object: {"data": [rows]}, or pandas' {column: {index: value}}."""
    if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in whole.values()):
        return [{name: column.get(i) for name, column in whole.items()} for i in next(iter(whole.values()), {})]
    lists = [x for x in whole.values() if isinstance(x, list) and x and all(isinstance(row, dict) for row in x)]
    return lists[0] if len(lists) == 1 and not any(name.lower() in known for name in whole) else []


def _checked(row: dict[str, Any], origin: str) -> dict[str, Any]:
    level: list[Any] = [row]
    size = 0
    for _ in range(DEEPEST + 1):
        size += sum(len(x) if isinstance(x, str | bytes) else 1 for x in level)
        if size > LONGEST_ROW:
            raise UserError(f"{origin} is over the limit of {LONGEST_ROW:,} characters. Remove or split it.")
        if not (nests := [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]):
            return row
        level = list(itertools.chain.from_iterable(nests))
    raise UserError(f"{origin} is nested more than {DEEPEST} deep.")


def _delimiter(lines: list[str], known: Collection[str]) -> str | None:
    """That of the first line with a known column among others."""
    for line, sign in itertools.product(lines, ",;\t|"):
        cells = [cell.strip().strip("\"'").lower() for cell in line.split(sign)]
        if len(cells) > 1 and any(cell in known for cell in cells) and not any(map(str.isdigit, cells)):
            return sign
    return None


def _table(lines: Iterator[str], name: str, known: Collection[str]) -> Rows:
    """Every cell stays text, and an empty one is absent. Titles above the header are passed over."""
    top = list(itertools.islice(lines, 20))
    heads = (i for i, line in enumerate(top) if _delimiter([line], known) or line.strip().strip('"').lower() in known)
    skipped = next(heads, next((i for i, line in enumerate(top) if line.strip(" ,;\t\n")), 0))
    usual = "\t," if ".tsv" in name.lower() else ",;\t"
    sign = _delimiter(top[skipped : skipped + 1], known) or max(usual, key="".join(top[skipped : skipped + 1]).count)
    csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))
    body = [*top[skipped:], *lines]
    # Spreadsheets quote a TSV's cells and scripts do not. Only the second kind can have text after a cell's quotes.
    bare = sign == "\t" and any(re.search(r'(^|\t)"[^"\t\n]+"[^"\t\n]', line) for line in body)
    reader = csv.reader(
        body,
        delimiter=sign,
        strict=True,
        skipinitialspace=sign != "\t",
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
    )
    header: list[str] = []
    line = skipped + 1  # where the next row starts: a cell may span lines
    try:
        for cells in reader:
            origin, line, cells = f"{name} line {line}", skipped + reader.line_num + 1, [x.strip() and x for x in cells]
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [column for column in header if column and header.count(column) > 1]:
                    raise UserError(f"{origin} has two columns named {twice[0]!r}. Rename one.")
            elif any(cells[len(header) :]):
                raise UserError(f"{origin} has more cells than the header. Put quotes around text with {sign!r} in it.")
            elif any(cells) and [cell.strip() for cell in cells] not in (header, ["```"]):  # joined or pasted files
                cells = [_with_point(cell, origin) for cell in cells] if sign == ";" else cells
                yield origin, {column: cell or None for column, cell in zip(header, cells, strict=False) if column}
    except csv.Error as error:
        raise UserError(f"{name} line {line} is not valid CSV ({error}). Check its quotes.") from None


def _with_point(cell: str, origin: str) -> str:
    """A spreadsheet parts cells with semicolons where the comma is its decimal point."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        plain, decimal = cell.replace(",", ""), cell.replace(",", ".")
        raise UserError(f"{origin}: {cell} could be {plain} or {decimal}. Write it as one of those.")
    return cell.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", cell) else cell


def _parquet(file: io.BufferedReader, name: str) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{name} is parquet, which needs pyarrow: pip install pyarrow") from None
    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(file.read())).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            row = {column: None if value != value else value for column, value in row.items()}  # pandas' NaN
            yield f"{name} row {number}", _checked(row, f"{name} row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is damaged or cut off ({error}). Copy or download it again.") from None
