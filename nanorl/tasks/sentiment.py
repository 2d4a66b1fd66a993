"""Continue a film review. The sentences are Pang and Lee's (2005, CC BY 4.0).

They labelled a sentence by the verdict of the review that it came from, so some labels are noise.
"""

import tarfile
from pathlib import Path
from random import Random

from nanorl.data.download import fetch
from nanorl.data.problems import Problem, Split, hold_out, tenth_by_hash
from nanorl.data.settings import TaskSettings
from nanorl.support.console import UserError
from nanorl.support.text import decode

URL = "https://www.cs.cornell.edu/people/pabo/movie-review-data/rt-polaritydata.tar.gz"
_FILES = ("rt-polarity.pos", "rt-polarity.neg")
_REMEDY = f"Pass rt-polaritydata.tar.gz, or a folder with {' and '.join(_FILES)}, as --data."
_ENCODINGS = ("cp1252", "utf-8", "utf-8-sig", "utf-16")  # the publisher's, and those of copies
_OPENING, _LONGEST = 3, 18  # words of a prompt, and of a sentence that the policy imitates


def load(data: Path | None, pairs: bool, settings: TaskSettings) -> Split:
    """A sentence is held out by its opening words, so no stage trains on a held-out prompt."""
    source = data or fetch(URL, "sentiment", _REMEDY)
    positive, negative = (_by_opening(_sentences(source, name, settings)) for name in _FILES)
    arrange = _paired if pairs else _short
    return Split(arrange(positive.train, negative.train), arrange(positive.held_out, negative.held_out))


def _by_opening(sentences: list[Problem]) -> Split:
    openings = [str(sentence.prompt) for sentence in sentences]
    return hold_out(sentences, openings, tenth_by_hash(openings))


def _paired(positive: list[Problem], negative: list[Problem]) -> list[Problem]:
    """Two whole sentences with no prompt: the reward model will read a prompt and its continuation as one text."""
    return [
        Problem("", None, _whole(good), origin=good.origin, rejected=_whole(bad), raw=True)
        for good, bad in zip(positive, Random("sentiment").sample(negative, len(negative)), strict=False)
    ]


def _short(positive: list[Problem], negative: list[Problem]) -> list[Problem]:
    """Both kinds, so SFT teaches the style and where to stop, and leaves the sentiment to RL."""
    return [problem for problem in positive + negative if _OPENING + 3 < len(_whole(problem).split()) <= _LONGEST]


def _whole(problem: Problem) -> str:
    return f"{problem.prompt}{problem.demonstration}"


def _sentences(source: Path, name: str, settings: TaskSettings) -> list[Problem]:
    try:
        if source.is_dir():
            content = next(source.rglob(name)).read_bytes()
        else:
            with tarfile.open(source) as archive:  # read in memory: nothing is unpacked
                member = archive.extractfile(next(m for m in archive if m.isfile() and Path(m.name).name == name))
                content = member.read() if member else b""
    except StopIteration:
        raise UserError(f"{source} holds no {name}. {_REMEDY}") from None
    except (OSError, EOFError, tarfile.TarError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"cannot read {source} as an archive ({reason}). {_REMEDY}") from None
    problems = []
    text = decode(content, name, settings.encoding or _ENCODINGS, "damaged-text" not in settings.allow, flags=True)
    for number, line in enumerate(text.split("\n"), 1):
        words = line.split()
        if words:
            opening, rest = " ".join(words[:_OPENING]), "".join(f" {word}" for word in words[_OPENING:])
            problems.append(Problem(opening, None, rest, origin=f"{name} line {number}", raw=True))
    return problems
