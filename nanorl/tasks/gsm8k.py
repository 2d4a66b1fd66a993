"""GSM8K (Cobbe et al. 2021, MIT licence), fetched once from its publisher."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from nanorl.console import UserError, note

URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
SHA256 = {
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
}


def download() -> Path:
    """The folder that holds both files. A damaged copy is fetched again."""
    folder = Path(os.environ.get("NANORL_CACHE") or Path.home() / ".cache" / "nanorl") / "gsm8k"
    remedy = "Get train.jsonl and test.jsonl another way, and pass them with --data and --eval-data."
    for name, checksum in SHA256.items():
        path = folder / name
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum:
            continue
        note(f"downloading {URL}/{name}")
        try:
            with urllib.request.urlopen(f"{URL}/{name}", timeout=30) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"cannot download {URL}/{name}: {error}. {remedy}") from None
        if hashlib.sha256(content).hexdigest() != checksum:
            raise UserError(f"{URL}/{name} arrived with the wrong checksum. {remedy}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")  # several ranks may be doing this at once
            draft.write_bytes(content)
            draft.replace(path)
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}. Set NANORL_CACHE to another place.") from None
    return folder
