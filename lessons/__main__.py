"""python -m lessons check 03 [EXERCISE]: mark your work. python -m lessons refresh: update the quoted code."""

import argparse
import sys
import textwrap
from pathlib import Path

from lessons import excerpts, grading
from nanorl.console import printable


def lesson_named(name: str) -> Path:
    """By its number, or by its folder."""
    number = Path(name).name.partition("_")[0].zfill(2)
    for lesson in grading.lessons():
        if lesson.name.startswith(f"{number}_"):
            return lesson
    names = ", ".join(lesson.name for lesson in grading.lessons())
    raise argparse.ArgumentTypeError(f"there is no lesson {name}. Choose from {names}")


def check(lesson: Path, exercises: list[str], seed: int) -> int:
    solved = 0
    for exercise in exercises:
        results = [(c.claim, c.run(lesson, seed)) for c in grading.checks(lesson) if c.exercise == exercise]
        hints = [hint for _, hint in results]
        solved += not any(hints)
        print(f"{exercise}.py")
        for number, (claim, hint) in enumerate(results):
            print(f"  {'FAIL' if hint else 'ok  '}  {claim}")
            if hint and hint not in hints[:number]:
                print(textwrap.indent(textwrap.fill(printable(hint), 92), " " * 8))
    print(f"{lesson.name}: {solved} of {len(exercises)} solved")
    return int(solved < len(exercises))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m lessons")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="mark your work on a lesson's exercises")
    checking.add_argument("lesson", type=lesson_named, help="its number, such as 03")
    checking.add_argument("exercise", nargs="?", choices=grading.EXERCISES, help="without it, all three")
    checking.add_argument("--seed", type=int, default=0, help="decides the inputs that your functions are given")
    commands.add_parser("refresh", help="for authors: copy the library's current lines into the lessons")
    given = parser.parse_args(argv)
    if given.command == "check":
        return check(given.lesson, [given.exercise] if given.exercise else list(grading.EXERCISES), given.seed)
    for page in grading.COURSE.glob("*/README.md"):
        page.write_text(excerpts.refreshed(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
