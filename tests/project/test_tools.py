import dataclasses
import datetime
import socket
import subprocess
import sys
from typing import Literal, TypedDict

import pytest
from pydantic import BaseModel, Field

from keylane.errors import ArgumentError
from keylane.project.tools import Tool, tool


class Address(BaseModel):
    city: str


@dataclasses.dataclass
class Box:
    kilos: float


def ship(
    to: Address,
    day: datetime.date,
    context: dict,
    boxes: list[Box] = (),
    speed: Literal["slow", "fast"] = "slow",
    note: str = None,  # noqa: RUF013
    tries: int = Field(2, gt=0),
):
    """Ship a parcel.

    Args:
        day: When it leaves.
    """


@pytest.mark.parametrize(
    ("options", "safety"),
    [
        ({}, "undeclared"),
        ({"verify": print, "timeout": 0.5, "settle": 0}, "undeclared"),
        ({"read_only": True}, "read_only"),
        ({"idempotent": True}, "idempotent"),
        ({"reconcile": print}, "reconcile"),
    ],
)
def test_a_declared_function_stays_callable(options, safety):
    double = tool(**options)(lambda n: 2 * n)
    assert double(2) == 4
    assert Tool.of(double).declaration.safety == safety
    assert Tool.of(double) is Tool.of(double)


def test_bare_decorator_and_methods():
    assert Tool.of(tool(lambda: 1)).declaration.safety == "undeclared"
    get = tool(read_only=True)({"a": 1}.get)
    assert (get("a"), Tool.of(get).declaration.safety) == (1, "read_only")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"readonly": True}, "did you mean 'read_only'"),
        ({"read_only": True, "idempotent": True}, "only one"),
        ({"idempotent": True, "reconcile": print}, "only one"),
        ({"read_only": True, "settle": 3}, "no effect to settle"),
        ({"idempotent": "no"}, "True or False"),
        ({"reconcile": "find"}, "must be a function"),
        ({"timeout": 0}, "above 0"),
        ({"settle": float("nan")}, "seconds"),
    ],
)
def test_wrong_declarations(options, cause):
    with pytest.raises(TypeError, match=cause):
        tool(**options)


def test_schema_comes_from_signature_and_docstring():
    described = Tool.of(ship)
    properties = described.parameters.schema["properties"]
    assert (described.parameters.description, described.takes_context) == ("Ship a parcel.", True)
    assert list(properties) == ["to", "day", "boxes", "speed", "note", "tries"]
    assert described.parameters.schema["required"] == ["to", "day"]
    assert properties["day"] == {
        "type": "string",
        "format": "date",
        "description": "When it leaves.",
    }
    assert properties["speed"]["default"] == "slow"


def test_bind_converts():
    given = {"to": {"city": "Oslo"}, "day": "2026-01-02", "boxes": [{"kilos": 2}], "note": None}
    assert Tool.of(ship).bind(given) == {
        "to": Address(city="Oslo"),
        "day": datetime.date(2026, 1, 2),
        "boxes": [Box(2.0)],
        "note": None,
        "tries": 2,
    }


def test_bind_names_every_fault():
    with pytest.raises(ArgumentError) as error:
        Tool.of(ship).bind({"to": {}, "day": "soon", "colour": "red"})
    for part in ("to.city: Field required", "day: ", "colour: ", "Its arguments are: to, day"):
        assert part in str(error.value)


def test_typed_dicts_are_checked_on_every_python():
    class Named(TypedDict):
        sku: str

    class Line(Named, total=False):
        count: int

    def order(lines: list[Line] | None): ...

    lines = [{"sku": "a", "count": "2"}, {"sku": "b"}]
    assert Tool.of(order).bind({"lines": lines}) == {"lines": [{"sku": "a", "count": 2}, lines[1]]}
    assert Tool.of(order).parameters.schema["$defs"]["Line"]["required"] == ["sku"]


def test_a_caller_cannot_supply_the_context():
    with pytest.raises(ArgumentError, match="context"):
        Tool.of(lambda context, **rest: None).bind({"context": {}})


def test_odd_annotations_and_names_are_tolerated():
    def odd(a: "Missing", b: socket.socket, c: 5, _d: "int", json, *rest, e=print, **more): ...  # noqa: F821

    given = {"a": 1, "b": 2, "c": 3, "_d": "4", "json": "\0\ud800", "z": 6}
    assert Tool.of(odd).bind(given) == given | {"_d": 4}
    assert list(Tool.of(odd).parameters.schema["properties"]) == ["a", "b", "c", "_d", "json", "e"]


def digest(source):
    namespace = {}
    exec(source, namespace)
    return Tool.of(namespace["f"]).parameters.digest


@pytest.mark.parametrize(
    ("source", "same"),
    [
        ("def f(title: str, n: int = 1):\n 'Words.\\n\\n:param n: more'\n return 5", True),
        ("async def f(title: 'str', context, *, n: int = 2) -> int: ...", True),
        ("def f(name: str, n: int = 1): ...", False),
        ("def f(title: int, n: int = 1): ...", False),
        ("def f(title: str, n: int): ...", False),
        ("def f(title: str, n: int = 1, m=2): ...", False),
    ],
)
def test_signature_digest(source, same):
    assert (digest(source) == digest("def f(title: str, n: int = 1): ...")) is same


def test_importing_it_loads_no_heavy_library():
    code = "import sys, keylane.project.tools; print({'pydantic', 'yaml'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
