"""python -m lessons check 03: mark your work. docs/teaching.md explains the commands for teachers."""

import argparse
import sys
import textwrap
from pathlib import Path

from lessons import excerpts, grading
from lessons.teaching import handout, marking, notebooks
from nanorl.support.console import UserError, printable


def lesson_named(name: str) -> Path:
    """By its number, or by its folder."""
    number = Path(name).name.partition("_")[0].zfill(2)
    for lesson in grading.lessons():
        if lesson.name.startswith(f"{number}_"):
            return lesson
    names = ", ".join(lesson.name for lesson in grading.lessons())
    raise argparse.ArgumentTypeError(f"there is no lesson {name}. Choose from {names}")


def positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0 and below a million")
    return float(text)


def check(lesson: Path, only: str | None, folder: Path, seed: int) -> int:
    exercises, solved = grading.exercises(lesson), 0
    if only and only not in exercises:
        raise UserError(f"{lesson.name} has no checks for {only}. Choose from {', '.join(exercises)}.")
    for exercise in (exercises := [only] if only else exercises):
        results = [(c.claim, c.run(folder, seed)) for c in grading.checks(lesson) if c.exercise == exercise]
        hints = [hint for _, hint in results]
        solved += not any(hints)
        print(f"{exercise}.py")
        for number, (claim, hint) in enumerate(results):
            print(f"  {'FAIL' if hint else 'ok  '}  {claim}")
            if hint and hint not in hints[:number]:
                print(textwrap.indent(textwrap.fill(printable(hint), 92), " " * 8))
    print(f"{lesson.name}: {solved} of {len(exercises)} solved")
    return int(solved < len(exercises))


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("python -m lessons")
    commands = top.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="mark your work on a lesson's exercises")
    checking.add_argument("lesson", type=lesson_named, help="its number, such as 03")
    checking.add_argument("exercise", nargs="?", help="implement, find or extend; without it, all")
    checking.add_argument("--folder", type=Path, help="where your files are; without it, the lesson's folder")
    checking.add_argument("--seed", type=int, default=0, help="decides the inputs that your functions are given")

    for name, does in {
        "notebooks": "write the lessons as notebooks",
        "handout": "export the course for a class",
    }.items():
        exporting = commands.add_parser(name, help=does)
        exporting.add_argument("folder", type=Path, help="a new or empty folder")
        exporting.add_argument("--install", help="where notebooks get the course: a folder, a .zip or a git URL")

    grade = commands.add_parser("grade", help="mark a class's work. This runs their code.")
    grade.add_argument(
        "submissions", type=Path, help="a folder or zip, with a folder, zip or notebook for each student"
    )
    grade.add_argument("--csv", type=Path, required=True, help="a new file for the marks; feedback goes beside it")
    grade.add_argument("--lesson", type=lesson_named, action="append", help="without it, those that anyone worked on")
    grade.add_argument("--seed", type=int, help="keep it private; without it, a random one, which is printed")
    grade.add_argument("--seconds", type=positive, default=20, help="the time limit of each check (default: 20)")
    grade.add_argument("--memory-gb", type=positive, default=2, help="beyond Python's own, on Linux (default: 2)")
    commands.add_parser("refresh", help="for authors: copy the library's current lines into the lessons")
    return top


def main(argv: list[str] | None = None) -> int:
    given = parser().parse_args(argv)
    try:
        if given.command == "check":
            return check(given.lesson, given.exercise, given.folder or given.lesson, given.seed)
        if given.command == "notebooks":
            notebooks.write_all(handout.claim(given.folder), given.install or str(excerpts.ROOT))
            print(f"The notebooks are in {given.folder}")
        elif given.command == "handout":
            handout.export(given.folder, given.install)
            print(f"The course is in {given.folder}, without solutions or private checks.")
        elif given.command == "grade":
            limits = marking.Limits(given.seconds, given.memory_gb)
            marking.grade(given.submissions, given.csv, given.lesson or [], given.seed, limits)
        else:
            for page in grading.COURSE.glob("*/README.md"):
                page.write_text(excerpts.refreshed(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
    except (UserError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
