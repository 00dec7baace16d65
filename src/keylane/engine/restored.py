"""After a restore, a run's record may lack calls that it made. So each write starts in doubt."""

from collections.abc import Iterator
from typing import Any

from keylane.journal import entries as e
from keylane.journal.record import Record

FORGOTTEN = "it may have been made after the backup that was restored, under any operation id"
_IDS = ("operation_id", "run_id")


def in_doubt(record: Record, step: e.StepState) -> bool:
    """Until someone has said, since the latest restore, that the write did not happen."""
    return bool(record.restores) and (step.cleared_at or 0) <= record.restores[-1]


def may_have_other_ids(record: Record, step: e.StepState) -> bool:
    """A step that the backup held has kept its operation id."""
    return in_doubt(record, step) and step.asked.at > record.restores[0]


class WatchedContext(dict[str, Any]):
    """Notes whether `reconcile` used the ids. If so, finding nothing proves nothing."""

    used_ids = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.outcome()[0],)

    def outcome(self) -> tuple[dict[str, Any], bool]:
        return dict(dict.items(self)), self.used_ids

    def adopt(self, outcome: tuple[dict[str, Any], bool]) -> None:
        self.update(outcome[0])
        self.used_ids |= outcome[1]

    def __getitem__(self, name: str) -> Any:
        self.used_ids |= name in _IDS
        return super().__getitem__(name)

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "copy", "pop", "popitem", "setdefault"):
            self.used_ids = True
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[str]:
        """With its own, `dict(context)` and `**context` fetch each field through `[]`."""
        return super().__iter__()

    def __repr__(self) -> str:
        self.used_ids = True
        return super().__repr__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
