"""Watches for a path, such as a key's or a condition's, that finds nothing in a run of events."""

import ast
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from keylane.lanes.keys import DotPath
from keylane.lanes.payloads import BadEvent
from keylane.project.conditions import Condition, ConditionError
from keylane.project.model import Agent, Connector
from keylane.router.notices import Notices, Probe

# A path that has never found anything is probably wrong. One that has may name an optional field.
RUNS = 2, 20
_SHOWN_FIELDS = 12
_FIELD = re.compile(r"[^\W\d][\w-]{0,39}")  # any other name may be data, such as an address
_HEARTBEAT = {"ts_ms", "_kafka"}  # all the fields of one of Debezium's
_OUTCOMES = {
    "key": "Their runs have no key, so nothing keeps them in order.",
    "event_id": "Their duplicates would run twice.",
    "condition": "The condition reads it as null.",
    "tenant": "Their runs have no tenant, and share one turn.",
}
_WORDS = {
    "key": "key",
    "event_id": "event id",
    "condition": "condition's path",
    "tenant": "tenant's key",
}


class Watch:
    """For one agent's way through one connector."""

    def __init__(self, notices: Notices, connector: Connector, agent: Agent) -> None:
        self._notices, self._spec = notices, connector.spec
        rule, ids = agent.spec.concurrency, self._spec.event_id
        # A signal without its key is a dead letter, which says so.
        self._key = self._probe("key", rule.key) if rule and not self._spec.signal else None
        self._event_id = self._probe("event_id", ", ".join(ids)) if ids else None
        tenant, priority = agent.spec.tenant, agent.spec.priority
        self._tenant = self._probe("tenant", tenant.key) if tenant else None
        self._priority = (
            (self._probe("priority", priority), DotPath(priority)) if priority else None
        )
        self._paths: dict[str, Probe] = {}
        self._absent: list[str] = []
        self.when = connector.when and Condition(connector.when.text, on_read=self._on_read)
        self._compared = _compared_paths(self.when.expression) if self.when else set()

    def _probe(self, kind: str, path: str) -> Probe:
        return self._notices.probe(self._spec.name, kind, path, RUNS)

    def holds(self, event: dict[str, Any]) -> bool:
        """Evaluates the connector's `when`. A path that it has no need to read does not count."""
        assert self.when
        self._absent.clear()
        try:
            holds = self.when.holds(input=event)
        except ConditionError as error:
            raise BadEvent(f"the connector's `when` failed: {error}") from None
        if self._absent and self._spec.format == "debezium" and event.keys() == _HEARTBEAT:
            return holds
        for path in self._absent:
            # `not input.deleted` is meant to find nothing in the events that it lets through.
            if not holds or path in self._compared:
                self._fails(self._paths[path], event)
        return holds

    def _on_read(self, path: str, found: bool) -> None:
        if (probe := self._paths.get(path)) is None:
            probe = self._paths[path] = self._probe("condition", path)
        if found:
            probe.well = True
        else:
            self._absent.append(path)

    def routed(self, event: dict[str, Any], key: str | None, event_id: str | None) -> None:
        if probe := self._key:
            if key is None:
                self._fails(probe, event)
            else:
                probe.well = True
        if probe := self._event_id:
            if event_id is None:
                self._fails(probe, event)
            else:
                probe.well = True

    def stamped(self, event: dict[str, Any], tenant: str | None, priority: float | None) -> None:
        """Most events may lack a priority, so only one that is no number counts."""
        if probe := self._tenant:
            if tenant is None:
                self._fails(probe, event)
            else:
                probe.well = True
        if self._priority:
            probe, path = self._priority
            if priority is not None:
                probe.well = True
            elif path.find(event) not in (None, ""):
                self._fails(probe, event)

    def _fails(self, probe: Probe, event: dict[str, Any]) -> None:
        place = event["_kafka"]["partition"], event["_kafka"]["offset"]
        probe.fails(place, partial(self._explain, probe, event))

    def _explain(self, probe: Probe, event: dict[str, Any]) -> str:
        kind, path = probe.notice.kind, probe.notice.path or ""
        if kind == "priority":
            return (
                f"Connector {self._spec.name}: the priority {path} is not a number in a run of "
                "events. Their runs have the priority 0."
            )
        parts = path.split(", ")
        lacking = next((it for it in parts if DotPath(it).find(event) in (None, "")), parts[0])
        steps = re.findall(r"[^.\[\]'\"]+", lacking)[kind == "condition" :]
        return (
            f"Connector {self._spec.name}: the {_WORDS[kind]} {path} finds nothing in a run of "
            f"events. {_OUTCOMES[kind]} {hint(event, steps, self._spec.format)}"
        )


def _compared_paths(expression: ast.expr) -> set[str]:
    """Those that are compared with something other than null."""
    pairs = (node for node in ast.walk(expression) if isinstance(node, ast.Compare))
    sides = ({ast.unparse(side) for side in (each.left, *each.comparators)} for each in pairs)
    return {side for each in sides if each.isdisjoint(("null", "None")) for side in each}


def hint(event: dict[str, Any], steps: Sequence[str], format: str) -> str:
    """What the event has instead of that path. It names fields, and quotes no value."""
    top = f"Fields at the top level: {_names(name for name in event if name != '_kafka')}."
    inner = event.get("payload")
    if "schema" in event and isinstance(inner, dict) and format != "debezium":
        if {"op", "source"} <= inner.keys():
            return f"{top} These are change events in Connect's envelope: set `format: debezium`."
        return f"{top} This is Connect's envelope, which has the record under `payload`."
    value, depth = event, 0
    while depth < len(steps) - 1 and isinstance(value.get(steps[depth]), dict):
        value, depth = value[steps[depth]], depth + 1
    if steps and value.get(steps[depth], ...) is None:
        return f"{top} {'.'.join(steps[: depth + 1])} is null."
    return f"{top} In {'.'.join(steps[:depth])}: {_names(value)}." if depth else top


def _names(names: Iterable[str]) -> str:
    every = list(names)
    shown = [name for name in every if _FIELD.fullmatch(name)][:_SHOWN_FIELDS]
    others = len(every) - len(shown)
    return ", ".join(shown + [f"{others:,} more"] * bool(others)) or "none"
