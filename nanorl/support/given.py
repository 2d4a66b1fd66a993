"""Settings that remember which of their values the user chose. Defaults may only fill in the others."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Any, Self


class _Memory:
    __slots__ = ("_chosen",)  # a slot, so that `vars` shows only the settings
    _chosen: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RemembersGiven(_Memory):
    # An InitVar is hidden from `fields`, `asdict`, `repr` and `==`, but `dataclasses.replace` passes it on.
    _given: InitVar[Any] = property(lambda self: self._chosen)

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        instance = super().__new__(cls)
        remember(instance, chosen_among(settings))
        return instance

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """For copy and pickle, whose own way of filling a slot does not work in a frozen class."""
        values, slots = state
        vars(self).update(values)
        remember(self, slots["_chosen"])

    def _settled(self) -> dict[str, Any]:
        """The values that no further default may replace."""
        return given(self)


def given(settings: RemembersGiven) -> dict[str, Any]:
    """The values that the user passed, as opposed to those that a default filled in."""
    return dict(settings._chosen)


def remember(settings: RemembersGiven, chosen: dict[str, Any]) -> None:
    object.__setattr__(settings, "_chosen", chosen)


def chosen_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`dataclasses.replace` passes its changes first, and then all the other fields in order, from `_given` on.

    So the arguments before `_given` are the user's new choices. Those after it are only copies of the old values.
    """
    changes: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == "_given":
            return {**value, **changes}
        changes[name] = value
    return changes
