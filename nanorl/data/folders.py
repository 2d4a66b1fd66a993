"""The files of a data set's folder, as the Hugging Face hub lays them out."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nanorl.data.rows import SUFFIXES
from nanorl.support.console import warn

TRAIN = ("train",)
HELD_OUT = ("test", "validation", "valid", "val", "dev")


def files_of(folder: Path, splits: Sequence[str]) -> list[Path]:
    """train.jsonl, or shards such as data/train-00000-of-00002.parquet. Of several formats, only one is read."""
    for split, place, suffix, packed in itertools.product(splits, (folder, folder / "data"), SUFFIXES, ("", ".gz")):
        whole = sorted(place.glob(f"{split}{suffix}{packed}"))
        found = whole or sorted(place.glob(f"{split}-[0-9]*{suffix}{packed}"))
        if found:
            return found
    return []


def warn_of_missing_shards(files: Sequence[Path]) -> None:
    """A shard's name says how many there are."""
    found = defaultdict(set)  # (the folder and split, the count as it is written) -> the shards' numbers
    for file in files:
        shard = re.match(r"(.*)-(\d+)-of-(\d{1,6})\b", file.name)
        if shard:
            found[file.parent / shard[1], shard[3]].add(int(shard[2]))
    for (split, count), numbers in found.items():
        first = 1 if int(count) in numbers else 0
        missing = [number for number in range(first, first + int(count)) if number not in numbers]
        if missing:
            names = ", ".join(f"{split.name}-{number:0{len(count)}}-of-{count}" for number in missing[:3])
            warn(f"{len(missing)} of the {int(count)} shards of {split} are missing from the data: {names}.")
