"""What happened to the rows of a file on their way to the model, as one warning for each kind of thing."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from nanorl.data.problems import Problem
from nanorl.support.console import UserError, warn

TOO_LONG = "more tokens than the model reads"
_FEW_ROWS, _SMALL_SHARE = 3, 0.1  # so many that are too long may be skipped without the user's asking


class NoRowLeft(UserError):
    """Every row was skipped."""


@contextmanager
def naming(problem: Problem) -> Iterator[None]:
    """An error in this block says which row it is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{problem.place}: {error}") from None


class RowReport:
    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._name = name
        self._skipped: dict[str, list[str]] = defaultdict(list)  # a reason -> the places of its rows
        self._findings: dict[str, list[str]] = defaultdict(list)

    def skip(self, problem: Problem, reason: str) -> None:
        self._skipped[reason].append(problem.place)

    def note(self, problem: Problem, findings: list[str]) -> None:
        for finding in dict.fromkeys(findings):
            self._findings[finding].append(problem.place)

    def finish(self) -> None:
        too_long = self._skipped.get(TOO_LONG, [])
        if len(too_long) > max(_FEW_ROWS, _SMALL_SHARE * self._count):
            raise UserError(
                f"{len(too_long):,} of {self._count:,} {self._name} have {TOO_LONG}, first {too_long[0]}. Use a model "
                "with a longer context, or lower --max-new-tokens. To skip them, give --max-prompt-tokens."
            )
        skipped = [place for places in self._skipped.values() for place in places]
        if skipped and len(skipped) == self._count:
            raise NoRowLeft(f"no row is left: each has {' or '.join(self._skipped)}. See {skipped[0]}.")
        for reason, places in self._skipped.items():
            listed = ", ".join(places[:3]) + (", ..." if len(places) > 3 else "")
            warn(f"skipped {len(places):,} of {self._count:,} {self._name}, with {reason}: {listed}")
        for finding, places in self._findings.items():
            warn(f"in {len(places):,} of {self._count:,} {self._name}, {finding} See {places[0]}.")
