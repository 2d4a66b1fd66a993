"""Inputs in which one thing is repeated, where careless code takes quadratic time. `growth.py --inputs` times them."""

import contextlib
import csv
import gzip
import io
import json
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet

from nanorl.answers import check, notation
from nanorl.data.reader import read_problems
from nanorl.pretrained import chat_template
from nanorl.report import glossary, logs

Prepare = Callable[[int, Path], Callable[[], object]]  # (the count, a scratch folder) -> the work to be timed
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT_ML = "{% for m in messages %}{% set text = m.content | trim %}<{{ m.role }}>{{ text }}{% endfor %}"


def file(name: str, content: Callable[[int], str | bytes]) -> Prepare:
    def prepare(count: int, folder: Path) -> Callable[[], object]:
        path, made = folder / name, content(count)
        path.write_bytes(made.encode() if isinstance(made, str) else made)

        def read() -> None:
            glossary.entry_for.cache_clear()
            glossary.translations.cache_clear()
            with contextlib.redirect_stderr(io.StringIO()):
                logs.read(path) if name.endswith(".log") else read_problems(path)

        return read

    return prepare


def log(line: Callable[[int], str]) -> Prepare:
    return file("a.log", lambda n: f"step:1 - critic/score/mean:0.5\n{line(n)}\n")


def row(cells: Callable[[int], dict[str, object]]) -> Prepare:
    return file("a.jsonl", lambda n: json.dumps(cells(n)))


def answer(response: Callable[[int], str], gold: Callable[[int], str] = lambda _: "7") -> Prepare:
    def prepare(count: int, _: Path) -> Callable[[], object]:
        given, wanted = response(count), gold(count)

        def compare() -> None:
            notation.read.cache_clear()
            check.is_correct(given, wanted)

        return compare

    return prepare


def conversation(count: int, _: Path) -> Callable[[], object]:
    return lambda: chat_template.fill(CHAT_ML, {"messages": [USER] * count})


def table(*rows: list[str]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def parquet(count: int) -> bytes:
    pyarrow.parquet.write_table(pyarrow.table({"prompt": numbered("Q{}", count)}), content := io.BytesIO())
    return content.getvalue()


def numbered(text: str, count: int) -> list[str]:
    return [text.format(number) for number in range(count)]


def turns(count: int) -> list[dict[str, str]]:
    return [USER | {"content": text} for text in numbered("Q{}.", count)]


SHAPES: dict[str, tuple[int, Prepare]] = {  # ten times the count is still within the limits
    "rows of JSON Lines": (500, file("a.jsonl", lambda n: '{"prompt": "Q", "answer": 7}\n' * n)),
    "rows of CSV": (500, file("a.csv", lambda n: "prompt,answer\n" + "Q,7\n" * n)),
    "rows of parquet": (500, file("a.parquet", parquet)),
    "parts of a gzip file": (1000, file("a.txt.gz", lambda n: gzip.compress(b"Q\n") * n)),
    "columns": (8000, file("a.csv", lambda n: table(["prompt", *numbered("c{}", n)], ["Q"] * (n + 1)))),
    "empty columns of pandas' JSON": (
        1000,
        row(lambda n: {"prompt": dict.fromkeys(numbered("{}", n), "Q")} | {name: {} for name in numbered("c{}", n)}),
    ),
    "blank lines in a cell": (50_000, file("a.csv", lambda n: table(["prompt"], ["\n" * n + "[Q"]))),
    "blank lines after an object": (40_000, row(lambda n: {"prompt": "{'a': 1}" + "\n" * n + "Q"})),
    "answers at the end of a chat": (2000, row(lambda n: {"messages": [USER] + [REPLY] * n})),
    "turns of a history": (1000, row(lambda n: {"prompt": [*turns(n), USER], "history": turns(n)})),
    "turns of a pair": (
        500,
        row(lambda n: {"prompt": turns(n), "chosen": [*turns(n), REPLY], "rejected": [*turns(n), REPLY]}),
    ),
    "turns in a chat template": (5000, conversation),
    "steps of a log": (500, log(lambda n: "\n".join(numbered("step:{} - critic/score/mean:0.5", n)))),
    "metrics in a log line": (30, log(lambda n: "step:2" + "".join(numbered(" - m{}:1", n)))),
    "digits in a log line": (50_000, log(lambda n: f"step:2 - loss:{'1' * n}..")),
    "digits in a printed dict": (50_000, log(lambda n: f"{{'loss': {'1' * n}x}}")),
    "blank lines in a log": (10_000, log(lambda n: "\n" * n)),
    "lines after a cut log line": (10_000, log(lambda n: "step:2 - a" + "word\n" * n)),
    "letters in a metric's name": (50_000, log(lambda n: f"step:2 - val-core/{'a/reward/' * (n // 9)}:1")),
    "words in an answer": (5000, answer(lambda n: "so " * n + "7")),
    "# in an answer": (50_000, answer(lambda n: "#" * n + " Title\n7")),
    "# in a gold answer": (50_000, row(lambda n: {"prompt": "Q", "answer": "#" * n + " Title\n7"})),
    "blank lines in an open \\text": (20_000, answer(lambda n: "\\text{" + "\n" * n)),
    "boxes in a gold answer": (200, answer(lambda _: "7", lambda n: ", ".join(numbered("\\boxed{{{}}}", n)))),
    "items in a list": (
        500,
        answer(lambda n: f"\\boxed{{{'; '.join(numbered('{}', n)[::-1])}}}", lambda n: "; ".join(numbered("{}", n))),
    ),
}
