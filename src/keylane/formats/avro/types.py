"""An Avro schema as a graph of types, with its names and references resolved."""

import json
from dataclasses import dataclass, field
from typing import Any

from keylane.formats.registry import Fetched

PRIMITIVES = frozenset(("null", "boolean", "int", "long", "float", "double", "bytes", "string"))


@dataclass(eq=False, repr=False)
class Type:
    """`props` is its object in the schema. `parts` are a union's branches, or the one item type."""

    kind: str
    props: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    fields: dict[str, "Type"] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    parts: list["Type"] = field(default_factory=list)

    @property
    def is_choice(self) -> bool:
        """Whether it is a union of several types besides null."""
        return self.kind == "union" and sum(each.kind != "null" for each in self.parts) > 1


def parse(fetched: Fetched) -> Type:
    named: dict[str, Type] = {}
    for text in fetched.references.values():
        _parse(json.loads(text, strict=False), "", named)
    return _parse(json.loads(fetched.text, strict=False), "", named)


def _parse(node: Any, namespace: str, named: dict[str, Type]) -> Type:
    if isinstance(node, list):
        return Type("union", parts=[_parse(each, namespace, named) for each in node])
    props = node if isinstance(node, dict) else {"type": node}
    kind = props["type"]
    if not isinstance(kind, str):
        return _parse(kind, namespace, named)
    if kind in PRIMITIVES:
        return Type(kind, props)
    if kind in ("array", "map"):
        inner = props["items" if kind == "array" else "values"]
        return Type(kind, props, parts=[_parse(inner, namespace, named)])
    if kind not in ("record", "error", "enum", "fixed") or "name" not in props:
        return named.get(_full_name(kind, namespace)) or named[kind]
    name = _full_name(props["name"], props.get("namespace", namespace))
    made = named[name] = Type("record" if kind == "error" else kind, props, name)
    for each in props["fields"] if made.kind == "record" else ():
        made.fields[each["name"]] = _parse(each["type"], name.rpartition(".")[0], named)
        if "default" in each:
            made.defaults[each["name"]] = each["default"]
    return made


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name.removeprefix(".")


class Bare:
    """Makes a schema for the same bytes, of which the library interprets nothing.

    It has no logical types. Each branch of a choice is a record of one field, named by `label`.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[Type, int | None], str] = {}

    def name(self, of: Type, branch: int | None = None) -> str:
        """What the library calls a type, or one branch of a choice."""
        if branch is None and not of.name:
            return of.kind
        return self._names.setdefault((of, branch), f"T{len(self._names)}")

    def schema(self, of: Type) -> Any:
        if (of, None) in self._names:
            return self.name(of)
        match of.kind:
            case "union":
                return [self._branch(of, index) for index in range(len(of.parts))]
            case "array":
                return {"type": "array", "items": self.schema(of.parts[0])}
            case "map":
                return {"type": "map", "values": self.schema(of.parts[0])}
            case "enum":
                return {"type": "enum", "name": self.name(of), "symbols": of.props["symbols"]}
            case "fixed":
                return {"type": "fixed", "name": self.name(of), "size": of.props["size"]}
            case "record":
                name = self.name(of)
                return record(name, {key: self.schema(each) for key, each in of.fields.items()})
        return of.kind

    def _branch(self, union: Type, index: int) -> Any:
        part = union.parts[index]
        if part.kind == "null" or not union.is_choice:
            return self.schema(part)
        return record(self.name(union, index), {label(index): self.schema(part)})


def label(branch: int) -> str:
    return f"b{branch}"


def record(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    listed = [{"name": key, "type": each} for key, each in fields.items()]
    return {"type": "record", "name": name, "fields": listed}
