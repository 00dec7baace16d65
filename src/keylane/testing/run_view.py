"""What a test can read of one run in a sandbox."""

from typing import Any

import msgspec
from msgspec import structs

from keylane.clock import SECOND, to_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Emit, WaitRow
from keylane.journal.emits import read_record
from keylane.journal.entries import Artifact
from keylane.journal.record import Record
from keylane.journal.values import decode
from keylane.messages.commands import Event
from keylane.operations.audit import contents
from keylane.operations.debugging import logged, tracebacks
from keylane.project.plan import secret_schemas
from keylane.testing.environment import Environment
from keylane.testing.script import Report


class RunView:
    def __init__(self, environment: Environment, event: Event) -> None:
        self.id = event.run_id
        self._agent, self._key = event.agent, event.key
        self._environment = environment
        self._memory = environment.memory

    @property
    def record(self) -> Record:
        return Record(self._memory.rows(self.id))

    @property
    def key(self) -> str | None:
        """As its result has it."""
        return self.record.event.result_key()

    @property
    def output(self) -> Any:
        output = ended.output if (ended := self.record.ended) else e.NOTHING
        read = self._environment.artifacts.read_bytes
        return decode(read(output.artifact) if output.artifact else output.json)

    @property
    def error(self) -> str | None:
        return ended.error if (ended := self.record.ended) else None

    @property
    def traceback(self) -> str | None:
        """Of each failure in the project's code, oldest first."""
        return "\n".join(each.text for each in tracebacks(self._memory.rows(self.id))) or None

    @property
    def logs(self) -> list[Report]:
        lines = logged(self.record.event, self._memory.rows(self.id))
        return [structs.asdict(line) for line in lines]

    @property
    def quarantine(self) -> list[str]:
        record = self.record
        return [] if record.ended else record.quarantine or []

    @property
    def elapsed(self) -> float:
        """Seconds by the sandbox's clock, from the event to the latest entry in the record."""
        record = self.record
        return (record.last_at - record.event.at) / SECOND

    @property
    def delivered(self) -> bool | None:
        """What the agent's deliverable check said, if it has run."""
        checks = [each["passed"] for each in self.receipts if each["kind"] == "deliverable"]
        return checks[-1] if checks else None

    @property
    def receipts(self) -> list[Report]:
        return [receipt for receipt in self._memory.receipts if receipt["run_id"] == self.id]

    @property
    def emitted(self) -> list[Report]:
        """Its records in their order, each with its `topic`, `value`, `key` and `headers`."""
        return [_emitted(each) for each in self._memory.emits if each.run_id == self.id]

    @property
    def approvals(self) -> list[Report]:
        """The open ones."""
        return [self._shown(wait) for wait in self._open("approval")]

    @property
    def steps(self) -> list[Report]:
        return list(self.show()["steps"])

    @property
    def effects(self) -> list[Report]:
        return list(self.show()["effects"])

    @property
    def token_usage(self) -> Report:
        return dict(self.show()["token_usage"])

    def show(self) -> Report:
        """What `keylane runs show` has from the journal, such as `context` and `history`."""
        rows, agent = self._memory.rows(self.id), self._environment.agents.get(self._agent)
        schemas = secret_schemas(agent) if agent else []
        return contents(Record(rows), rows, self._memory.waits, schemas)

    def read(self, reference: Report) -> bytes:
        """The content of a file or a large value, from its reference in an output."""
        return self._environment.artifacts.read_bytes(msgspec.convert(reference, Artifact))

    def _open(self, kind: str) -> list[WaitRow]:
        return [wait for wait in self._memory.undecided(self.id) if wait.kind == kind]

    def _shown(self, wait: WaitRow) -> Report:
        shown: Report = {"resume_token": wait.token, "run_id": wait.run_id, "key": self._key}
        shown |= {"agent_name": wait.agent, "owner": wait.owner}
        shown |= {"opened_at": to_datetime(wait.opened_at), **decode(wait.detail)}
        if wait.kind == "effect":
            return shown | {"operation_id": wait.name}
        return {"defaults": {}} | shown | {"deadline": to_datetime(wait.deadline or 0)}


def _emitted(emit: Emit) -> Report:
    record = read_record(emit.record)
    value: Any = record.value
    if record.form != "bytes":
        value = decode(value) if record.form == "json" else value.decode()
    headers = {name: _text_if_possible(each) for name, each in record.headers}
    key = _text_if_possible(record.key)
    return {"topic": emit.topic, "value": value, "key": key, "headers": headers}


def _text_if_possible(data: bytes | None) -> str | bytes | None:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return data
