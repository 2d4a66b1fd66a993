"""Reading the project's Markdown pages."""

import re
import shlex

from tests.support import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def prose(page):
    return re.sub(r"^```.*?^```$", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each code block's language and text. A block of shell commands has no language."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", text_of(page), flags=re.DOTALL | re.MULTILINE)


def commands(block):
    """The words of each command. A `for` loop is written out."""

    def written_out(loop):
        name, values, body = loop.groups()
        return "".join(body.replace(f"${name}", value) for value in values.split())

    block = re.sub(r"for (\w+) in (.*?); do\n(.*?)done\n", written_out, block.replace("\\\n", " "), flags=re.DOTALL)
    return [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]
