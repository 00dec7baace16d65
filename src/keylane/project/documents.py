"""Reads the project's YAML files, into values that keep their file and line, and its schemas.

Every YAML scalar but null stays text, and the field that it is given to converts it. So
`version: 1.10`, `name: no` and `topic: 007` mean what they say.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from keylane.project.problems import LoadError, Place, suggestion
from keylane.project.sources import MAX_FILE_BYTES

_MAX_DEPTH = 50
_NULLS = {"", "~", "null", "Null", "NULL"}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}
_BARE_SCHEDULE = re.compile(rb"schedule: +([*@](?:[^\s,}]|,\S| (?!#))*)")
_APPENDED_BY_NAME = {("mcp_servers",), ("guardrails", "input"), ("guardrails", "output")}
_APPENDED = {("tools",), ("discoverable_tools",), ("approval", "tools"), *_APPENDED_BY_NAME}


@dataclass(frozen=True, slots=True)
class YamlNode:
    value: "dict[str, YamlNode] | list[YamlNode] | str | None"
    place: Place  # of its key, if it has one
    is_bare: bool = False  # a scalar with no quotes and no tag

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def at(self, *path: str | int) -> Place:
        """The place of the value at `path`, or of the nearest one around it."""
        node = self
        for step in path:
            match node.value, step:
                case dict(entries), str(key) if key in entries:
                    node = entries[key]
                case list(items), int(index):
                    node = items[index]
                case _:
                    break
        return node.place


def overlay(base: YamlNode, over: YamlNode, path: Sequence[str] = ()) -> YamlNode:
    """`over` on top of `base`: maps merge deeply, some lists append, and the rest is replaced."""
    if isinstance(base.value, dict) and isinstance(over.value, dict):
        entries = dict(base.value)
        for key, node in over.value.items():
            entries[key] = overlay(entries[key], node, (*path, key)) if key in entries else node
        return YamlNode(entries, over.place)
    if tuple(path) in _APPENDED and isinstance(base.value, list):
        if isinstance(over.value, list | None):
            added = over.value or []
            named = tuple(path) in _APPENDED_BY_NAME
            replaced = {_name(each) for each in added if named} - {None}
            kept = [each for each in base.value if _name(each) not in replaced]
            return YamlNode(kept + added, over.place)
    elif isinstance(base.value, dict) and str(over.value).lower() in ("true", "yes", "on"):
        return base if tuple(path) == ("session",) else over  # on, and still with its key
    return over


def _name(entry: YamlNode) -> str | None:
    name = entry.value.get("name") if isinstance(entry.value, dict) else None
    return name.value if name and isinstance(name.value, str) else None


def read_document(file: str, content: bytes) -> YamlNode:
    """The file's map of fields, or `LoadError`."""
    _check_size(file, content)
    try:
        root = _Reader(file, yaml.parse(content, Loader=yaml.CBaseLoader)).document()
    except yaml.MarkedYAMLError as error:
        raise _malformed(file, content, error) from None
    except yaml.reader.ReaderError as error:
        place = Place(file, content.count(b"\n", 0, error.position) + 1)
        raise LoadError(f"{error.reason}; save the file as UTF-8 text", place) from None
    if root.value is None:
        return YamlNode({}, root.place)
    if not isinstance(root.value, dict):
        raise LoadError("expected fields, as `name: value` lines", root.place)
    return root


def _check_size(file: str, content: bytes) -> None:
    if len(content) > MAX_FILE_BYTES:
        raise LoadError("the file is larger than 1 MB", Place(file))


def _malformed(file: str, content: bytes, error: yaml.MarkedYAMLError) -> LoadError:
    lines = content.splitlines() or [b""]
    line = error.problem_mark.line if error.problem_mark else 0
    if error.context_mark and ("simple key" in str(error.context) or line >= len(lines)):
        line = error.context_mark.line  # where the unfinished thing began
    line = min(line, len(lines) - 1)
    cause = f"not valid YAML: {error.problem} {error.context or ''}".rstrip()
    if b"\t" in lines[line].removesuffix(lines[line].lstrip()):
        cause = "this line is indented with a tab; YAML needs spaces"
    elif lines[line].startswith(b"```"):
        cause = "this line is a Markdown fence, not YAML; remove it"
    elif any("\N{NO-BREAK SPACE}".encode() in each for each in lines[max(line - 1, 0) : line + 1]):
        cause += "; this line or the one above has a no-break space where YAML needs a plain one"
    elif bare := _BARE_SCHEDULE.search(lines[line]):
        schedule = bare[1].decode(errors="replace").strip()[:100]
        cause = f'YAML needs quotes around text that starts with {schedule[0]}: "{schedule}"'
    elif "mapping values" in cause:
        cause += "; check the indentation, and put quotes around text that holds ': '"
    return LoadError(cause, Place(file, line + 1))


