"""Reward functions in verl's two shapes: one call for each row, or one call with lists for the whole batch."""

from collections.abc import Callable
from typing import Any

from nanorl.support.signatures import signature
from nanorl.support.user_code import awaited
from nanorl.tasks.reward_arguments import Arguments, accepted, own_copy

ONE_ROW = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCHED = ("data_sources", "solution_strs", "ground_truths", "extra_infos")


def shape_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of its arguments, or none if it has TRL's shape."""
    parameters = signature(function).parameters
    if "solution_str" in parameters:
        return ONE_ROW
    return BATCHED if "solution_strs" in parameters else ()


def call(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Its scores. In place of a number it may give a dict with a `score`, whose other keys are logged."""
    rows = [own_copy(_values(arguments, row)) for row in range(len(arguments.origins))]
    if shape_of(function) == ONE_ROW:
        results = awaited([function(**accepted(function, row)) for row in rows])
    else:
        lists = {plural: [row[name] for row in rows] for name, plural in zip(ONE_ROW, BATCHED, strict=True)}
        results = awaited(function(**accepted(function, lists)))
    if not isinstance(results, list | tuple) or len(results) != len(rows):
        return results  # an array of scores, or a mistake that the caller reports

    details = [result if isinstance(result, dict) else {"score": result} for result in results]
    other_keys = dict.fromkeys(key for detail in details for key in detail if key != "score")
    for key in other_keys:
        arguments.ours["log_extra"](key, [detail.get(key) for detail in details], also_metric=True)
    return [detail.get("score", detail) for detail in details]


def _values(arguments: Arguments, row: int) -> dict[str, Any]:
    ours = arguments.ours
    cells = {name: column[row] for name, column in arguments.columns.items()}
    gold = ours["gold"][row]
    if isinstance(cells.get("reward_model"), dict):
        truth = cells["reward_model"].get("ground_truth", gold)
    else:  # a cell that holds a list is no gold answer to us, but the function may know what it means
        truth = gold or cells.get("ground_truth", cells.get("answer", gold))
    extra_info = cells["extra_info"] if isinstance(cells.get("extra_info"), dict) else {}
    return {
        "data_source": cells.get("data_source"),
        "solution_str": ours["transcript"][row],
        "ground_truth": truth,
        "extra_info": extra_info | {"num_turns": 2 * ours["turns"][row]},  # verl counts the prompt and each reply too
    }
