"""The paths among a run's settings. They are saved in full, so that the run can be resumed from any folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nanorl.data.settings import each_task
from nanorl.report.headline import source_and_weight
from nanorl.support.settings import Texts
from nanorl.tasks.built_in_rewards import BUILT_IN

_MODELS = ("model", "critic", "teacher")  # a path, or a hub name


def map_paths(name: str, value: Any, change: Callable[[str], str]) -> Any:
    """A setting's value, with `change` applied to each path in it. The value may be one that config.json holds."""
    if name == "tasks":
        return {task: {key: map_paths(key, x, change) for key, x in table.items()} for task, table in value.items()}
    if type(value) in (list, tuple, Texts):
        return type(value)(map_paths(name, item, change) for item in value)
    path = _leading_path(name, value) if isinstance(value, str) else ""
    return change(path) + value[len(path) :] if path else value


def _leading_path(name: str, text: str) -> str:
    """The text without a rest such as ":function@0.5". It is empty if the text names no file or folder."""
    if text.startswith("<"):  # the description of a Python object
        return ""
    is_a_file = name in ("algo", "recipe") and text.lower().endswith((".py", ".toml"))
    if is_a_file or name in ("data", "eval_data", *_MODELS):
        return text
    if name in ("reward", "tools", "env") and ".py:" in text:
        return text.rpartition(".py:")[0] + ".py"
    if name == "reward":  # a reward model's folder, unless it is a built-in reward or module:function
        source, _ = source_and_weight(text)
        is_folder = Path(source).is_absolute() or Path(source).expanduser().is_dir()
        return source if is_folder and source not in BUILT_IN else ""
    return ""


def paths_in(name: str, value: Any) -> list[str]:
    found: list[str] = []

    def note(path: str) -> str:
        found.append(path)
        return path

    map_paths(name, value, note)
    return found


def model_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """By role: model, critic, teacher, reward-1, reward-2 ..."""
    rewards = [task["reward"] for task in each_task(settings).values()]
    judges = [path for path in paths_in("reward", rewards) if not path.endswith(".py")]
    paths = {name: settings[name] for name in _MODELS if settings[name]}
    return paths | {f"reward-{number}": path for number, path in enumerate(judges, 1)}


def with_full_paths(settings: dict[str, Any], base: Path) -> dict[str, Any]:
    """Relative paths start from `base`."""

    def full(path: str) -> str:
        return str((base / Path(path).expanduser()).resolve())

    result = dict(settings)
    for name, value in settings.items():
        is_hub_name = name in _MODELS and value and not Path(full(value)).exists()
        if name == "out" and value:  # not in full: the folder may move, and --resume names it again
            result[name] = str(Path(value).expanduser())
        elif name != "recipe" and not is_hub_name:
            result[name] = map_paths(name, value, full)
    return result