class _Reader:
    """Builds nodes from parser events, and counts what each alias stands for as it goes."""

    def __init__(self, file: str, events: Iterator[Any]) -> None:
        self._file = file
        self._events = events
        self._size = 0
        self._deepest = 0  # reached inside the node that is being read
        self._anchors: dict[str, tuple[YamlNode, int, int]] = {}  # with its size and height

    def document(self) -> YamlNode:
        nodes = (
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        )
        filled = (node for node in nodes if node.value is not None)
        first = next(filled, YamlNode(None, Place(self._file)))
        if second := next(filled, None):
            raise LoadError(
                "a second YAML document starts here; give it its own file", second.place
            )
        return first

    def _node(self, event: Any, depth: int) -> YamlNode:
        place = Place(self._file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise LoadError(f"*{event.anchor} names no earlier anchor; quote it as text", place)
            node, size, height = self._anchors[event.anchor]
            self._grow(size, depth + height, place)
            return replace(node, place=place)
        if event.tag is not None and event.tag not in _TAGS:
            raise LoadError(f"the YAML tag {event.tag} is not allowed; quote it as text", place)
        size_before, deepest_before, self._deepest = self._size, self._deepest, depth
        self._grow(1, depth, place)
        node = YamlNode(self._value(event, depth, place), place, _is_bare(event))
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - size_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _grow(self, size: int, depth: int, place: Place) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if self._size > MAX_FILE_BYTES:
            raise LoadError("the file is larger than 1 MB once its aliases are expanded", place)
        if depth > _MAX_DEPTH:
            raise LoadError(f"the file is nested more than {_MAX_DEPTH} deep", place)

    def _value(self, event: Any, depth: int, place: Place) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            self._grow(len(event.value.encode()), depth, place)
            return None if _is_bare(event) and event.value in _NULLS else event.value
        children = self._children(depth + 1)
        return list(children) if isinstance(event, yaml.SequenceStartEvent) else _map(children)

    def _children(self, depth: int) -> Iterator[YamlNode]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth)


def _is_bare(event: Any) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style and event.tag is None


def _map(children: Iterator[YamlNode]) -> dict[str, YamlNode]:
    entries: dict[str, YamlNode] = {}
    for key, node in zip(children, children, strict=True):
        if not isinstance(key.value, str):
            raise LoadError(
                "a field's name must be text; quote a value that starts with {", key.place
            )
        if key.value in entries:
            first = entries[key.value].place.line
            raise LoadError(f"{key.value!r} is given twice, first on line {first}", key.place)
        entries[key.value] = replace(node, place=key.place)
    if merge := entries.pop("<<", None):
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise LoadError("`<<` takes a map, or a list of maps", merge.place)
            for name, node in source.value.items():
                entries.setdefault(name, node)
    return entries


def read_output_schema(name: str, sources: dict[str, bytes]) -> dict[str, Any]:
    file = f"schemas/{_schema_name(name)}.json"
    if file not in sources:
        known = [_schema_name(path) for path in sources if path.startswith("schemas/")]
        raise LoadError(f"there is no {file}{suggestion(name, known)}")
    _check_size(file, sources[file])
    try:
        schema = json.loads(sources[file])
        if not isinstance(schema, dict):
            raise LoadError("a schema must be a JSON object", Place(file))
        _check_schema(schema, Place(file))
    except json.JSONDecodeError as error:
        raise LoadError(f"not valid JSON: {error.msg}", Place(file, error.lineno)) from None
    except UnicodeDecodeError:
        raise LoadError("save the file as UTF-8 text", Place(file)) from None
    except RecursionError:
        raise LoadError("the schema is nested too deeply", Place(file)) from None
    return schema


def _schema_name(name: str) -> str:
    return name.removeprefix("schemas/").removesuffix(".json")


def _check_schema(schema: dict[str, Any], place: Place) -> None:
    import jsonschema  # slow to import, and most projects have no schema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise LoadError(
            f"not a JSON Schema: at {error.json_path}, {error.message}", place
        ) from None
