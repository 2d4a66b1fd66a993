"""GSM8K (Cobbe et al. 2021, MIT licence)."""

from pathlib import Path

from nanorl.data.download import fetch

URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
SHA256 = {
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
}


def download() -> Path:
    """The folder that holds both files."""
    remedy = "Get train.jsonl and test.jsonl another way, and pass them with --data and --eval-data."
    return [fetch(f"{URL}/{name}", "gsm8k", remedy, checksum) for name, checksum in SHA256.items()][0].parent
