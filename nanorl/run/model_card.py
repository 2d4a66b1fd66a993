"""The README.md of an exported model: its base, its data, its command and its held-out result.

A card is meant to be published. So it has the names of files without their folders, and none of the user's free text,
which may hold a key. The names that remain stand in indented code blocks, where Markdown and HTML have no effect.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from nanorl.data.settings import each_task
from nanorl.report.headline import NOT_A_REWARD, check_is_a_reward, uncertainty
from nanorl.storage import run_folder
from nanorl.support.console import warn
from nanorl.support.files import digest, replacing
from nanorl.support.flags import as_flags

_FREE_TEXT = ("system_prompt", "prompt_template", "chat_arg")  # nanorl.json has these
_RESULTS = r"eval/(tasks/(?P<task>[^/]+)/.*)?(problems|accuracy|reward|loss|teacher_kl)"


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
    at_first = record["settings"] | {change["setting"]: change["from"] for change in record.get("changes", [])[::-1]}
    settings = {name: _public(name, value) for name, value in at_first.items()}
    header = f'library_name: {library}\ntags: ["nanorl"]'
    if settings["model"] and settings["model"] == at_first["model"]:  # it is not a path, but a name on the hub
        header += f"\nbase_model: {json.dumps(settings['model'].partition('@')[0])}"
    data = []
    for name, task in each_task(settings).items():
        flags = as_flags({key: task[key] for key in ("task", "data", "eval_data", "env", "reward")})
        data.append(f"{name}, with the weight {task.get('weight', 1):g}: {flags}" if name else flags)
    sections = {
        "Base model": [settings["model"] or "nanorl's tiny model"],
        "Data": data,
        "Command": _command(record, settings),
        "Held-out result": _results(run, at_first, learns_from_pairs),
    }
    if overlap:
        sections["Held-out result"].append(f"{overlap:,} of these problems are also in the training data.")
    return (
        f"---\n{header}\n---\n\n# A model trained with nanorl\n\n"
        f"nanorl {record['versions']['nanorl']} trained it up to step {record['model_step']:,}. Below, files are named "
        "without their folders, and `...` stands for text. `nanorl.json` says how to prompt the model.\n"
    ) + "".join(f"\n## {title}\n\n{_code_block(lines)}\n" for title, lines in sections.items())


def _command(record: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    given = [name for name in record["given"] or settings if name not in ("out", "tasks")]
    lines = ["nanorl train " + as_flags({name: settings[name] for name in given})]
    for change in record.get("changes", []):
        lines.append(f"# after step {change['after_step']}: --resume {as_flags({change['setting']: change['to']})}")
    script = Path(sys.argv[0]).name
    if script.endswith(".py") and script not in ("train.py", "__main__.py"):
        lines.append(f"# run by the script {script}, which may have a loop of its own")
    return lines


def _results(run: Path, settings: dict[str, Any], learns_from_pairs: bool) -> list[str]:
    """Of the first evaluation, and of the last."""
    rows = [row for row in run_folder.read_log(run / "metrics.jsonl") if "eval/problems" in row]
    tasks, lines = each_task(settings), []
    for row in rows[:1] + rows[1:][-1:]:
        lines.append(f"step {row['step']}")
        for name, value in row.items():
            if (match := re.fullmatch(_RESULTS, name)) and value is not None:
                is_share = name.endswith("/accuracy")
                line = f"  {name.removeprefix('eval/')}: {value:{'.1%' if is_share else '.6g'}}{uncertainty(row, name)}"
                is_paid = learns_from_pairs or check_is_a_reward(tasks.get(match["task"], settings)["reward"])
                lines.append(f"{line}, by the {NOT_A_REWARD}" if is_share and not is_paid else line)
    return lines


def _public(name: str, value: Any) -> Any:
    if name == "tasks":
        return {task: {key: _public(key, item) for key, item in table.items()} for task, table in value.items()}
    if name == "set":
        return {key: "..." if isinstance(item, str) else item for key, item in value.items()}
    if isinstance(value, list):
        return tuple(_public(name, item) for item in value)
    if not isinstance(value, str):
        return value
    if name in _FREE_TEXT:
        return "..."
    return Path(value).name if Path(value).is_absolute() or name == "recipe" else value


def _code_block(lines: list[str]) -> str:
    return "\n".join("    " + "".join(c if c.isprintable() else "?" for c in line) for line in lines)
