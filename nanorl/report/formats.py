"""Finding the records in the text of a training log, amid whatever else was printed. Names stay as they are."""

import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from nanorl.report import glossary

Record = dict[str, float]
_NUMBER = r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?(?![\d.]|e[-+]?$)|nan\b|inf(?:inity)?\b)"
_VALUE = rf"(?:(?:np|numpy)\.\w+\(|tensor\()?(?i:({_NUMBER}))\)?"
_COLOUR = re.compile(r"(?:\x1b|\^\[)\n?\[[\d;?\n]*[A-Za-z]")
_VERL_START = re.compile(r"(?<![\w/])step:(\d+)(?= - ?[A-Za-z]| -\s*$|\s*$)")
_VERL_PAIR = re.compile(rf"\s*-\s*([A-Za-z][^:]*?):\s*(?:{_VALUE}|(?:None|True|False|\[[^\]]*\])(?= -|$))")
_VERL_UNFINISHED = re.compile(r"\s*(-\s*([A-Za-z][^:]*(:\s*([a-z.]*+\d*+\(?)?[-+]?[\d.]*(e[-+]?\d*|na?|in?)?)?)?)?")
_DICT_PAIR = re.compile(rf"""['"]([^'"]+)['"]\s*:\s*(?:['"]?{_VALUE}['"]?\s*[,}}]|(?:null|None)\b)""")
_WANDB_LINE = re.compile(rf"wandb:\s+([^\s:]+|[\w-]+/[^:]*?\S)\s+{_VALUE}\s*$")
_EPOCH_LINE = re.compile(rf"ppo_epoch_idx\s*(\d{{1,9}})((?:\s*(?!ppo_epoch_idx)[a-z_]+\s*(?i:{_NUMBER}))+)")


def records(text: str) -> list[Record]:
    """By the format that finds the most known figures: a log may also hold settings, or a summary of its last step."""
    text = _COLOUR.sub("", text)
    margin = os.path.commonprefix([re.sub(r"[^ >].*", "", line) for line in text.split("\n") if line.strip(" >")])
    text = re.sub(rf"(?m)^{margin}", "", text)  # as in a quoted or indented paste
    if whole := list(_json_document(text)):
        return whole
    found = [list(reader(text)) for reader in (_verl, _ppo_epochs, _dicts, _wandb_summary)]
    return max(found, key=lambda rows: (sum(map(_known, rows)), bool(rows)))


def _known(record: Record) -> int:
    return sum(bool(glossary.entry_for(name.removeprefix("train/"))) for name in record)


def _json_document(text: str) -> Iterator[Record]:
    """trainer_state.json, a list of records, or one record, such as wandb-summary.json."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return
    rows = content.get("log_history", [content]) if isinstance(content, dict) else content
    for row in rows if isinstance(rows, list) else ():
        if isinstance(row, dict) and _holds_metrics(record := _numbers_of(row), len(row)):
            yield record


def _numbers_of(row: dict[str, Any]) -> Record:
    texts = {
        name: "nan" if value is None else str(value)
        for name, value in row.items()
        if not isinstance(value, list | dict)
    }
    return {name: float(text) for name, text in texts.items() if re.fullmatch(_NUMBER, text, re.IGNORECASE)}


def _holds_metrics(record: Record, fields: int) -> bool:
    """A printed configuration is a dict too, and may hold a rate. But it holds much text as well."""
    return bool(record) and (len(record) == fields or (_known(record) > 1 and len(record) > fields / 2))


def _dicts(text: str) -> Iterator[Record]:
    """TRL's lines, as JSON or as Python prints them. They may be wrapped, or follow a progress bar."""
    for found in re.findall(r"\{[^{}]*\}", text.replace(', "data": {', ", ")):  # verl's file logger nests its figures
        line = found.replace("\n", "")
        record = {name: float(value or math.nan) for name, value in _DICT_PAIR.findall(line)}
        if _holds_metrics(record, len(re.findall(r"""['"]\s*:""", line))):
            yield record


def _verl(text: str) -> Iterator[Record]:
    """`step:1 - name:value - ...`. A line continues the one above if together they still have that form."""
    record: Record = {}
    tail, width = None, 0  # the record's text from its last value on, which the next line may complete
    lines = text.split("\n")
    wrap = max(len(line.rstrip()) for line in lines) - 12  # colour codes have gone, and took room before
    for line in [*lines, "step:0"]:
        length = len(line)
        if start := _VERL_START.search(line):
            if len(record) > 1:
                yield record
            record, tail, width, line = {"step": float(start[1])}, "", 0, line[start.end() :]
        if tail is None:
            continue
        joined, pairs, end = tail + line, [], 0
        while pair := _VERL_PAIR.match(joined, end):
            pairs.append(pair)
            end = pair.end()
        # "...:2.5" and "e-05" are one number, and "...:np.float64(0.1" and "5)" another.
        last = pairs[-1].start() if pairs else 0
        goes_on = any(_VERL_UNFINISHED.fullmatch(joined, place) for place in (end, last))
        lone_number = line.strip().isdigit() and not wrap <= width < 500  # a line that is cut in a number is full
        if start or (goes_on and not lone_number) or len(pairs) > 1:
            record |= {pair[1].strip(): float(pair[2]) for pair in pairs if pair[2]}
        is_open = goes_on and line and not lone_number and len(joined) - last < 1000  # no name or number is longer
        tail, width = joined[last:] if is_open else None, length


def _wandb_summary(text: str) -> Iterator[Record]:
    lines, width = [""], 0
    widest = max(map(len, text.split("\n")))
    for line in text.split("\n"):
        cut_number = width == widest and re.fullmatch(r"[-+e\d.]+", line)
        if "wandb:" in lines[-1] and "wandb:" not in line and (cut_number or not _WANDB_LINE.search(lines[-1])):
            lines[-1] += line if width == widest else f" {line}"
        else:
            lines.append(line)
        width = len(line) if "wandb:" in lines[-1] else 0
        lines += [""] * (len(lines[-1]) > 500)  # that is no wrapped line, but other output
    if record := {found[1]: float(found[2]) for line in lines if (found := _WANDB_LINE.search(line))}:
        yield record


def _ppo_epochs(text: str) -> Iterator[Record]:
    """TL;DR PPO prints a line for each epoch of a batch. Each figure is the mean over the epochs so far."""
    record: Record = {}
    means: Record = {}
    # Line breaks go, but not one that stands before other output, or a number there would join the last.
    for index, pairs in _EPOCH_LINE.findall(re.sub(r"\n(?!\d+[%:/-]|\s{0,99}\d+%)", "", text)):
        if (count := int(index) + 1) == 1 and record:
            yield record
            record, means = {}, {}
        before, means = means, {name: float(x) for name, x in re.findall(rf"([a-z_]+?)\s*((?i:{_NUMBER}))", pairs)}
        record |= means
        for name in means if count == 1 else means.keys() & before.keys():
            ours = next((translation.ours for translation in glossary.translations(name)), name)
            record[f"epoch_{count}/{ours}"] = count * means[name] - (count - 1) * before.get(name, 0.0)
    if record:
        yield record
