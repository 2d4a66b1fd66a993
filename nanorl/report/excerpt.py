"""The part of samples.jsonl that goes into the viewer.

The page is rewritten while a run goes on, and the file may hold gigabytes. So only the lines that fit are parsed,
one step at a time: as Python objects, they take over ten times their size.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nanorl.report.samples import WATCHED, Line
from nanorl.support.console import UserError

_LINE_START = re.compile(rb'\{"step": \d+, "split": "\w+", "group": \d+(?=,)')  # as nanorl writes it


class Excerpt(NamedTuple):
    path: Path
    places: dict[int, list[range]]  # by step, the bytes of each line
    saved_steps: int  # in the whole file

    def lines(self, step: int) -> list[Line]:
        with self.path.open("rb") as file:
            return [_read(file, span) for span in self.places[step]]


def excerpts_of(path: Path, budgets: dict[str, int], wanted_step: int | None) -> dict[str, Excerpt]:
    """For each split, as many steps as fit into its budget of bytes."""
    excerpts = {}
    with path.open("rb") as file:
        places = _places(file)
    for split, budget in budgets.items():
        sizes = {step: sum(map(len, spans)) for step, spans in places[split].items()}
        steps = _evenly_spaced(sizes, budget, wanted_step)
        excerpts[split] = Excerpt(path, {step: places[split][step] for step in steps}, len(sizes))
    return excerpts


def _places(file: BinaryIO) -> dict[str, dict[int, list[range]]]:
    """By split and step, the bytes of each line that the viewer can show."""
    places: dict[str, dict[int, list[range]]] = defaultdict(lambda: defaultdict(list))
    span = range(0)
    for text in file:
        span = range(span.stop, span.stop + len(text))
        if text.endswith(b"\n") and not text.isspace():  # the last line may still be growing
            start = _LINE_START.match(text)
            line = _parsed(start[0] + b"}" if start else text, file, span)
            if line["split"] == "train" or line["group"] < WATCHED:
                places[line["split"]][line["step"]].append(span)
    return places


def _evenly_spaced(sizes: dict[int, int], budget: int, wanted: int | None) -> list[int]:
    """The first, the last and the wanted step always stay."""
    steps, stride = sorted(sizes), 1
    while True:
        kept = sorted(sizes.keys() & {*steps[::stride], *steps[-1:], wanted})
        if sum(sizes[step] for step in kept) <= budget or stride >= len(steps):
            return kept
        stride *= 2


def _read(file: BinaryIO, span: range) -> Line:
    file.seek(span.start)
    return _parsed(file.read(len(span)), file, span)


def _parsed(text: bytes, file: BinaryIO, span: range) -> Line:
    with suppress(ValueError, RecursionError):
        line = json.loads(text)
        if isinstance(line, dict) and line.keys() >= {"step", "split", "group"}:
            return line
    file.seek(0)
    number = 1 + file.read(span.start).count(b"\n")
    raise UserError(f"{file.name} line {number} is damaged. Remove that line.")
