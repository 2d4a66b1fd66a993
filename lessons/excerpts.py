"""The code that a lesson quotes. A fence after `<!-- quote FILE NAME ... -->` holds those definitions of that file."""

import ast
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_QUOTE = re.compile(r"<!-- quote (\S+) ([^>\n]+) -->\n```python\n.*?^```$", re.DOTALL | re.MULTILINE)


def definition(source: str, name: str) -> str:
    """The lines of a function, a class, a `Class.method` or an assignment."""
    body = ast.parse(source).body
    for part in name.split("."):
        found = [node for node in body if _name(node) == part]
        if not found:
            raise LookupError(f"there is no definition of {name}")
        body = getattr(found[0], "body", [])
    first = min(node.lineno for node in [found[0], *getattr(found[0], "decorator_list", [])])
    return textwrap.dedent("\n".join(source.split("\n")[first - 1 : found[0].end_lineno]))


def _name(node: ast.stmt) -> str | None:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)


def refreshed(page: str) -> str:
    def quote(match: re.Match[str]) -> str:
        source = (ROOT / match[1]).read_text(encoding="utf-8")
        code = "\n\n\n".join(definition(source, name) for name in match[2].split())
        return f"<!-- quote {match[1]} {match[2]} -->\n```python\n# {match[1]}\n{code}\n```"

    return _QUOTE.sub(quote, page)
