"""The part of samples.jsonl that goes into the viewer.

The page is rewritten while a run goes on, and the file may hold gigabytes. So only the lines that fit are parsed.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nanorl.report.samples import WATCHED, Line
from nanorl.support.console import UserError

_LINE_START = re.compile(rb'\{"step": ?(\d+), ?"split": ?"(train|eval)", ?"group": ?(\d+)')


class Excerpt(NamedTuple):
    lines: dict[int, list[Line]]  # by step
    saved_steps: int  # in the whole file


class _Place(NamedTuple):
    number: int  # of the line
    offset: int
    size: int


def excerpts_of(path: Path, budgets: dict[str, int], wanted_step: int | None) -> dict[str, Excerpt]:
    """For each split, as many steps as fit into its budget of bytes."""
    excerpts = {}
    with path.open("rb") as file:
        places = _places(file)
        for split, budget in budgets.items():
            sizes = {step: sum(place.size for place in own) for step, own in places[split].items()}
            steps = _evenly_spaced(sizes, budget, wanted_step)
            lines = {step: [_parsed(file, place) for place in places[split][step]] for step in steps}
            excerpts[split] = Excerpt(lines, len(sizes))
    return excerpts


def _places(file: BinaryIO) -> dict[str, dict[int, list[_Place]]]:
    """By split and step."""
    places: dict[str, dict[int, list[_Place]]] = {"train": defaultdict(list), "eval": defaultdict(list)}
    offset = 0
    for number, text in enumerate(file, 1):
        place = _Place(number, offset, len(text))
        offset += place.size
        if not text.endswith(b"\n") or text.isspace():  # the last line may still be growing
            continue
        start = _LINE_START.match(text)
        if not start:
            raise UserError(f"{file.name} line {number} is damaged. Remove that line.")
        if start[2] == b"train" or int(start[3]) < WATCHED:
            places[start[2].decode()][int(start[1])].append(place)
    return places


def _evenly_spaced(sizes: dict[int, int], budget: int, wanted: int | None) -> list[int]:
    """The first, the last and the wanted step always stay."""
    steps, stride = sorted(sizes), 1
    while True:
        kept = sorted(sizes.keys() & {*steps[::stride], *steps[-1:], wanted})
        if sum(sizes[step] for step in kept) <= budget or stride >= len(steps):
            return kept
        stride *= 2


def _parsed(file: BinaryIO, place: _Place) -> Line:
    file.seek(place.offset)
    try:
        return json.loads(file.read(place.size))
    except ValueError:
        raise UserError(f"{file.name} line {place.number} is damaged. Remove that line.") from None
