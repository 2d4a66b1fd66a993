"""The viewer: one HTML file that holds a run's curves, findings and rollouts. Its sources are in viewer/."""

import base64
import hashlib
import html
import os
from collections.abc import Sequence
from pathlib import Path
from string import Template

from nanorl.report.comparison import Comparison, of_our_runs
from nanorl.report.logs import Log, Runs, read_all
from nanorl.report.page_content import blocks_of
from nanorl.support.console import UserError
from nanorl.support.files import replacing

FILE_BYTES = 30_000_000  # of rollouts in a page. More would make it slow to open, and hard to send.
SMALL_BYTES = 3_000_000  # for a notebook, which stores all that it shows, and for a page that is often rewritten
_SOURCES = Path(__file__).with_name("viewer")
_SCRIPTS = ("text.js", "curves.js", "tokens.js", "rollouts.js", "address.js", "main.js")


def view(runs: Runs, step: int | None = None) -> "Page":
    """The page for a run's folder or a log, or for a list of them. It opens at `step`, or else at the last."""
    logs = read_all(runs)
    return Page(logs, step, of_our_runs(logs))


class Page:
    """As the last value of a notebook's cell, it shows itself."""

    def __init__(self, logs: Sequence[Log], step: int | None = None, table: Comparison | None = None) -> None:
        self._logs = logs
        self._step = step
        self._table = table

    def save(self, path: str | os.PathLike[str], small: bool = False) -> Path:
        """Write the page as one file, which needs no server and no network. A `small` one has fewer rollouts."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise UserError(f"the viewer needs the name of a file that ends in .html, not {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(self._html(SMALL_BYTES if small else FILE_BYTES), encoding="utf-8", newline="\n")
        return path

    def __repr__(self) -> str:
        return f"<the page of {', '.join(log.name for log in self._logs)}>"

    def _repr_html_(self) -> str:
        """In a frame, so that the page and the notebook cannot touch each other."""
        style, page = "width: 100%; height: 720px; border: 0", html.escape(self._html(SMALL_BYTES))
        return f'<div><iframe title="nanorl" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe></div>'

    def _html(self, budget: int) -> str:
        blocks = blocks_of(self._logs, budget, self._step, self._table)
        data = [f'<script type="application/json" id="{name}">{text}</script>' for name, text in blocks.items()]
        script = "\n".join(map(_source, _SCRIPTS))
        script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # no other script may run
        parts = {"style": _source("page.css"), "data": "\n".join(data), "script": script, "script_hash": script_hash}
        return Template(_source("page.html")).substitute(parts)


def _source(name: str) -> str:
    return (_SOURCES / name).read_text(encoding="utf-8")
