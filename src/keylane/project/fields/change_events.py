"""Warnings for connectors that would lose or misplace a database's change events."""

import re
from collections.abc import Iterator, Mapping

from keylane.project.documents import YamlNode
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.problems import Problem

RECIPE = "[source.lsn, source.schema, source.table, op, row.id, _kafka.key]"

# As they are named in an event, in Connect's envelope, and in a flattened record.
_POSITION = re.compile(r"(payload\.)?(source\.|__(source_)?)(lsn|sequence|txId)")
_ABOUT_THE_CHANGE = re.compile(r"(payload\.)?(op|ts_.s|source(\..+)?|__.+)")
_DELETES = re.compile(r"""\bin\b[^\])]*['"]d['"]|== *['"]d['"]""")


def shared_id(spec: ConnectorSpec) -> str | None:
    """Why the connector's `event_id` would not tell rows apart."""
    paths = spec.event_id or ()
    if not any(map(_POSITION.fullmatch, paths)):
        return None
    own = [path for path in paths if not _ABOUT_THE_CHANGE.fullmatch(path)]
    if any(_is_there(path, spec) for path in own):
        return None
    if own:
        return (
            "this `event_id` gives no id, so a change that is sent again runs twice; "
            "set `format: debezium`, without which an event has no `row`"
        )
    if any("__" in path for path in paths):
        remedy = "add `_kafka.key` to `event_id`"
    else:
        remedy = f"write `format: debezium` and `event_id: {RECIPE}`"
    return (
        "the rows of one COPY or snapshot share a position in the database's log, so where they "
        "have the same concurrency key, or none, this `event_id` skips some of them as "
        f"duplicates; {remedy}"
    )


def _is_there(path: str, spec: ConnectorSpec) -> bool:
    return path.partition(".")[0] != "row" or spec.format == "debezium" or bool(spec.decode)


def change_event_warnings(
    spec: ConnectorSpec, node: YamlNode, keys: Mapping[str, str]
) -> Iterator[Problem]:
    """`keys` has the concurrency key of each agent that has one."""
    if cause := shared_id(spec):
        yield Problem(node.at("event_id"), cause)
    if spec.format != "debezium" or not _takes_deletes(spec.when):
        return
    for index, name in enumerate(() if spec.signal else spec.agents):
        if keys.get(name, "").startswith("after."):
            yield Problem(
                node.at("agents", index),
                f"a delete has no `after`, so it would not wait for its row's other changes; give "
                f"{name} the key {'row' + keys[name].removeprefix('after')!r}",
            )


def _takes_deletes(when: str | None) -> bool:
    """As far as the condition's text shows."""
    if when is None or not re.search(r"\binput\.(op|after)\b", when):
        return True
    return "not " not in when and bool(_DELETES.search(when))
