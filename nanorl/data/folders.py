"""The files of a data set's folder, as the Hugging Face hub lays them out."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nanorl.data.rows import SUFFIXES
from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError, brief, note

TRAIN = ("train",)
HELD_OUT = ("test", "validation", "valid", "val", "dev")


def files_of(folder: Path, splits: Sequence[str]) -> list[Path]:
    """train.jsonl, or shards such as data/train-00000-of-00002.parquet."""
    for split, place, suffix, packed in itertools.product(splits, (folder, folder / "data"), SUFFIXES, ("", ".gz")):
        whole = sorted(place.glob(f"{split}{suffix}{packed}"))
        found = whole or sorted(place.glob(f"{split}-[0-9]*{suffix}{packed}"))
        if found:
            return found
    return []


def whole_split(folder: Path, splits: Sequence[str], settings: TaskSettings) -> list[Path]:
    """Another file with the split's name may hold more rows, or a copy of these. Only the user knows."""
    files = files_of(folder, splits)
    if not files:
        raise UserError(f"{folder} holds no {splits[0]}.jsonl, {splits[0]}.parquet or the like. Name the file itself.")
    split = re.split("[-.]", files[0].name)[0]
    unread = _unread(folder, files_of(folder, TRAIN) + files_of(folder, HELD_OUT))
    alike = [name for name in unread if re.search(f"(?<![a-z]){split}(?:ing|set|data)?(?![a-z])", name.lower())]
    if alike:
        settings.refuse(
            "unread-files",
            f"{folder} holds {brief(alike, 200)} beside {files[0].name}, and nanorl cannot tell whether they belong "
            f"to it. Name each file that you want with {'--data' if splits == TRAIN else '--eval-data'}.",
            "To leave them out",
        )
    if unread and splits == TRAIN:
        note(f"these files in {folder} are not read: {brief(unread, 200)}")
    check_shards(files, settings)
    return files


def set_names(paths: Sequence[str]) -> list[str]:
    """Such as aime for data/aime.jsonl. Shards share a name. Where two would clash, the folders tell them apart."""
    sets = [Path(re.sub(r"-\d+-of-\d+\b", "", path)).absolute() for path in paths]
    names = [Path(path.name.removesuffix(".gz")).stem for path in sets]
    in_folders = [f"{path.parent.name}-{name}" for path, name in zip(sets, names, strict=True)]
    numbered = [f"{name}-{sets.index(path) + 1}" for path, name in zip(sets, names, strict=True)]
    return next((each for each in (names, in_folders) if len(set(each)) == len(set(sets))), numbered)


def _unread(folder: Path, read: Sequence[Path]) -> list[str]:
    """The other files that may hold rows. A hub's folder also describes itself in a few files."""
    names = []
    for file in sorted({*folder.glob("*"), *folder.glob("*/*"), *folder.glob("data/*/*")} - set(read)):
        name = file.relative_to(folder).as_posix()
        has_rows = name.lower().removesuffix(".gz").endswith((*SUFFIXES, ".ndjson", ".xlsx"))
        if has_rows and not re.search(r"(?i)(^|/)(\.|readme|licen[cs]e|dataset_|state\.json)", name):
            names.append(name)
    return names


def check_shards(files: Sequence[Path], settings: TaskSettings) -> None:
    """A shard's name may say how many there are. Otherwise only a gap in their numbers shows that one is missing."""
    found = defaultdict(list)  # (the folder and split, "-of-" and the count) -> the shards' numbers, as written
    for file in files:
        shard = re.match(r"(.*)-(\d{1,6})(-of-\d{1,6})\b", file.name) or re.match(r"([a-z]+)-(0\d{1,5})()\.", file.name)
        if shard:
            found[file.parent / shard[1], shard[3]].append(shard[2])
    for (split, of), written in found.items():
        numbers = set(map(int, written))
        if of:
            count = int(of.removeprefix("-of-"))
            expected = range(1, count + 1) if count in numbers else range(count)
        else:
            expected = range(min(1, *numbers), max(numbers))
        missing = [f"{split.name}-{number:0{len(written[0])}}{of}" for number in expected if number not in numbers]
        if missing:
            settings.refuse(
                "missing-shards",
                f"{split} lacks {len(missing):,} of its shards: {', '.join(missing[:3])}. Download what is missing.",
                "To use only the shards that are there",
            )
