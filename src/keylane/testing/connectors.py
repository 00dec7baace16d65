"""A connector's work in a test, with no broker. A codec runs in this process."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from keylane.errors import NotFound, UsageError
from keylane.formats import custom_call
from keylane.formats.choice import reader_for
from keylane.formats.custom import as_text
from keylane.journal.digits import decode_with_digits
from keylane.journal.value_types import types_of, unpacked
from keylane.journal.values import encode
from keylane.lanes.headers import GivenHeaders
from keylane.project.model import Connector, Project
from keylane.project.problems import suggestion
from keylane.router.outbound_records import Draft, Encoded, Record, Shape
from keylane.settings import Settings

T = TypeVar("T")


class Written(NamedTuple):
    key: bytes | None  # None unless the connector has a `key`
    value: bytes | None
    headers: dict[str, str | None]


def decoded(
    settings: Settings, project: Project, name: str, value: bytes | None, headers: GivenHeaders
) -> Any:
    spec = named(project, name).spec
    if spec.mode != "inbound":
        raise UsageError(f"The connector {name} is not inbound.")
    if value is None:
        return None
    if not isinstance(value, bytes):
        raise UsageError("A record's value must be bytes, or None for a tombstone.")
    pairs = [(each, it.encode() if isinstance(it, str) else it) for each, it in headers.items()]
    if spec.decode:
        event = _aside(custom_call.decode, project.code, spec.decode, value, as_text(pairs))
    else:
        event = reader_for(settings, spec.format).read(value, pairs)
    return decode_with_digits(event)


def written(settings: Settings, project: Project, name: str, output: Any) -> Written | None:
    spec = named(project, name).spec
    if spec.value != "output":
        raise UsageError(f"The connector {name} does not have `value: output`.")
    if output is None:
        return None

    def encode_many(records: Sequence[Encoded]) -> list[Encoded]:
        return [custom_call.encode(project.code, spec.encode or "", *each) for each in records]

    shape = Shape(settings, spec, encode_many if spec.encode else None)
    value = encode(output, "the output")
    [made] = _aside(
        shape.records, [Draft(None, value, {}, types=unpacked(types_of(output, value)))]
    )
    if not isinstance(made, Record):
        raise made
    return Written(made.key, made.value, as_text(made.headers))


def _aside(function: Callable[..., T], *arguments: Any) -> T:
    """On another thread, since an async codec needs a loop and an async test has one running."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def named(project: Project, name: str) -> Connector:
    known = {each.spec.name: each for each in project.connectors}
    if any(each.name == name for each in project.schedules):
        raise UsageError(f"The connector {name} is a schedule. Use `tick`.")
    if name not in known:
        raise NotFound(f"{project.directory} has no connector {name!r}{suggestion(name, known)}")
    return known[name]
