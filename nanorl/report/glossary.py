"""Looking things up in glossary.toml: what a metric means, and what other libraries call it."""

import difflib
import functools
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from nanorl.support.console import UserError

PEERS = ("verl", "TRL", "TL;DR PPO")
_PLACEHOLDERS = {"NAME": "(?P<NAME>.+)", "SET": "(?P<SET>.+)", "@k": r"@(?P<k>\d+)", "_N/": r"_\d+/"}


class Translation(NamedTuple):
    ours: str
    peer: str
    data_set: str | None  # verl evaluates on each set apart


@functools.cache
def _book() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@functools.cache
def _entries() -> dict[str, dict[str, Any]]:
    return {name: entry for section in _book()["sections"] for name, entry in section["metrics"].items()}


def _fits(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(
        re.sub("|".join(_PLACEHOLDERS), lambda found: _PLACEHOLDERS[found[0]], re.escape(pattern)), name
    )


@functools.cache
def translations(theirs: str) -> list[Translation]:
    """Our names for a metric of another library. There are none for one that we do not know."""
    return [
        Translation(
            name.replace("@k", f"@{parts.get('k')}").replace("NAME", parts.get("NAME", "")), peer, parts.get("SET")
        )
        for name, entry in _entries().items()
        for peer in PEERS
        for pattern in entry.get(peer, ())
        if (found := _fits(pattern, theirs)) and (parts := found.groupdict()) is not None
    ]


@functools.cache
def entry_for(name: str) -> str | None:
    """The glossary's name for a metric, ours or another library's. The most specific one wins."""
    names = [name, *(translation.ours for translation in translations(name))]
    fitting = [entry for entry in _entries() if any(entry == each or _fits(entry, each) for each in names)]
    return max(fitting, key=lambda entry: (entry in names, entry.endswith("/se"), len(entry)), default=None)


def in_their_words(advice: str, peer: str) -> str:
    """With that library's settings in place of our flags."""
    return re.sub(r"--[\w-]+", lambda flag: _book()["flags"].get(flag[0], {}).get(peer, flag[0]), advice)


def explain(name: str) -> str:
    known = {each: ours for ours, entry in _entries().items() for peer in PEERS for each in entry.get(peer, ())}
    endings = [ours for theirs, ours in known.items() if theirs.endswith(f"/{name}")]  # ppo_kl, for actor/ppo_kl
    if not (ours := entry_for(name) or (endings[0] if len(set(endings)) == 1 else None)):
        close = difflib.get_close_matches(name, [*_entries(), *known], n=3)
        hint = f"Did you mean {' or '.join(close)}? " if close else ""
        raise UserError(f"the glossary has no {name}. {hint}--explain all lists it whole.")
    entry = _entries()[ours]
    lines = [
        f"{ours}: {entry['means']}",
        *(f"  in {peer}: {', '.join(entry[peer])}" for peer in PEERS if peer in entry),
    ]
    if ours.startswith("epoch_") and (inner := name.partition("/")[2]) != "NAME":
        lines.append(explain(inner))
    return "\n".join(lines)


def page() -> str:
    """docs/metrics.md."""
    parts = [
        "# Metrics",
        "<!-- Made from nanorl/report/glossary.toml by: nanorl report --explain all -->",
        _book()["intro"],
    ]
    for section in _book()["sections"]:
        rows = ["| Name | Meaning | Elsewhere |", "|---|---|---|"]
        for name, entry in section["metrics"].items():
            elsewhere = "; ".join(f"{peer} `{'`, `'.join(entry[peer])}`" for peer in PEERS if peer in entry)
            rows.append(f"| `{name}` | {entry['means']} | {elsewhere} |")
        parts += [f"## {section['title']}", section.get("before"), "\n".join(rows), section.get("after")]
    return "\n\n".join(filter(None, parts))
