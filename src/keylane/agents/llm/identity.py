"""When two calls that need approval are one: the same conversation, and the same arguments."""

from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from keylane.agents.callables import Invocation
from keylane.agents.session_opening import is_key_of
from keylane.agents.steps import Steps
from keylane.journal.conversation.doubts import as_compared
from keylane.journal.values import arguments_digest, decode
from keylane.lanes.keys import DotPath, without_zeros

_SCALARS = (str, int, float, bool, Decimal, type(None))


def conversation_of(steps: Steps, session_id: str | None) -> str:
    """A digest. Several people may share a lane or a session, and a tool may read the context.

    The agents of a scope have lanes of their own, which say nothing more than their session does
    if they have its key, or none.
    """
    event, spec = steps.execution.record.event, steps.agent.spec
    lane: str | None = event.lane
    if session_id and (terms := spec.session) and terms.scope and terms.key:
        key = event.result_key() or event.key
        lane = None if key is None or is_key_of(terms, key, session_id) else lane
    subject = DotPath(spec.subject).find(decode(steps.payload)) if spec.subject else None
    return arguments_digest([lane, event.tenant, session_id, subject])


def as_received(call: Invocation) -> Any:
    """Its arguments with numbers as the tool reads them, and without any that is the default."""
    tool, given = call.tool, call.request.arguments()
    if not tool.in_worker:
        with suppress(Exception):  # of the project's validators, which the call will report
            return _fields(given, tool.parameters.convert(given, []), tool.defaults | tool.preset)
    described = tool.schema.get("properties", {}).items() if tool.in_worker else ()
    defaults = {
        name: it["default"] for name, it in described if isinstance(it, dict) and "default" in it
    }
    return _fields(given, given, defaults)


def _fields(given: dict[str, Any], read: dict[str, Any], defaults: dict[str, Any]) -> Any:
    values = {name: _value(value, read.get(name, value)) for name, value in given.items()}
    return {
        name: value
        for name, value in values.items()
        if name not in defaults or not _is_default(value, defaults[name])
    }


def _value(given: Any, read: Any) -> Any:
    if isinstance(given, dict) and isinstance(read, BaseModel):
        fields = {it.alias or name: (name, it) for name, it in type(read).model_fields.items()}
        values = {alias: getattr(read, name) for alias, (name, _) in fields.items()}
        return _fields(given, values, {alias: it.default for alias, (_, it) in fields.items()})
    if isinstance(given, dict) and isinstance(read, dict):
        return _fields(given, read, {})
    if isinstance(given, list) and isinstance(read, list | tuple) and len(given) == len(read):
        return [_value(*pair) for pair in zip(given, read, strict=True)]
    if isinstance(read, Decimal) and read.is_finite() and abs(read.adjusted()) < 100:
        return without_zeros(f"{read:f}")
    return as_compared(read if type(read) in (int, float, bool) else given)


def _is_default(value: Any, default: Any) -> bool:
    if type(default) in (list, tuple, dict) and not default:
        return bool(value == ({} if type(default) is dict else []))
    if not isinstance(default, _SCALARS):
        return False
    default = _value(default, default)
    return bool(value == default) and isinstance(value, bool) == isinstance(default, bool)
