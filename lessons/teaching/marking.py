"""Marking a class with the teacher's own graders: a spreadsheet, and a feedback file for each student."""

import contextlib
import csv
import itertools
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nanorl
from lessons import grading
from lessons.teaching import submissions
from nanorl import UserError
from nanorl.support.console import printable

POINTS = 10  # for each exercise, shared equally between its checks
_START_SECONDS = 300  # for importing torch on a busy machine
_interrupted = threading.Event()


class Limits(NamedTuple):
    seconds: float
    memory_gb: float


class Item(NamedTuple):
    """One check."""

    lesson: Path
    number: int
    exercise: str
    claim: str

    @property
    def column(self) -> str:
        return f"lesson {self.lesson.name[:2]} {self.exercise}"


def grade(source: Path, sheet: Path, lessons: list[Path], seed: int | None, limits: Limits) -> None:
    feedback = sheet.with_name(f"{sheet.stem}-feedback")
    for path in (sheet, feedback):
        if path.exists():
            raise UserError(f"{path} exists, and may hold marks that you changed. Give --csv a new name.")
    items = [
        Item(lesson, number, check.exercise, check.claim)
        for lesson in dict.fromkeys(lessons or grading.lessons())
        for number, check in enumerate(grading.checks(lesson))
    ]
    students = submissions.read(source, {item.exercise for item in items})
    if not lessons:
        everyone = submissions.Submission([file for work in students.values() for file in work.files], [])
        lessons = [*{item.lesson: None for item in items if everyone.versions(item.lesson, item.exercise, False)}]
        if not (items := [item for item in items if item.lesson in lessons]):
            raise UserError(f"nothing in {source} shows which lesson it answers. Name it with --lesson.")
    seed = secrets.randbits(31) if seed is None else seed % 2**63
    print(
        f"Marking {len(students)} submission(s) to {', '.join(lesson.name for lesson in lessons)}, with --seed {seed}"
    )

    sheet.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        try:
            marked = list(pool.map(lambda work: _mark(work, items, seed, limits), students.values()))
        except KeyboardInterrupt:
            _interrupted.set()
            raise UserError("stopped by Ctrl-C. Nothing was written.") from None
    feedback.mkdir()
    with sheet.open("w", encoding="utf-8-sig", newline="") as file:  # the BOM tells Excel the encoding
        table = csv.writer(file)
        table.writerow(["student", *dict.fromkeys(item.column for item in items), "total", "feedback", "notes"])
        for name, (hints, remarks) in zip(students, marked, strict=True):
            points, letter = _points(hints), _unused(feedback, name)
            letter.write_text(_letter(name, hints, remarks), encoding="utf-8", errors="replace")
            notes = remarks + [*{f"{item.column}: {hint}": None for item, hint in hints.items() if hint}]
            total = round(sum(points.values()), 1)
            table.writerow(
                [_as_text(name), *points.values(), total, _as_text(letter.name), _as_text(" | ".join(notes))]
            )
    print(f"The marks are in {sheet}, and the feedback in {feedback}")


def _mark(
    handed_in: submissions.Submission, items: list[Item], seed: int, limits: Limits
) -> tuple[dict[Item, str | None], list[str]]:
    """Each check's hint, which is None for a pass; and what the teacher should know about the files."""
    hints: dict[Item, str | None] = {}
    work, remarks, one_lesson = {}, list(handed_in.faults), len({item.lesson for item in items}) == 1
    for lesson, exercise in dict.fromkeys((item.lesson, item.exercise) for item in items):
        if versions := handed_in.versions(lesson, exercise, one_lesson):
            work[lesson.name, exercise] = versions[0].content
            if versions[1:]:
                remarks.append(f"{len(versions)} versions of {exercise}.py: marked {'/'.join(versions[0].place)}")
    for item in items:
        if (item.lesson.name, item.exercise) not in work:
            hints[item] = f"{item.exercise}.py is missing, or is as it was handed out."
    if hints and 0 < len(unused := [file.place[-1] for file in handed_in.files if not file.exercise]) < 20:
        remarks.append(f"not recognised as an exercise: {', '.join(unused)}")
    while not _interrupted.is_set() and (left := [item for item in items if item not in hints]):
        results, failure = _run(work, left, seed, limits)
        hints |= dict(zip(left, results, strict=False))
        if len(results) < len(left):  # that costs the rest of one exercise, and the others get a new process
            hints |= {item: failure for item in left[len(results) :] if item.column == left[len(results)].column}
    return {item: hints.get(item) for item in items}, remarks


