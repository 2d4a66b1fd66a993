r"""In JSON, TOML and Python, "\boxed" with one backslash is a backspace and "oxed". That is valid, and never meant."""

import re
from collections.abc import Iterable
from typing import Any

from nanorl.data.cells import strings_in
from nanorl.data.settings import TaskSettings

_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\v": "v", "\t": "t", "\n": "n", "\r": "r"}
# Tabs and line breaks are common in text, so they only count before the rest of a well-known LaTeX command.
_LOST_BACKSLASH = re.compile(
    r"\a[a-z]{2,}|\x08[a-z]{2,}|\f[a-z]{2,}|\v[a-z]{2,}"  # each choice starts with one character, which is fast
    r"|\t(?:o|anh?|au|imes|heta|herefore|riangle|ilde|frac|binom|ext[a-z]{0,6}(?=\{))(?![a-z])"
    r"|\r(?:ight|ightarrow|ho|angle|floor|ceil|brace|vert|m(?=\{))(?![a-z])"
    r"|\n(?:abla|otin|leq|geq|subseteq|eq(?= [^=]|\d))(?![a-z])|\n(?<=[\w)}] \n|.\$\n)[eu](?=[$_^]| [^=])"
)


def check_backslashes(values: Iterable[tuple[str, Any]], settings: TaskSettings) -> None:
    """Each value comes with the place where it stands. One message covers them all."""
    commands: dict[str, None] = {}
    places: dict[str, None] = {}
    for place, value in values:
        for text in strings_in(value):
            for found in _LOST_BACKSLASH.findall(text):
                commands[f"\\{_LETTERS[found[0]]}{found[1:]}"] = places[place] = None
    if places:
        first, others = next(iter(commands)), f" and {len(places) - 1:,} more rows" if len(places) > 1 else ""
        settings.refuse(
            "control-characters",
            f"{next(iter(places))}{others}: the backslash of {', '.join(list(commands)[:5])} was read as an escape, "
            f"so {first[:2]} became a control character. Write it twice, as in \\{first}.",
            "If the control character is meant",
        )
