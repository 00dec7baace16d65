"""What is wrong with a project, and where."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from keylane.errors import UsageError
from keylane.printable import printable
from keylane.scrubbing import scrub

_MAX_CAUSE_LENGTH = 500


class Place(NamedTuple):
    file: str  # relative to the project folder
    line: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Problem(NamedTuple):
    place: Place
    cause: str

    def __str__(self) -> str:
        """One line that is safe to print: the cause may quote the user's text."""
        cause = scrub(self.cause)
        if len(cause) > _MAX_CAUSE_LENGTH:
            cause = f"{cause[: _MAX_CAUSE_LENGTH // 2]} ... {cause[-_MAX_CAUSE_LENGTH // 2 :]}"
        return printable(f"{self.place}: {cause}")


class LoadError(Exception):
    """Ends the loading of one thing, such as a file or a function, but not of the project."""

    def __init__(
        self, cause: str, place: Place | None = None, function: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place  # if None: where `function` is defined, or else where it was named
        self.function = function

    def problem(self, default: Place) -> Problem:
        return Problem(self.place or default, self.cause)


class InvalidProject(UsageError):
    """Every problem of a project, one a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        count = "1 problem" if len(self.problems) == 1 else f"{len(self.problems)} problems"
        super().__init__("\n".join([f"the project has {count}:", *map(str, self.problems)]))


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(name[:100].lower(), list(known), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
