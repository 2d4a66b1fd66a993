"""--recipe: a TOML file of defaults. The built-in ones are in nanorl/recipes/."""

import tomllib
from pathlib import Path
from typing import Any

from nanorl.losses import Algorithm
from nanorl.run.algorithms import is_built_in, load_algorithm, unused_settings
from nanorl.run.paths import with_full_paths
from nanorl.support.console import UserError, flag
from nanorl.support.files import read_settings_file
from nanorl.support.settings import checked_as_flags
from nanorl.support.text import decode

_FOLDER = Path(__file__).parents[1] / "recipes"
_STAGES = ("sft", "reward", "rl", "dpo")


def read_recipe(settings: Any, name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Values for the dataclass `settings`: the recipe's top-level keys, and over them those of the fitting stage."""
    path = Path(name) if name.lower().endswith(".toml") else _FOLDER / f"{name}.toml"
    if not path.is_file():
        names = ", ".join(sorted(recipe.stem for recipe in _FOLDER.glob("*.toml")))
        raise UserError(f"there is no recipe {name}. Choose {names}, or give a .toml file.")
    try:
        return _values(settings, path, given)
    except (OSError, ValueError, TypeError, RecursionError, UserError) as error:
        raise UserError(f"the recipe {name}: {error}") from None


def _values(settings: Any, path: Path, given: dict[str, Any]) -> dict[str, Any]:
    table = tomllib.loads(decode(read_settings_file(path), path.name))
    stages = table.pop("stages", {})
    if not isinstance(stages, dict) or not all(s in _STAGES and isinstance(stages[s], dict) for s in stages):
        raise UserError("its stages must be the tables [stages.sft], [stages.reward], [stages.rl] and [stages.dpo].")
    missing = [flag(key) for key in map(str, table.pop("needs", [])) if not given.get(key.replace("-", "_"))]
    if missing:
        raise UserError(f"it needs {' and '.join(missing)}.")

    values = _checked_table(settings, table, path)
    own_algo = values.get("algo")
    algo = given.get("algo") or own_algo
    stage = _stage_of(load_algorithm(algo)) if algo else "rl"
    values |= _checked_table(settings, stages.get(stage, {}), path)
    if algo and algo != own_algo:  # under another algorithm, what only the recipe's own can use is left out
        for name in unused_settings(algo):
            values.pop(name, None)
        if (
            own_algo
            and is_built_in(algo)
            and load_algorithm(algo).token_loss is not load_algorithm(own_algo).token_loss
        ):
            values.pop("clip_low", None)  # GSPO and CISPO clip something else, so their ranges are far from PPO's
            values.pop("clip_high", None)
        declared = load_algorithm(algo).settings
        values["set"] = {name: value for name, value in values.get("set", {}).items() if name in declared}
    return values


def _checked_table(settings: Any, table: dict[str, Any], path: Path) -> dict[str, Any]:
    values = checked_as_flags(settings, {key.replace("-", "_"): value for key, value in table.items()})
    return with_full_paths(values, path.parent)


def _stage_of(algorithm: Algorithm) -> str:
    if algorithm.scalar_head:
        return "reward"
    return {"demonstrations": "sft", "pairs": "dpo", "samples": "rl"}[algorithm.source]
