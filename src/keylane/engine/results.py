"""Stored results and context fields, as the run's present code takes them."""

from typing import Any

from keylane.engine.values import Values
from keylane.errors import ArgumentError
from keylane.journal import entries as e
from keylane.journal.record import Record
from keylane.project.tools import Tool


class Results:
    def __init__(self, record: Record, values: Values) -> None:
        self._record = record
        self._values = values
        self.added: dict[str, Any] = {}  # what steps have set in the run's context
        self.lost: dict[str, str] = {}  # what they may have set there, with the tool's name

    def add_context(self, step: e.StepState, outcome: e.Finished) -> str | None:
        """Returns why a field no longer fits its class, if one does not."""
        misfits: list[str] = []
        fields = self._values.load(outcome.context, misfits) if outcome.context else {}
        self.lost |= dict.fromkeys(step.lost, step.asked.name)
        self.lost = {name: tool for name, tool in self.lost.items() if name not in fields}
        self.added |= fields
        for name in self.lost:
            self.added.pop(name, None)
        return misfits[0] if misfits else None

    def load(self, outcome: e.Finished, tool: Tool | None) -> tuple[Any, str | None]:
        """With why it does not fit. One that other code stored becomes what `tool` now returns."""
        stored = outcome.result
        misfits: list[str] = []
        value = self._values.load(stored, misfits)
        outdated = outcome.at < self._record.migrated_at and not (stored.exact or stored.file)
        if tool and value is not None and (misfits or outdated):
            returns = tool.parameters.returns
            try:
                value, again = returns.convert(value), returns.convert(value)
                # A default such as a new id would be another on each replay.
                misfits = misfits if returns.is_json or value != again else []
            except ArgumentError as error:
                misfits += [] if returns.is_json else [str(error)]
        return value, misfits[0] if misfits else None