def _run(
    work: dict[tuple[str, str], bytes], items: list[Item], seed: int, limits: Limits
) -> tuple[list[str | None], str]:
    """The hints of the checks that ended, and why the next one did not. It runs in a throwaway copy of the course."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        root, token = Path(scratch), secrets.token_hex(8)
        unwanted = shutil.ignore_patterns("solutions", "*.png", "*.md", "__pycache__")
        shutil.copytree(grading.COURSE, root / "lessons", ignore=unwanted)
        for (lesson, exercise), content in work.items():
            (root / "work" / lesson).mkdir(parents=True, exist_ok=True)
            (root / "work" / lesson / f"{exercise}.py").write_bytes(content)
        (results := root / secrets.token_hex(8)).touch()
        job = {"checks": [(item.lesson.name, item.number) for item in items], "results": str(results)}

        def lines() -> list[str]:
            with contextlib.suppress(OSError), results.open(encoding="utf-8", errors="replace") as file:
                return re.findall(rf"^{token} (.*)\n", file.read(10**6), re.MULTILINE)
            return []

        library = str(Path(nanorl.__file__).parent.parent)
        kept = {name: value for name, value in os.environ.items() if not re.search("TOKEN|KEY|SECRET|PASSW", name)}
        with subprocess.Popen(
            [sys.executable, "-m", "lessons.teaching.worker"],
            cwd=root,
            env=kept | {"PYTHONPATH": library, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            assert process.stdin
            with process.stdin:
                process.stdin.write(
                    json.dumps(job | {"token": token, "seed": seed, "memory_gb": limits.memory_gb}).encode()
                )
            seen, deadline = list[str](), time.monotonic() + _START_SECONDS
            while (running := process.poll() is None) and time.monotonic() < deadline and not _interrupted.wait(0.05):
                if len(now := lines()[: len(items) + 1]) > len(seen):
                    seen, deadline = now, time.monotonic() + limits.seconds
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()  # its children too
        seen = max(seen, lines(), key=len)
    failure = (
        f"It ran for more than {limits.seconds:g} seconds." if running else "Its process ended before the check did."
    )
    if not seen and not _interrupted.is_set():
        failure = "The checks gave no result. If that is so for everyone, try: python -m lessons check"
    return [json.loads(line) for line in seen[1:]], failure


def _points(hints: dict[Item, str | None]) -> dict[str, float]:
    passed: dict[str, list[bool]] = {}
    for item, hint in hints.items():
        passed.setdefault(item.column, []).append(hint is None)
    return {column: round(POINTS * sum(each) / len(each), 1) for column, each in passed.items()}


def _letter(name: str, hints: dict[Item, str | None], remarks: list[str]) -> str:
    points = _points(hints)
    lines = [f"{name}: {sum(points.values()):g} of {POINTS * len(points)} points", *remarks]
    for column, earned in points.items():
        lines += ["", f"{column}: {earned:g} of {POINTS}"]
        for item, hint in hints.items():
            if item.column == column:
                lines += [f"  {'FAIL' if hint else 'ok  '}  {item.claim}", *[f"        {hint}"] * bool(hint)]
    return printable("\n".join(lines)) + "\n"


def _unused(folder: Path, name: str) -> Path:
    stem = "for " + re.sub(r"[^\w .-]", "_", name)[:50].strip(" .")
    return next(path for n in itertools.count(1) if not (path := folder / f"{stem}{f' {n}' * (n > 1)}.txt").exists())


def _as_text(cell: str) -> str:
    """A spreadsheet would run =1+1, and turn 007 into 7 and 3-4 into a date. A leading apostrophe stops that."""
    cell = " ".join(printable(cell).encode(errors="replace").decode().split())[:2000]
    cell = re.sub(r";(?=[\s\"]*[=+@-])", "; '", cell)  # where a semicolon parts cells, it would start a new one
    return cell if not cell or cell[0].isalpha() or re.fullmatch(r"[1-9]\d{0,10}", cell) else f"'{cell}"
