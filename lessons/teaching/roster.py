"""The list of a class's students: Canvas's gradebook, Moodle's grading worksheet, or any table with a name column."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lessons.teaching.submissions import Submission
from nanorl import UserError
from nanorl.data.cells import plain_name
from nanorl.data.rows import read_rows

_NAMES = [plain_name(column) for column in ("Student", "Full name", "Name")]
_IDS = [plain_name(column) for column in ("ID", "Identifier")]
_CANVAS_COLUMNS = ("Student", "ID", "SIS User ID", "SIS Login ID", "Section")
_MOODLE_COLUMNS = ("Identifier", "Full name", "Grade", "Last modified (grade)")
Table = list[list[str | float]]


class Student(NamedTuple):
    name: str
    id: str
    late: bool
    cells: dict[str, str]  # the roster's whole row


def read(path: Path) -> list[Student]:
    students: list[Student] = []
    for origin, row in read_rows(path, _NAMES + _IDS):
        cells = {column: str(cell or "").strip() for column, cell in row.items()}
        plain = {plain_name(column): cell for column, cell in cells.items()}
        if not plain.keys() & _NAMES:
            raise UserError(f"{path} needs a column called Student, Full name or Name. It has {', '.join(cells)}.")
        name = next(plain[column] for column in _NAMES if column in plain)
        number = next((plain[column] for column in _IDS if column in plain), "").removesuffix(".0")
        if not number and (not name or "section" in plain and "id" in plain):  # such as Canvas's "Points Possible"
            continue
        if "Identifier" in cells:  # "Participant 123", in the teacher's language
            number = number.rpartition(" ")[2]
        if number and any(student.id == number for student in students):
            raise UserError(f"{origin} repeats the ID {number}. Each student needs a different one.")
        students.append(Student(name, number, bool(re.search(r"\blate\b", plain.get("status", ""))), cells))
    if not students:
        raise UserError(f"{path} lists no students.")
    return students


@functools.cache
def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def _is_theirs(work: Submission, student: Student) -> bool:
    if work.id and student.id:
        return work.id == student.id
    last, _, first = student.name.partition(",")  # Canvas writes "Lovelace, Ada"
    name = work.name.rpartition("/")[2]  # without its section
    return _letters(name) in {_letters(student.name), _letters(first + last), _letters(student.id)} - {""}


def is_listed(students: list[Student], name: str) -> bool:
    return any(_is_theirs(Submission([], [], name), student) for student in students)


def joined(students: list[Student], handed_in: Iterable[Submission]) -> list[Submission]:
    """One submission for each student, in the roster's order. Work that matches nobody follows, with a note."""
    found: dict[int, Submission] = {}
    others = []
    for work in handed_in:
        matches = [number for number, student in enumerate(students) if _is_theirs(work, student)]
        if len(matches) > 1:
            raise UserError(f"{work.name} matches {len(matches)} students of the roster. Name that work by its ID.")
        if not matches:
            others.append(work._replace(faults=[*work.faults, "not on the roster"]))
        elif matches[0] in found:
            raise UserError(f"{students[matches[0]].name} has two submissions. Remove one, or put both in one folder.")
        else:
            found[matches[0]] = work
    listed = []
    for number, student in enumerate(students):
        work = found.get(number, Submission([], ["no submission"]))
        listed.append(work._replace(name=student.name, id=student.id or work.id, late=student.late or work.late))
    return listed + others


def for_import(students: list[Student], totals: Iterable[float], out_of: float, title: str) -> Table | None:
    """The marks in the form that the roster's own site imports, or None if it is from neither site.

    `totals` are in the order of `joined`.
    """
    columns = students[0].cells.keys()
    if columns >= {"Student", "ID", "Section"}:
        kept = [column for column in _CANVAS_COLUMNS if column in columns]
        table: Table = [[*kept, title], ["Points Possible", *[""] * (len(kept) - 1), out_of]]
        for student, total in zip(students, totals, strict=False):
            table.append([*(student.cells.get(column, "") for column in kept), total])
        return table
    if columns >= {*_MOODLE_COLUMNS, "Maximum Grade"}:
        table = [list(_MOODLE_COLUMNS)]
        for student, total in zip(students, totals, strict=False):
            cells = student.cells
            grade = round(total / out_of * _maximum_grade(cells), 2)
            table.append([grade if column == "Grade" else cells.get(column, "") for column in _MOODLE_COLUMNS])
        return table
    return None


def _maximum_grade(cells: Mapping[str, str]) -> float:
    text = cells.get("Maximum Grade", "")
    if not re.fullmatch(r"\d+([.,]\d\d?)?", text):
        raise UserError(f"the roster's Maximum Grade is {text!r}, which is not a number of points.")
    return float(text.replace(",", "."))
