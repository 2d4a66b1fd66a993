"""The one place where a user's file is read, and where its bytes become text."""

import gzip
import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from nanorl.support.console import UserError, brief, note

LARGEST_FILE = 2 * 10**9  # bytes, once it is unpacked
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What Excel saves outside Unicode.
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")  # western and central Europe, Turkey, and the Baltic
_OTHER_ALPHABETS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874")  # Cyrillic, Greek, Hebrew, Arabic and Thai
_CODE_PAGES = (*_LATIN, *_OTHER_ALPHABETS, "cp932", "gb18030", "cp949", "big5hkscs")
_CLEAR_LEAD = 1.2  # Latin code pages share their bytes: Spanish ñ is Polish ń. A smaller lead in confidence is chance.
_KANA = re.compile(rb"(?:\x82[\x9f-\xf1]|\x83[\x40-\x96]){3}")  # in cp932. chardet rules it out if there are few kanji.
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # by their form, or by a byte-order mark


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    try:
        check_size(path.stat().st_size, path.name)
        content = path.read_bytes()
        if not content.startswith(b"\x1f\x8b"):
            return content
        packed, size = gzip.GzipFile(fileobj=io.BytesIO(content)), 0
        while piece := packed.read(2**20):  # it is measured first, so that a refusal needs no memory
            check_size(size := size + len(piece), path.name)
            if size > max(10**8, 100 * len(content)):  # real text shrinks to about a fifth
                raise UserError(f"{path.name} unpacks to over 100 MB and 100 times its size. If it should, unpack it.")
        packed.rewind()
        return packed.read(size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path.name} is damaged or cut off ({error}). Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def check_size(size: int, name: str) -> None:
    if size > LARGEST_FILE:
        raise UserError(f"{name} holds more than the limit of {LARGEST_FILE:,} bytes. Split it.")


def decode(content: bytes, name: str, encodings: Sequence[str] = (), strict: bool = True, flags: bool = False) -> str:
    """The text of the file `name`, in the likeliest of the `encodings`, with \\n for every line ending.

    If `strict`, a byte that the encoding lacks is an error, and so is a tie between two code pages.
    With `flags`, messages name the flags for data files.
    """
    encoding, *tied = encodings if len(encodings) == 1 else _likeliest(content, encodings)
    if tied and strict:
        readings = ", or ".join(f"{_example(content, each)} in {each}" for each in (encoding, *tied))
        remedy = "Give its --encoding, or save" if flags else "Save"
        raise UserError(f"{name} has two readings: {readings}. {remedy} it as UTF-8.")
    try:
        text = content.decode(encoding, errors="strict" if strict else "replace")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        remedy = " Or name the file's --encoding, or give --allow damaged-text to replace such bytes." if flags else ""
        raise UserError(f"{name} line {line} has a byte that is not {encoding}. Correct that line.{remedy}") from None
    if encoding not in _CERTAIN and not text.isascii():
        remedy = "give --encoding" if flags else "save it as UTF-8"
        note(f"{name} is read as {encoding}, which gives {_example(content, encoding)}. If that looks wrong, {remedy}.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _example(content: bytes, encoding: str) -> str:
    """The text around its first character that is not ASCII."""
    text = content.decode(encoding, errors="replace").replace("\r\n", "\n")
    place = next(place for place, character in enumerate(text) if not character.isascii())
    return brief(text[max(0, place - 20) : place + 21])


def _likeliest(content: bytes, encodings: Sequence[str]) -> list[str]:
    """One encoding, or two that tie and give different texts."""
    import chardet  # here, so that a machine without it can still run whatever reads no file

    candidates = encodings or _UNICODE + _CODE_PAGES
    try:
        guesses = chardet.detect_all(
            content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=candidates, compat_names=False
        )
    except ValueError as error:
        raise UserError(f"chardet cannot choose among these encodings ({error}). Give only one --encoding.") from None
    encoding = guesses[0]["encoding"] or "utf-8"  # chardet names none for ASCII with control codes, as in a log
    if encodings or encoding not in _CODE_PAGES:
        return [encoding]
    if _is_partly_utf8(content):  # one stray byte must not change how every other line is read
        return ["utf-8"]
    if encoding in _LATIN + _OTHER_ALPHABETS and _KANA.search(content):
        return ["cp932"]
    if encoding in _OTHER_ALPHABETS and not re.search(rb"[\xa1-\xff]{2}", content):  # no word, as in 3 × 4, or a lone è
        return ["cp1252"]
    western = next((guess["confidence"] for guess in guesses if guess["encoding"] == "cp1252"), 0.0)
    is_tied = guesses[0]["confidence"] < _CLEAR_LEAD * western
    if is_tied and content.decode(encoding, errors="replace") != content.decode("cp1252", errors="replace"):
        return [encoding, "cp1252"]
    return [encoding]


def _is_partly_utf8(content: bytes) -> bool:
    """A line in a code page is seldom valid UTF-8 by chance."""
    lines = [line for line in content.decode("utf-8", errors="replace").split("\n") if not line.isascii()]
    valid = sum("\ufffd" not in line for line in lines)
    return valid > len(lines) / 10
