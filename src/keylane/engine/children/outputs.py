"""A child's output: how it keeps its types, and how it becomes the parent's own."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import structs

from keylane.engine.values import Values
from keylane.errors import StepFailed
from keylane.journal.entries import Artifact, Stored
from keylane.journal.values import decode, encode, pack, stored_forms

_WHAT = "the child's output"


async def with_types(values: Values, stored: Stored, output: Any) -> Stored:
    """One that could not cross a step stays JSON, which is all that a result needs."""
    packed = None
    with suppress(StepFailed):
        packed = pack(output, _WHAT)
    if not packed or packed.tree is None:
        return stored
    _, whole, secrets = stored_forms(packed)
    exact = await values.store_json(whole, _WHAT, keep=False)
    return structs.replace(stored, exact=exact, secrets=secrets)


async def adopted(values: Values, output: Stored, owner: str) -> Stored:
    """A copy that needs nothing of the run `owner`, which may be deleted before its parent."""
    data = bytes(values.json(await values.fetch(output)))
    if b'"$artifact"' in data:
        data = encode(await _with_own_files(values, decode(data), owner), _WHAT)
    stored = await values.store_json(data, _WHAT)
    if not output.exact:
        return stored
    values.secrets.update(output.secrets)
    exact = await adopted(values, output.exact, owner)
    return structs.replace(stored, exact=exact, secrets=output.secrets)


async def _with_own_files(values: Values, value: Any, owner: str) -> Any:
    if (file := Artifact.parse(value)) and file.run_id == owner:
        return msgspec.to_builtins(await values.adopt(file))
    if isinstance(value, dict):
        return {name: await _with_own_files(values, each, owner) for name, each in value.items()}
    if isinstance(value, list):
        return [await _with_own_files(values, each, owner) for each in value]
    return value
