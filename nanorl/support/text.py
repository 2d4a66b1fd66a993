"""The one place where the bytes of a user's file become text."""

import re

from nanorl.support.console import brief, warn

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
# Nothing in a file proves these, and a wrong one gives wrong characters.
_GUESSES = {"cp1252": "Windows-1252", "utf-16-le": "little-endian UTF-16", "utf-16-be": "big-endian UTF-16"}


def decode(content: bytes, name: str) -> str:
    """The text of the file `name`, with \\n for every line ending. Doubtful characters get a warning."""
    import chardet  # here, so that a machine without it can still run whatever reads no file

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # chardet names none for ASCII with control codes, such as a coloured log
    text = content.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    if encoding in _GUESSES:
        # One stray byte changes how every line is read, so say where it is.
        stray = content.decode("utf-8", errors="replace").partition("\ufffd")[0].count("\n") + 1
        message = f"{name} line {stray} is not UTF-8, so the whole file is read as {_GUESSES[encoding]}."
        _warn_of(r"[^\x00-\x7f]", text, message)
    else:
        _warn_of("\ufffd", text, f"{name} has a damaged character.")
    return text


def _warn_of(character: str, text: str, message: str) -> None:
    match = re.search(character, text)
    if match:
        line = text.count("\n", 0, match.start()) + 1
        example = text[max(0, match.start() - 20) : match.end() + 20]
        warn(f"{message} Check line {line}: {brief(example)}")
