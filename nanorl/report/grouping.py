"""Which runs are the same experiment with another seed, and what to call each such group."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanorl.report.logs import Log, short_names
from nanorl.storage import upgrade
from nanorl.storage.run_folder import FREE_ON_RESUME, saved_config
from nanorl.support.console import UserError

# These change how a run is computed or watched. What it learns stays the same, up to rounding.
_IGNORED = {"seed", *FREE_ON_RESUME} - {"steps", "token_budget", "dtype", "reward_input"}
Setting = dict[str, Any]


def by_setting(logs: Sequence[Log]) -> dict[str, list[Log]]:
    """A label -> the runs that differ only in their seed. Another library's log has no settings, and stands alone."""
    groups: dict[str, list[Log]] = defaultdict(list)
    for log in logs:
        if log.settings:
            groups[json.dumps(setting_of(log.config, Path(log.name)), sort_keys=True)].append(log)
    given = {name for log in logs for name in log.config.get("given") or ()}
    labels = _labels([json.loads(key) for key in groups], given)
    others = {name: [log] for log, name in zip(logs, short_names(logs), strict=True) if not log.settings}
    return dict(zip(labels, groups.values(), strict=True)) | others


def setting_of(config: dict[str, Any], folder: Path) -> Setting:
    """All that decides a run's result, except its seed. `config` is its config.json."""
    config = upgrade.config(config)
    setting = {name: value for name, value in config["settings"].items() if name not in _IGNORED}
    setting |= {f"set.{name}": value for name, value in setting.pop("set").items()}
    setting["algo"] = Path(setting["algo"]).name  # a file counts by its content, wherever it lies
    setting["code"] = _code_checksum(config, folder)
    setting |= {f"{name} checksum": value for name, value in config["fingerprints"].items()}
    for name in ("model", "teacher", "critic"):
        model = Path(setting[name] or "")
        origin = _origin(model, config, folder) if model.is_absolute() else None  # a hub name is not absolute
        if origin:
            setting |= {name: origin, f"{name} checksum": None}
    return setting


def _code_checksum(config: dict[str, Any], folder: Path) -> str | None:
    """Of the user's algorithm, rewards, tools and environment."""
    files = sorted(digest for path, digest in config["checksums"].items() if path.endswith(".py"))
    sources = [path.read_bytes() for path in sorted(folder.glob("algorithm*.py"))]
    return _checksum([files, sources]) if files or sources else None


def _origin(model: Path, config: dict[str, Any], folder: Path) -> str | None:
    """Each seed may start from its own earlier run. Such models count as one, if those runs had one setting."""
    for run in (model, model.parent):
        try:
            earlier = saved_config(run)
        except UserError:  # it is no run, or it is gone
            continue
        is_earlier = earlier["began"] <= config["began"] and run.resolve() != folder.resolve()
        if is_earlier and earlier["settings"]["seed"] == config["settings"]["seed"]:
            checksum = _checksum(sorted(setting_of(earlier, run).items()))
            return str(f"<{earlier['settings']['algo']} run {checksum}>" / model.relative_to(run))
    return None


def _checksum(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def _labels(settings: list[Setting], given: set[str]) -> list[str]:
    """By what the user varied. A default that only follows from that, as PPO's epochs do from `algo`, is left out."""

    def distinct(names: list[str]) -> int:
        return len({json.dumps([setting.get(name) for name in names]) for setting in settings})

    names = list(dict.fromkeys(["algo", *(name for setting in settings for name in setting)]))
    shown = [name for name in names if name.partition(".")[0] in given and distinct([name]) > 1]
    for name in sorted(names, key=lambda name: name == "code" or name.endswith(" checksum")):
        if distinct([*shown, name]) > distinct(shown):
            shown.append(name)
    return [
        ", ".join(f"{name.removeprefix('set.')}={_text(setting.get(name))}" for name in shown or ["algo"])
        for setting in settings
    ]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_text, value)) or "default"
    return "none" if value is None else str(value)
