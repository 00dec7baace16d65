"""An event's payload, as the type that a workflow's annotation names."""

from functools import lru_cache
from typing import Any

from pydantic import SecretStr

from keylane.engine.execution import Execution
from keylane.errors import ArgumentError, StepFailed
from keylane.journal import entries as e
from keylane.journal.values import decode, digest, pack
from keylane.project.annotations import Annotation
from keylane.project.tools import Function, Tool


@lru_cache(maxsize=1024)
def _annotation(workflow: Function) -> Annotation:
    tool = Tool.of(workflow)
    names = [*tool.signature.parameters]
    return tool.parameters.annotation(names[1]) if len(names) > 1 else Annotation(Any)


def payload_for(execution: Execution, workflow: Function, payload: bytes) -> Any:
    """It is converted once and recorded, since a model's defaults may be the time or an id."""
    annotation, value = _annotation(workflow), decode(payload)
    if annotation.takes_anything:
        return value
    record, name = execution.record, Tool.of(workflow).name
    key, misfits = digest(name.encode(), payload), list[str]()
    if stored := record.converted.get(key):
        earlier = execution.values.load(stored, misfits)
        if not misfits and (not record.migrated_at or annotation.fits(earlier)):
            return earlier
    try:
        value = annotation.parse(value)
    except ArgumentError as error:
        note_secrets(execution, annotation, payload)
        raise StepFailed(f"the payload does not fit the annotation of {name}: {error}") from None
    if (packed := pack(value, "the payload")).tree is not None:
        stored = execution.values.inline(packed)
        execution.recorder.add(e.Converted(execution.recorder.stamp(), key, stored))
    return value


def note_secrets(execution: Execution, annotation: Annotation, payload: bytes) -> None:
    """Record which of a payload's texts are secrets, so that it is shown without them."""
    if not annotation.may_hold_secrets or (key := digest(payload)) in execution.record.converted:
        return
    if found := [SecretStr(each) for each in annotation.secrets_in(decode(payload))]:
        stored = execution.values.inline(pack(found, "the payload"))
        execution.recorder.add(e.Converted(execution.recorder.stamp(), key, stored))
