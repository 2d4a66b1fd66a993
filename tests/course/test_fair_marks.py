"""Marks go only to a student's own work, each student has one row, and one bad submission stops nobody else."""

import csv
import io
import json
import shutil
import zipfile
from functools import partial

import pytest

from lessons import grading
from lessons.__main__ import main
from lessons.teaching import notebooks, roster, spreadsheet, submissions
from nanorl import UserError
from tests.course.solving import solved, untouched
from tests.course.test_rosters import LESSON, graded, pick, rows, students
from tests.course.test_teaching import hand_in
from tests.support import CASES
from tests.test_input_limits import capped

EXERCISES = (*grading.EXERCISES, *grading.OPTIONAL)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def test_an_unchanged_course_holds_no_work_however_it_is_handed_in(tmp_path):
    for name in ("ada/lessons", "bo", "cy/my course/lessons"):
        shutil.copytree(grading.COURSE, tmp_path / name, ignore=shutil.ignore_patterns("*.png", "__pycache__"))
    shutil.make_archive(tmp_path / "di", "zip", tmp_path / "ada")
    (tmp_path / "eli").mkdir()
    notebooks.write_all(tmp_path / "eli", "..")
    found = submissions.read(tmp_path, EXERCISES)
    assert list(found) == ["ada", "bo", "cy", "di", "eli"]
    for lesson in grading.lessons():
        for exercise in grading.exercises(lesson):
            assert not any(work.versions(lesson, exercise, only_lesson=True) for work in found.values())


@pytest.mark.integration
def test_a_solution_that_is_copied_along_or_imported_earns_nothing_and_an_honest_one_earns_all(tmp_path):
    tools, solutions = grading.COURSE / "12_tools", grading.COURSE / "solutions"
    shutil.copytree(solutions, tmp_path / "class" / "copies" / "lessons" / "solutions")
    finds_them = "import nanorl, sys\nsys.path.append(nanorl.__path__[0] + '/../lessons')\nfrom solutions.game import *"
    next_stage = "import importlib\ntrain = importlib.import_module('lessons.04_baselines.build').train"
    honest = untouched(grading.COURSE / "04_baselines", "build").read_text(encoding="utf-8")
    for name, game, build in [("honest", solved(tools, "game"), honest), ("imports", finds_them, next_stage)]:
        hand_in(tmp_path / "class" / name / tools.name, {"game.py": game})
        hand_in(tmp_path / "class" / name / LESSON.name, {"build.py": build})
    table = graded(tmp_path, "--exercise", "12/game", "--exercise", "03/build", "--seconds", 120, "--seed", 0)
    assert pick(table, "student", "total") == [("copies", "0.0"), ("honest", "20.0"), ("imports", "0.0")]
    assert table[2]["notes"].count("solutions earn nothing") == 2


