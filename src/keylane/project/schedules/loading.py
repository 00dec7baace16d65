"""Reads a schedule's file. Its payload is the one place where YAML's own types count."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import msgspec

from keylane.project.documents import YamlNode
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.problems import Problem
from keylane.project.schedules.fields import ScheduleSpec
from keylane.project.validation import validate

MAX_PAYLOAD_BYTES = 64 * 1024

_SET_BY_A_TICK = ("trigger", "schedule", "triggered_at", "_kafka")
_FOR_KAFKA = ConnectorSpec.model_fields.keys() - ScheduleSpec.model_fields.keys()
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def kind_of(node: YamlNode) -> str:
    """A file with a schedule and no type is not asked for a topic."""
    fields = node.plain()
    has_schedule = isinstance(config := fields.get("config"), dict) and "schedule" in config
    return str(fields.get("type") or ("cron" if has_schedule else "kafka")).lower()


def load_schedule(node: YamlNode, problems: list[Problem]) -> ScheduleSpec | None:
    fields = _entries(node)
    for name in sorted(fields.keys() & _FOR_KAFKA):
        problems.append(Problem(fields.pop(name).place, f"{name!r} is for Kafka connectors only"))
    config = _entries(fields.get("config"))
    if config and "catch_up" in fields and "catch_up" not in config:  # either place will do
        config["catch_up"] = fields.pop("catch_up")
        fields["config"] = replace(fields["config"], value=config)
    node, stem = replace(node, value=fields), PurePosixPath(node.place.file).stem
    if not (spec := validate(ScheduleSpec, node, problems, name=stem, type="cron")):
        return None
    given = _entries(config.get("payload"))
    payload = {name: _typed(each, problems) for name, each in given.items()}
    spec = spec.model_copy(update={"config": spec.config.model_copy(update={"payload": payload})})
    problems.extend(_faults(spec, node))
    return spec


def _entries(node: YamlNode | None) -> dict[str, YamlNode]:
    return dict(node.value) if node and isinstance(node.value, dict) else {}


def _typed(node: YamlNode, problems: list[Problem]) -> Any:
    value = node.value
    if isinstance(value, dict):
        return {name: _typed(each, problems) for name, each in value.items()}
    if isinstance(value, list):
        return [_typed(each, problems) for each in value]
    if value is None or not node.is_bare:
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if value.lower() in ("yes", "no", "on", "off"):
        cause = f"config.payload: {value} may be text or not; write true or false, or quote it"
        problems.append(Problem(node.place, cause))
    try:
        return msgspec.json.decode(value) if _NUMBER.fullmatch(value) else value
    except msgspec.ValidationError:
        cause = f"config.payload: {value[:60]} is too large for a number; quote it as text"
        problems.append(Problem(node.place, cause))
        return value


def _faults(spec: ScheduleSpec, node: YamlNode) -> Iterator[Problem]:
    config = spec.config
    for name in config.payload.keys() & {*_SET_BY_A_TICK, *(["prompt"] if config.prompt else [])}:
        cause = f"config.payload: each tick sets {name!r} itself; use another name"
        yield Problem(node.at("config", "payload", name), cause)
    if len(msgspec.json.encode([config.payload, config.prompt])) > MAX_PAYLOAD_BYTES:
        cause = "the payload and the prompt are larger than 64 KB; let the agent fetch its data"
        yield Problem(node.at("config", "payload" if config.payload else "prompt"), cause)
    listed = set()
    for index, agent in enumerate(spec.agents):
        if agent in listed:
            yield Problem(node.at("agents", index), f"{agent} is listed twice")
        listed.add(agent)
