"""Settings that remember which of their values the user chose. Defaults may only fill in the others."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class RemembersGiven:
    # An InitVar is hidden from `fields`, `asdict`, `repr` and `==`, but `dataclasses.replace` passes it on.
    _given: InitVar[Mapping[str, Any] | None] = None

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        instance = super().__new__(cls)
        object.__setattr__(instance, "_given", _chosen(settings))
        return instance

    def _settled(self) -> dict[str, Any]:
        """The values that no further default may replace."""
        return given(self)


def given(settings: RemembersGiven) -> dict[str, Any]:
    """The values that the user passed, as opposed to those that a default filled in."""
    return dict(vars(settings)["_given"])


def _chosen(arguments: dict[str, Any]) -> dict[str, Any]:
    """`dataclasses.replace` passes its changes first, and then all the other fields in order, from `_given` on.

    So the arguments before `_given` are the user's new choices. Those after it are only copies of the old values.
    """
    changes: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == "_given":
            return {**value, **changes}
        changes[name] = value
    return changes
