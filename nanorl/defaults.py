"""Filling in the settings that were not given, and checking the result. A Config and a Trainer both do it here."""

from collections.abc import Mapping, Sequence
from typing import Any

from nanorl.hyperparameters import Hyperparameters
from nanorl.support.console import UserError, flag
from nanorl.support.settings import checked, declared_settings, defaults_of


def settle(
    kind: type[Hyperparameters], layers: Sequence[Mapping[str, Any]], own_settings: Mapping[str, Any], source: str
) -> dict[str, Any]:
    """A value for every field of `kind`. Each layer overrides the defaults, and the layers before it.

    `own_settings` and `source` are the algorithm's.
    """
    values = defaults_of(kind)
    for layer in layers:
        values |= checked(kind, layer)
    values["set"] = declared_settings(own_settings, values["set"])

    has_kl_in_loss = values["kl_coef"] and values["kl_in"] == "loss"
    if has_kl_in_loss and values["kl_estimator"] == "k1":
        raise UserError(
            "k1 as a loss has an expected gradient of zero. Use --kl-estimator k2 or k3, or --kl-in reward."
        )
    if values["kl_target"] and (has_kl_in_loss or not values["kl_coef"]):
        raise UserError(
            "--kl-target steers a penalty in the reward, so it needs --kl-in reward and a --kl-coef above 0."
        )
    if values["kl_target"] and values["kl_horizon"] < values["prompts_per_step"] * values["group_size"]:
        raise UserError("--kl-horizon must be at least the completions of one step, or the coefficient jumps about.")
    if 0 < values["dual_clip"] <= 1:
        raise UserError("--dual-clip must be above 1, or 0 for off.")
    if 0 < values["importance_cap"] < 1:
        raise UserError("--importance-cap must be at least 1, or 0 for off.")
    for name in ("importance_level", "importance_mode"):
        if values[name] != getattr(Hyperparameters, name) and not (source == "samples" and values["importance_cap"]):
            raise UserError(f"{flag(name)} needs an algorithm that samples, and an --importance-cap above 0.")
    return values