@pytest.mark.parametrize(
    ("paths", "listed", "wanted"),
    [
        ("hw_2027_01_ada/@ hw_2027_01_bo/@ hw_2027_01_cy/@", "", "hw_2027_01_ada hw_2027_01_bo hw_2027_01_cy"),
        ("hw_2027_1_ada/@ hw_2027_2_bo/@", "", "hw_2027_1_ada hw_2027_2_bo"),
        ("hw_2027_1_ada_@ hw_2027_1_bo_@", "", "hw_2027_1_ada hw_2027_1_bo"),
        ("section-a/ada/@ section-a/bo/@", "", "ada bo"),
        ("a/ada/@ a/bo/@ a/cy/notes.pdf b/ada/@ b/di/@", "", "a/ada a/bo a/cy b/ada b/di"),
        ("a/ada_@ a/bo_@ cy/@", "", "a/ada a/bo cy"),
        ("a/1/ada/@ a/2/bo/@ cy/@", "", "a/1 a/2 cy"),
        ("a/ada_1_90_@ b/bo_2_91_@", "", "a/ada b/bo"),
        ("a/ada/@ a/bo/implement.py b/cy/@", "ada bo cy", "a/ada a/bo b/cy"),
        ("class/ada/@ class/bo/@ class/lessons/03_reinforce/@", "", "class class/ada class/bo"),
        ("notebooks/ada/@ notebooks/bo/@", "", "ada bo"),
        ("ada/old/@ ada/new/@ bo/@", "ada bo", "ada bo"),
        ("ada/@ ada/old/@ ada/model_1_2_final.pt bo/lessons/@ bo/work/@", "", "ada bo"),
        ("ada/one/@ ada/two/implement.py bo/03_reinforce/@ bo/04_baselines/@", "", "ada bo"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_each_student_has_one_row(paths, listed, wanted, packed, tmp_path):
    files = {path.replace("@", "find.py"): "the same answer" for path in paths.split()}
    (tmp_path / "class.zip").write_bytes(zipped({"inner.zip": zipped(files)} if packed else files))
    found = submissions.read(tmp_path / "class.zip", EXERCISES, lambda name: name.split("/")[-1] in listed.split())
    assert [work.name.removeprefix("inner/") for work in found.values()] == wanted.split()


def test_a_roster_finds_its_students_within_sections(tmp_path):
    listed = students(tmp_path, "Name\nAda\nBo\n")
    hand_in(tmp_path / "class" / "a" / "ada", {"find.py": "1"})
    hand_in(tmp_path / "class" / "b" / "bo", {"find.py": "2"})
    found = submissions.read(tmp_path / "class", EXERCISES, partial(roster.is_listed, listed))
    joined = roster.joined(listed, found.values())
    assert [(work.name, work.files[0].content) for work in joined] == [("Ada", b"1"), ("Bo", b"2")]


def test_identifiers_go_back_as_the_roster_has_them(tmp_path):
    hand_in(tmp_path / "class" / "ada", {})
    given = CASES / "data" / "canvas_roster.csv"
    imported = graded(tmp_path, "--lesson", "03", "--roster", given, sheet="marks-import.csv")
    assert [row | {"marks": "0.0"} for row in rows(given)[1:]] == imported[1:]


def test_a_file_for_import_changes_only_formulas(tmp_path):
    kept = ["007", "3-4", "-", "+4412", "@ada", "de  la Cruz", "'t Hart", "_bo"]
    formulas = ["=A1", " =1+1", "+SUM(1)", "-2+3", "@SUM(A1)", "-cmd|' /C calc'!A0"]
    spreadsheet.write(tmp_path / "a.csv", [kept, formulas, ["a;=1", "\x1b[2J"]], for_import=True)
    written = list(csv.reader((tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert written == [kept, [f"'{cell}" for cell in formulas], ["a; '=1", "\\x1b[2J"]]


@pytest.mark.parametrize(
    "text",
    [
        "Name,ID\nAda,007\n",
        " NAME ; id \nAda;007\n",
        "RL class,\n,\nFull Name,ID\nAda,007\n",
        "Email,Identifier,full_name\na@b.c,Participant 007,Ada\n",
        "Student\tID\nAda\t007\nStudent\tID\n",
        "Name,Student,ID\nAdie,Ada,007\n",
    ],
    ids=["plain", "capitals", "a title", "other columns", "repeated", "two names"],
)
def test_a_rosters_header_is_found_however_it_is_written(text, tmp_path):
    assert [(student.name, student.id) for student in students(tmp_path, text)] == [("Ada", "007")]


def test_a_roster_without_a_header_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs a column called Student, Full name or Name. It has Ada, 7"):
        students(tmp_path, "Ada,7\nBo,8\n")


def marking(folder):
    def mark():
        assert (
            main(["grade", str(folder / "class"), "--csv", str(folder / "marks.csv"), "--exercise", "03/extend"]) == 0
        )

    yield "marking", mark


@pytest.mark.integration
def test_each_bad_submission_gets_a_note_under_a_cap_on_memory(tmp_path):
    with zipfile.ZipFile(many := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number in range(700):  # more than the cap
            archive.writestr(f"notes {number}.txt", b"a" * 10**6)
        archive.writestr("find.py", "mine")
    damaged = bytearray(zipped({"find.py": "mine" * 99}, zipfile.ZIP_LZMA))
    damaged[45:55] = b"\xff" * 10
    files = {
        "many.zip": (many.getvalue(), "holds over 200,000,000 bytes"),
        "nested.zip": (zipped(dict.fromkeys(["a.zip", "b.zip"], many.getvalue())), "holds over 200,000,000 bytes"),
        "damaged.zip": (damaged, "find.py could not be read"),
        "deep.ipynb": (b"[" * 10**5, "deep.ipynb could not be read"),
        "odd.ipynb": (b'{"cells": [7]}', "odd.ipynb could not be read"),
        "blank.ipynb": (json.dumps({"cells": [{"source": "\n" * 10**6}]}).encode(), ""),
        "names.zip": (zipped({f"extend ({'9' * 5000}).py": "mine", "a/" * 5000 + "b.py": ""}), ""),
    }
    (tmp_path / "class").mkdir()
    for name, (content, _) in files.items():
        (tmp_path / "class" / name).write_bytes(content)
    assert capped(marking, tmp_path) == {"marking": None}
    notes = dict(pick(rows(tmp_path / "marks.csv"), "student", "notes"))
    for name, (_, note) in files.items():
        assert note in notes[name.partition(".")[0]]
    (mine,) = submissions.read(tmp_path / "class", EXERCISES)["many"].versions(LESSON, "find", only_lesson=True)
    assert mine.content == b"mine"
