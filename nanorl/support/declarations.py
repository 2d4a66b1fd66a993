"""Applying what an Algorithm declares: its defaults, and its source of rows."""

import copy
from dataclasses import fields
from typing import TYPE_CHECKING

from nanorl.hyperparameters import Hyperparameters
from nanorl.support.console import UserError, brief, warn
from nanorl.support.settings import declared_settings, default_of, defaults_of

if TYPE_CHECKING:
    from nanorl.losses import Algorithm


def with_defaults(algorithm: "Algorithm", hp: Hyperparameters) -> Hyperparameters:
    chosen, base = hp._settled(), defaults_of(Hyperparameters)
    values = {}
    for field in fields(hp):
        is_ours = field.name in base and default_of(field) == base[field.name]  # a subclass may have its own
        if is_ours and field.name not in chosen:
            values[field.name] = algorithm.defaults.get(field.name, base[field.name])
    values["set"] = declared_settings(algorithm.settings, chosen.get("set", {}))
    if chosen.get("kl_estimator") == "k1" and "kl_in" not in chosen:  # as a loss, its expected gradient is zero
        values["kl_in"] = "reward"
    if algorithm.source != "samples":  # there is no sampler, so nothing to match and nothing to correct for
        values |= {"temperature": 1.0, "importance_cap": 0.0, "group_size": 2 if algorithm.source == "pairs" else 1}
    completed = copy.copy(hp)
    vars(completed).update(values)
    return completed


class _Marked(str):
    """Equal to the plain text, but `is` can tell it from one that the user wrote."""


_OF_SFT = _Marked("demonstrations")
_PRESUMED = _Marked("samples")


def source_of(algorithm: "Algorithm") -> str:
    """`replace(SFT, ...)` inherits SFT's source, but only for as long as it does nothing but imitate.

    With its own advantages or a filter, it probably reads rewards, and only samples have those. In the first
    release every such algorithm learned from samples, so it still does. A `source` that the user writes always wins.
    """
    if algorithm.source not in ("samples", "demonstrations", "pairs"):
        raise UserError(f"an Algorithm's source is samples, demonstrations or pairs, not {brief(algorithm.source)}.")
    has_sfts_advantages = getattr(algorithm.advantages, "__module__", None) == "nanorl.losses.sft"
    imitates = has_sfts_advantages and not (algorithm.shape or algorithm.keep or algorithm.compares_in_group)
    if imitates and (algorithm.source == "demonstrations" or algorithm.source is _PRESUMED):
        return _OF_SFT
    return _PRESUMED if algorithm.source is _OF_SFT else algorithm.source


def warn_if_source_is_presumed(algorithm: "Algorithm") -> None:
    if algorithm.source is _PRESUMED:
        warn(
            "this algorithm is made from SFT, but has its own advantages or a filter, so it learns from its own "
            'samples. Give it source="samples" to confirm that, or source="demonstrations" for the data\'s completions.'
        )
