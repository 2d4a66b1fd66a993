"""What a reward function is called with: our values, the columns of the data, and its own copy of each."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from nanorl.support.signatures import signature

# What every reward function may ask for, besides the columns of the data.
ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments"),  # TRL's
    *("finished", "gold", "transcript", "last_turn", "turns", "max_new_tokens"),
)
_UNCHANGEABLE = (str, int, float, bool, type(None))


@dataclass(frozen=True)
class Arguments:
    """For one batch of completions. Most values are lists, with an entry for each completion."""

    ours: dict[str, Any]  # `answer` and those of ARGUMENTS, with `envs` in place of `environments`
    reshaped: dict[str, list[Any]]  # `prompts` and `completions`, in the form that --reward-input asks for
    columns: dict[str, list[Any]]
    origins: list[str]  # where each row came from, for messages

    def for_user(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Copies of those that it takes. A column wins over a value of ours with the same name."""
        ours = dict(self.ours)
        del ours["episodes"]  # only for a reward model
        hosts = [env.host for env in ours.pop("envs")]
        offered = ours | self.reshaped | self.columns
        if needs_our_completions(function):
            offered["completions"] = self.reshaped["completions"]
        objects = {"environments": [host.instance for host in hosts]} if all(hosts) else {}
        return accepted(function, objects) | own_copy(accepted(function, offered))


def needs_our_completions(function: Callable[..., Any]) -> bool:
    """Given a column in their place, it would score the data and not the model."""
    return not signature(function).parameters.keys() & {"transcript", "last_turn"}


def required(function: Callable[..., Any]) -> list[str]:
    parameters = signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def taken(function: Callable[..., Any], names: Collection[str]) -> list[str]:
    """Those of `names` that it can be called with."""
    parameters = signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [name for name in names if takes_all or name in parameters]


def accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    return {name: offered[name] for name in taken(function, offered)}


def own_copy(value: Any) -> Any:
    """Like copy.deepcopy, but faster, and the rows of a group do not end up sharing one copy of their prompt."""
    if isinstance(value, _UNCHANGEABLE) or callable(value):
        return value
    if type(value) is list:
        return [item if isinstance(item, _UNCHANGEABLE) else own_copy(item) for item in value]
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    try:
        return copy.deepcopy(value)
    except Exception:  # a cell from Python may hold a lock or a connection
        return value
