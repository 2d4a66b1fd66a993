"""CSV and TSV, as spreadsheets and scripts save them. Every cell stays text, and an empty one is absent."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator

from nanorl.data.cells import LONGEST_ROW, Row, checked, plain_name
from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError, brief, warn

_MOST_TITLE_LINES = 20


def read_table(
    lines: list[str], name: str, known: Collection[str], named: Collection[str], settings: TaskSettings
) -> Iterator[Row]:
    """`known` holds the plain names of the columns that we look for, and `named` those of them that the user gave."""
    usual = "\t," if ".tsv" in name.lower() else ",;\t"
    start = _header_line(lines[:_MOST_TITLE_LINES], name, usual, known, named)
    delimiter = delimiter_of(lines[start], known) or max(usual, key=lines[start].count)
    header: list[str] = []
    last_origin, last = "", ""
    for origin, cells in _records(lines, start, name, delimiter, settings):
        stripped = [cell.strip() for cell in cells]
        if not header:
            header = stripped
            for column, count in Counter(header).items():
                if column and count > 1:
                    raise UserError(f"{origin} has two columns named {column!r}. Rename one.")
        elif any(stripped[len(header) :]):
            raise UserError(
                f"{origin} has more cells than the header. Put quotes around text with {delimiter!r} in it."
            )
        elif any(stripped) and stripped not in (header, ["```"]):  # joined files repeat the header
            if delimiter == ";":
                cells = [_with_decimal_point(cell, origin) for cell in cells]
            last_origin, last = origin, " ".join(stripped).strip()
            row = {
                column: cell if cell.strip() else None for column, cell in zip(header, cells, strict=False) if column
            }
            yield origin, checked(row, origin)
    if re.fullmatch(r"(?i)(grand )?(totals?|sum):?( [-\d\s.,%$€£]+)?", last):
        message = f"{last_origin} looks like a spreadsheet's total: {brief(last)}. Remove that line."
        settings.refuse("total-row", message, "If it is a row like the others")


def delimiter_of(line: str, known: Collection[str]) -> str | None:
    """The one that cuts this line into a known column and others, if there is one."""
    for delimiter in ",;\t|":
        cells = _names(line, delimiter)
        if len(cells) > 1 and any(cell in known for cell in cells) and not any(cell.isdigit() for cell in cells):
            return delimiter
    return None


def _names(line: str, delimiter: str) -> list[str]:
    return [plain_name(cell.strip().strip("\"'")) for cell in line.split(delimiter)]


def _width(line: str, delimiter: str) -> int:
    """The number of its filled cells. A delimiter within quotes does not count."""
    return sum(map(bool, _names(re.sub(r'"[^"]+"', "cell", line), delimiter)))


def _header_line(top: list[str], name: str, usual: str, known: Collection[str], named: Collection[str]) -> int:
    """The index of the header among the `top` lines. Titles may stand above it.

    A line with a known name is the header, unless it may as well be a row of a table that began above it.
    """
    for index, line in enumerate(top):
        delimiter = delimiter_of(line, known) or usual[0]
        names = [cell for cell in _names(line, delimiter) if cell in known]
        if not names or not (delimiter_of(line, known) or _width(line, delimiter) == 1):
            continue
        is_as_wide = [_width(above, delimiter) >= _width(line, delimiter) for above in top[:index]]
        titles = [above for above, wide in zip(top, is_as_wide, strict=False) if wide and above[:1] not in "`#"]
        if not titles:
            return index
        if len(names) > 1 or names[0] in named or not _width(top[index - 1], delimiter):
            warn(f"{name} line {index + 1} is taken as the header, and the lines above it, {brief(titles)}, as titles.")
            return index
        warn(f"{name} line {index + 1} is taken as a row. If it is the header, give --prompt-column {names[0]}.")

    widths = [max(_width(line, delimiter) for delimiter in usual) for line in top]
    return next(index for index, width in enumerate(widths) if width >= min(2, max(widths)))


def _records(
    lines: list[str], start: int, name: str, delimiter: str, settings: TaskSettings
) -> Iterator[tuple[str, list[str]]]:
    """The origin and the cells of each record from the header on. A quoted cell may span lines."""
    csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))
    # Spreadsheets quote a TSV's cells and scripts do not. Only the second kind can have text after a cell's quotes.
    is_unquoted = delimiter == "\t" and any(re.search(r'(^|\t)"[^"\t]+"[^"\t]', line) for line in lines[start:])
    reader = csv.reader(
        (line + "\n" for line in lines[start:]),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=delimiter != "\t",
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    first = start  # the index of the record's first line
    suspects, multiline = [], 0
    # A comma with a space after it belongs to a sentence, unless the header is written so too.
    between_cells = re.escape(delimiter) + ("" if f"{delimiter} " in lines[start] else "(?! )")
    try:
        for cells in reader:
            end = start + reader.line_num
            multiline += end > first + 1
            if end > first + 1 and _look_like_rows(lines[first:end], between_cells, len(cells)):
                suspects.append(f"lines {first + 1} to {end}")
            yield f"{name} line {first + 1}", cells
            first = end
    except csv.Error as error:
        raise UserError(f"{name} line {first + 1} is not valid CSV ({error}). Check its quotes.") from None
    # A quoted header shows that a program wrote the quotes. Of many cells with line breaks, some look so by chance.
    if suspects and not lines[start].startswith('"') and 2 * len(suspects) >= multiline:
        settings.refuse(
            "multiline-cells",
            f"a quote joins {suspects[0]} of {name} into one row, though each line looks like a row of its own. "
            'If the quote belongs to the text, write the cell as """Hello".',
            "If the lines are one row",
        )


def _look_like_rows(lines: list[str], between_cells: str, cells: int) -> bool:
    counts = [len(re.findall(between_cells, line)) for line in lines if line.strip()]
    is_escaped = any(re.search(r'\w""|""\w', line) for line in lines)  # so whatever wrote it knew the rules of quotes
    return cells > 1 and not is_escaped and all(counts) and counts[:1] == counts[-1:] == [cells - 1]


def _with_decimal_point(cell: str, origin: str) -> str:
    """A spreadsheet separates cells with semicolons where the comma is its decimal point."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        plain, decimal = cell.replace(",", ""), cell.replace(",", ".")
        raise UserError(f"{origin}: {cell} could be {plain} or {decimal}. Write it as one of those.")
    return cell.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", cell) else cell
