"""A run's state for operators, who must be able to see and abort a run whose journal is damaged."""

from contextlib import suppress

from keylane.runs import entries as e
from keylane.runs.record import Record

# What folding raises when an entry does not follow from those before it.
DOES_NOT_FOLD = (AssertionError, LookupError, TypeError, ValueError)


class SalvagedRecord(Record):
    """Leaves out the entries that do not fit. No code is ever run against one."""

    def apply(self, entry: e.Entry) -> None:
        with suppress(*DOES_NOT_FOLD):
            super().apply(entry)

    def _note(self, note: e.Note) -> None:
        with suppress(*DOES_NOT_FOLD):
            super()._note(note)
