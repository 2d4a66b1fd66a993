"""The README.md of an exported model: its base, its data, its command and its held-out result.

A card is meant to be published. So it has the names of files without their folders, and none of the user's free text,
which may hold a key. The names that remain stand in indented code blocks, where Markdown and HTML have no effect.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from nanorl.report.headline import NOT_A_REWARD, check_is_a_reward, uncertainty
from nanorl.storage import run_folder
from nanorl.support.console import flag, warn
from nanorl.support.files import digest, replacing
from nanorl.support.flags import as_flags

_FREE_TEXT = ("system_prompt", "prompt_template", "chat_arg")  # nanorl.json has these
_OF_DATA = ("task", "data", "eval_data", "env")
_RESULTS = r"eval/(tasks/.+/)?(problems|accuracy|reward|loss|teacher_kl)"


def write_cards(run: Path, learns_from_pairs: bool, overlap: int) -> None:
    """For model/ and adapter/. A card that the user has edited or written stays as it is."""
    for folder, library in {"model": "transformers", "adapter": "peft"}.items():
        path = run / folder / "README.md"
        old = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None
        if old is not None and old != _signed(old.rpartition("\n<!--")[0]):
            warn(f"{path} is your own, so it stays as it is. It may describe an earlier step.")
        elif path.parent.is_dir():
            with replacing(path) as draft:
                draft.write_text(_signed(_card(run, library, learns_from_pairs, overlap)), encoding="utf-8")


def _signed(card: str) -> str:
    return f"{card}\n<!-- nanorl replaces this card at the next export, unless it is edited: {digest(card)[:16]} -->\n"


def _card(run: Path, library: str, learns_from_pairs: bool, overlap: int) -> str:
    record = run_folder.saved_config(run)
    changes = record.get("changes", [])
    first = record["settings"] | {change["setting"]: change["from"] for change in reversed(changes)}
    settings = {name: _public(name, value) for name, value in first.items() if name != "out"}
    header = {"library_name": library, "tags": ["nanorl"]}
    if settings["model"] and settings["model"] == first["model"]:  # it is not a path, but a name on the hub
        header["base_model"] = settings["model"].partition("@")[0]

    tasks = {f"{name}: ": table for name, table in settings.get("tasks", {}).items()} or {"": settings}
    data = [name + as_flags({key: table.get(key) for key in _OF_DATA}) for name, table in tasks.items()]
    given = {name: settings[name] for name in record["given"] or settings if name in settings}
    command = ["nanorl train " + as_flags({name: value for name, value in given.items() if name != "tasks"})]
    command += [f"# after step {c['after_step']}: --resume {flag(c['setting'])} {c['to']}" for c in changes]
    script = Path(sys.argv[0]).name
    if script.endswith(".py") and script not in ("train.py", "__main__.py"):
        command.append(f"# run by the script {script}, which may have a loop of its own")

    evaluations = [row for row in run_folder.read_log(run / "metrics.jsonl") if "eval/problems" in row]
    is_accuracy_paid = learns_from_pairs or check_is_a_reward(first["reward"])
    results = []
    for row in {row["step"]: row for row in evaluations[:1] + evaluations[-1:]}.values():
        results.append(f"step {row['step']}")
        for name, value in row.items():
            if re.fullmatch(_RESULTS, name) and value is not None:
                remark = "" if is_accuracy_paid or name != "eval/accuracy" else f", by the {NOT_A_REWARD}"
                results.append(f"  {name.removeprefix('eval/')}: {value:.6g}{uncertainty(row, name)}{remark}")
    if overlap:
        results.append(f"{overlap:,} of these problems are also in the training data.")

    sections = {
        "Base model": [settings["model"] or "nanorl's tiny model"],
        "Data": data,
        "Command": command,
        "Held-out result": results,
    }
    return "\n".join(
        [
            "---",
            *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
            "---\n\n# A model trained with nanorl\n",
            f"nanorl {record['versions']['nanorl']} trained it for {record['model_step']:,} steps. Below, files are "
            "named without their folders, and `...` stands for text. `nanorl.json` says how to prompt the model.\n",
            *(f"## {title}\n\n{_code_block(lines)}\n" for title, lines in sections.items()),
        ]
    )


def _public(name: str, value: Any) -> Any:
    if name == "set":
        return {key: "..." if isinstance(item, str) else item for key, item in value.items()}
    if isinstance(value, dict):
        return {key: _public(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(_public(name, item) for item in value)
    if not isinstance(value, str):
        return value
    if name in _FREE_TEXT:
        return "..."
    return Path(value).name if Path(value).is_absolute() or name == "recipe" else value


def _code_block(lines: list[str]) -> str:
    return "\n".join("    " + "".join(c if c.isprintable() else "?" for c in line) for line in lines)
