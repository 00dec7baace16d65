"""An event's payload, as the type that a workflow's annotation names."""

from functools import lru_cache
from typing import Any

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
        value = annotation.convert(value, by_name=None)
    except ArgumentError as error:
        raise StepFailed(f"the payload does not fit the annotation of {name}: {error}") from None
    if (packed := pack(value, "the payload")).tree is not None:
        stored = execution.values.inline(packed)
        execution.recorder.add(e.Converted(execution.recorder.stamp(), key, stored))
    return value
