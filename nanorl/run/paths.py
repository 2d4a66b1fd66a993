"""The paths among a run's settings are saved in full, so that it can be resumed from any folder."""

from pathlib import Path
from typing import Any

from nanorl.data.python_rows import paths_of
from nanorl.support.settings import Texts
from nanorl.tasks import rewards


def with_full_paths(settings: dict[str, Any], base: Path) -> dict[str, Any]:
    """Relative paths start from `base`. Whatever is not a path stays as it is."""
    result = dict(settings)
    for name, value in settings.items():
        if name == "reward":
            result[name] = tuple(_reward(spec, base) if isinstance(spec, str) else spec for spec in value)
        elif name == "tools":
            result[name] = tuple(_tool(spec, base) if isinstance(spec, str) else spec for spec in value)
        elif name in ("data", "eval_data") and len(paths_of(value)) > 1:
            result[name] = Texts(_full(path, base) for path in value)
        elif isinstance(value, str):
            result[name] = _single(name, value, base)
    return result


def _single(name: str, value: str, base: Path) -> str:
    if name == "out":  # not in full: the folder may move, and --resume names it again
        return str(Path(value).expanduser())
    if name in ("data", "eval_data") or (name == "algo" and value.endswith(".py")):
        return _full(value, base)
    if name == "env":
        return _tool(value, base)
    if name in ("model", "critic", "teacher") and Path(_full(value, base)).exists():  # otherwise it is a hub name
        return _full(value, base)
    return value


def _reward(spec: str, base: Path) -> str:
    source, function, _ = rewards.parse(spec)
    is_path = source.endswith(".py") or not function  # a file or a reward model's folder, but not a module
    return _full(source, base) + spec[len(source) :] if is_path else spec


def _tool(spec: str, base: Path) -> str:
    source, _, function = spec.rpartition(":")
    return f"{_full(source, base)}:{function}" if source.endswith(".py") else spec


def _full(path: str, base: Path) -> str:
    return str((base / Path(path).expanduser()).resolve())
