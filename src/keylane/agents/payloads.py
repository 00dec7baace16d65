"""An event's payload, as the type that a workflow's or a tool's annotation names."""

from contextlib import suppress
from typing import Any

from msgspec import Raw
from pydantic import SecretStr

from keylane.engine.execution import Execution
from keylane.errors import ArgumentError, StepFailed
from keylane.journal import entries as e
from keylane.journal.digits import with_digits
from keylane.journal.record import payload_argument
from keylane.journal.values import decode, digest, pack
from keylane.project.annotations import secrets_by_schema
from keylane.project.model import Agent
from keylane.project.tools import Tool


class Wrapped(dict[str, Any]):
    """A value that is no object, under `message`.

    Connic's tool agents look under `input`, or for the fields of a model's JSON. Both are found.
    """

    __slots__ = ("_found",)  # with a `__dict__`, it could not be stored as a plain dict is
    _found: dict[str, Any]

    @property
    def _others(self) -> dict[str, Any]:
        if not hasattr(self, "_found"):
            self._found = {"input": (message := super().get("message"))}
            with suppress(ValueError, RecursionError):
                if isinstance(message, str) and isinstance(fields := decode(message), dict):
                    self._found |= fields
        return self._found

    def __missing__(self, name: str) -> Any:
        return self._others[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._others

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def with_input(keywords: dict[str, Any]) -> dict[str, Any]:
    """For a tool agent whose payload comes from another agent."""
    payload = keywords.get("payload")
    is_wrapped = type(payload) is dict and payload.keys() == {"message"}
    return keywords | {"payload": Wrapped(keywords["payload"])} if is_wrapped else keywords


def payload_for(execution: Execution, agent: Agent, payload: bytes) -> Any:
    """It is converted once and recorded, since a model's defaults may be the time or an id."""
    assert agent.workflow
    annotation, value = agent.payload_annotation, decode(payload)
    if annotation.takes_anything:
        return value
    record, name = execution.record, Tool.of(agent.workflow).name
    key, misfits = digest(name.encode(), payload), list[str]()
    if stored := record.converted.get(key):
        earlier = execution.values.load(stored, misfits)
        if not misfits and (not record.migrated_at or annotation.fits(earlier)):
            return earlier
    # Steps with no record of a conversion were made from floats, and must replay from those.
    had_floats = execution.replay.upcoming() and not stored and not record.migrated_at
    try:
        if annotation.may_hold_decimals and not had_floats:
            value = with_digits(annotation.parse, value, record.payload)
        else:
            value = annotation.parse(value)
    except ArgumentError as error:
        note_secrets(execution, agent, payload)
        raise StepFailed(f"the payload does not fit the annotation of {name}: {error}") from None
    if (packed := pack(value, "the payload")).tree is not None:
        stored = execution.values.inline(packed)
        execution.recorder.add(e.Converted(execution.recorder.stamp(), key, stored))
    return value


def keywords_for(tool: Tool, arguments: dict[str, Any], sent: bytes | Raw) -> dict[str, Any]:
    """JSON arguments as the tool's types. `sent` is the run's payload. Raises `ArgumentError`."""
    if not tool.parameters.annotation("payload").may_hold_decimals:
        return tool.bind(arguments)
    keywords: dict[str, Any] = with_digits(tool.bind, arguments, payload_argument(sent))
    return keywords


def note_secrets(execution: Execution, agent: Agent, payload: bytes) -> None:
    """Record which of a payload's texts are secrets, so that it is shown without them."""
    schema = agent.payload_annotation.secret_schema
    if not schema or (key := digest(payload)) in execution.record.converted:
        return
    values = [decode(payload), *map(decode, execution.record.collected_payloads)]
    texts = dict.fromkeys(text for value in values for text in secrets_by_schema(schema, value))
    if found := [*map(SecretStr, texts)]:
        stored = execution.values.inline(pack(found, "the payload"))
        execution.recorder.add(e.Converted(execution.recorder.stamp(), key, stored))
