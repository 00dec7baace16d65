"""The OpenAPI document as a person reads it: each route's fields, asked and answered."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from keylane.web.formats import as_json

Schema = dict[str, Any]


class Field(NamedTuple):
    name: str  # a path, such as `items[].run_id`
    kind: str
    description: str


class Route(NamedTuple):
    name: str
    tag: str
    method: str
    path: str
    description: str
    asked: list[Field]
    answers: dict[str, list[Field]]  # by status


def routes_of(document: Schema) -> list[Route]:
    schemas = _Schemas(document["components"]["schemas"])
    return [
        Route(
            route["operationId"],
            route["tags"][0],
            method.upper(),
            path,
            route["description"].replace("`", ""),
            list(schemas.asked(route)),
            {
                status: schemas.answered(response)
                for status, response in sorted(route["responses"].items())
                if status.startswith("2")
            },
        )
        for path, methods in document["paths"].items()
        for method, route in methods.items()
    ]


class _Schemas:
    def __init__(self, named: Schema) -> None:
        self._named = named

    def asked(self, route: Schema) -> Iterator[Field]:
        for each in route.get("parameters", ()):
            field = self._field(each["name"], each["schema"], each["required"])
            yield field._replace(kind=f"in the {each['in']}: {field.kind}")
        if body := route.get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            for field in self._members(schema, asking=True):
                yield field._replace(kind=f"in the body: {field.kind}")
            if not schema:
                yield Field("the body", "any JSON", body["description"])

    def answered(self, response: Schema) -> list[Field]:
        if not (content := response.get("content", {}).get("application/json")):
            return [Field("the body", "bytes", response["description"])]
        return list(self._members(content["schema"]))

    def _members(
        self, schema: Schema, path: str = "", asking: bool = False, within: tuple[int, ...] = ()
    ) -> Iterator[Field]:
        for shape in self._shapes(schema):
            if id(shape) in within:
                continue
            inner = (*within, id(shape))
            if isinstance(items := shape.get("items"), dict):
                yield from self._members(items, f"{path}[]", asking, inner)
            for name, member in self._properties(shape).items():
                full = f"{path}.{name}".lstrip(".")
                yield self._field(full, member, asking and name in shape.get("required", ()))
                yield from self._members(member, full, asking, inner)

    def _properties(self, shape: Schema) -> Schema:
        """Of a mapping too: its possible keys, or `*` for any."""
        if not isinstance(values := shape.get("additionalProperties"), dict) or not values:
            return dict(shape.get("properties", {}))
        return dict.fromkeys(shape.get("propertyNames", {}).get("enum", "*"), values)

    def _field(self, name: str, schema: Schema, required: bool) -> Field:
        kind = self._kind(schema) + (", required" if required else "")
        if schema.get("default") not in (None, [], {}, ""):
            kind += f", {as_json(schema['default'], 0)} by default"
        return Field(name, kind, schema.get("description", "").replace("`", ""))

    def _kind(self, schema: Schema) -> str:
        kinds: list[str] = []
        for shape in self._shapes(schema):
            if "enum" in shape:
                kinds += [as_json(value) for value in shape["enum"]]
            elif shape.get("type") == "array" and isinstance(shape.get("items"), dict):
                kinds.append(f"list of {self._kind(shape['items'])}")
            else:
                kinds.append(shape.get("format") or shape.get("type", "any JSON"))
        return " or ".join(dict.fromkeys(kinds))

    def _shapes(self, schema: Schema) -> Iterator[Schema]:
        """The forms that a value may take."""
        if reference := schema.get("$ref"):
            yield from self._shapes(self._named[reference.rpartition("/")[2]])
        elif "anyOf" in schema:
            for each in schema["anyOf"]:
                yield from self._shapes(each)
        else:
            yield schema
