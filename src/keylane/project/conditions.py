"""Conditions: one Python expression of comparisons, `and`, `or`, `not` and `in`, over JSON values.

The expression is turned into nested functions once, at load. It is never given to `eval`, and a
path reads keys and list items only, never an attribute.
"""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any

_Evaluate = Callable[[dict[str, Any]], Any]
_Compare = Callable[[Any, Any], Any]

_MAX_LENGTH = 10_000
_MAX_DEPTH = 100
_MAPS = (dict, Mapping)  # dict first: that test is much the quicker
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_NOWHERE = object()
_WORDS = {"true": True, "false": False, "null": None}
_EQUALITY: dict[type, _Compare] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
}
_ORDER: dict[type, _Compare] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class ConditionError(ValueError):
    """A condition is not allowed, or cannot be evaluated. The text quotes no value."""


class Condition:
    """A path that leads nowhere reads as null, and null is neither above nor below anything.

    In a `strict` condition both are errors instead, so that an approval can fail closed.
    `on_read` is told of each path that is read, as it is written, and whether it leads anywhere.
    """

    def __init__(
        self,
        text: str,
        roots: Collection[str] = ("input", "context", "param"),
        *,
        strict: bool = False,
        on_read: Callable[[str, bool], None] | None = None,
    ) -> None:
        self.text = text
        self._roots = roots
        self._strict = strict
        self._on_read = on_read
        self.expression = _parse(text)
        self._evaluate = self._compile(self.expression, 0)

    def __repr__(self) -> str:
        return f"Condition({self.text!r})"

    def holds(self, **roots: Any) -> bool:
        try:
            return bool(self._evaluate(roots))
        except (TypeError, ArithmeticError) as error:
            raise ConditionError(f"cannot evaluate `{self.text}`: {error}") from None

    def _compile(self, node: ast.expr, depth: int) -> _Evaluate:
        if depth > _MAX_DEPTH:
            raise ConditionError(f"the condition is nested more than {_MAX_DEPTH} deep")

        def each(nodes: list[ast.expr]) -> list[_Evaluate]:
            return [self._compile(child, depth + 1) for child in nodes]

        match node:
            case ast.Constant(value=str() | int() | float() | None as value):
                return lambda roots: value
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
                return lambda roots: -number
            case ast.Name(id=word) if word in _WORDS:
                return lambda roots: _WORDS[word]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._path(node)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                parts = each(items)
                return lambda roots: [part(roots) for part in parts]
            case ast.Dict(keys, values) if all(keys):
                pairs = list(zip(each([key for key in keys if key]), each(values), strict=True))
                return lambda roots: {key(roots): value(roots) for key, value in pairs}
            case ast.UnaryOp(ast.Not(), operand):
                [inner] = each([operand])
                return lambda roots: not inner(roots)
            case ast.BoolOp(op, values):
                return _short_circuit(isinstance(op, ast.Or), each(values))
            case ast.Compare(left, ops, comparators):
                sides = each([left, *comparators])
                literal = [isinstance(side, ast.Constant) for side in (left, *comparators)]
                links = [
                    self._comparison(op, sides[at], sides[at + 1], any(literal[at : at + 2]))
                    for at, op in enumerate(ops)
                ]
                return links[0] if len(links) == 1 else _short_circuit(False, links)
        raise _not_allowed(node)

    def _comparison(
        self, op: ast.cmpop, left: _Evaluate, right: _Evaluate, literal: bool
    ) -> _Evaluate:
        lenient = not self._strict
        if equal := _EQUALITY.get(type(op)):
            return lambda roots: equal(*_comparable(left(roots), right(roots)))

        def ordered(roots: dict[str, Any]) -> Any:
            a, b = _comparable(left(roots), right(roots), texts_too=not literal)
            return False if lenient and (a is None or b is None) else _ORDER[type(op)](a, b)

        def member(roots: dict[str, Any]) -> bool:
            item, whole = left(roots), right(roots)
            absent = lenient and (whole is None or (item is None and isinstance(whole, str)))
            return (not absent and _is_among(item, whole)) is isinstance(op, ast.In)

        return ordered if type(op) in _ORDER else member

    def _path(self, node: ast.expr) -> _Evaluate:
        root, steps = split_path(node)
        if root not in self._roots:
            starts = " or ".join(f"`{each}.`" for each in self._roots)
            raise ConditionError(f"unknown name `{root}`: start a path with {starts}, quote text")
        strict, written = self._strict, ast.unparse(node)
        for at in range(len(steps)):
            if steps[at : at + 2] == ["_kafka", "headers"] and steps[at + 3 :]:
                steps[at + 2 :] = [
                    ".".join(map(str, steps[at + 2 :]))
                ]  # a header's name, with dots
        steps.insert(0, root)

        def read(value: Any, nowhere: Any = None) -> Any:
            for step in steps:
                if step in value if isinstance(value, _MAPS) else _is_index(step, value):
                    value = value[step]
                elif strict:
                    raise ConditionError(f"cannot evaluate `{self.text}`: {written} is missing")
                else:
                    return nowhere
            return value

        if (on_read := self._on_read) is None:
            return read

        def read_and_tell(roots: dict[str, Any]) -> Any:
            value = read(roots, _NOWHERE)
            on_read(written, value is not _NOWHERE)
            return None if value is _NOWHERE else value

        return read_and_tell


def _comparable(a: Any, b: Any, texts_too: bool = False) -> tuple[Any, Any]:
    """A decimal is text in a payload, to keep its digits. Beside a number, it is a number."""
    first, second = type(a) is str, type(b) is str
    if first != second or (first and texts_too):
        x, y = _number(a), _number(b)
        if x is not None and y is not None:
            return x, y
    return a, b


def _is_among(item: Any, whole: Any) -> bool:
    if item in whole:
        return True
    if type(whole) is not list or _number(item) is None:
        return False
    return any(a == b for a, b in (_comparable(item, each) for each in whole))


def _number(value: Any) -> Decimal | None:
    if type(value) is float:
        return Decimal(repr(value))  # 19.9 as it was written
    if type(value) is int or (type(value) is str and _DECIMAL.fullmatch(value)):
        return Decimal(value)
    return None


def _is_index(step: str | int, value: Any) -> bool:
    if not isinstance(step, int) or not isinstance(value, list | tuple):
        return False
    return -len(value) <= step < len(value)


def _short_circuit(decisive: bool, parts: list[_Evaluate]) -> _Evaluate:
    """`or` stops at the first true part and `and` at the first false one, with its value."""

    def evaluate(roots: dict[str, Any]) -> Any:
        for part in parts:
            value = part(roots)
            if bool(value) is decisive:
                break
        return value

    return evaluate


def split_path(node: ast.expr) -> tuple[str, list[str | int]]:
    steps: list[str | int] = []
    while not isinstance(node, ast.Name):
        match node:
            case ast.Attribute(node, step):
                steps.append(step)
            case ast.Subscript(node, ast.Constant(value=str() | int() as key)):
                steps.append(key)
            case ast.Subscript(node, ast.UnaryOp(ast.USub(), ast.Constant(value=int() as back))):
                steps.append(-back)
            case _:
                raise _not_allowed(node)
        if len(steps) > _MAX_DEPTH:
            raise ConditionError(f"a path has more than {_MAX_DEPTH} steps")
    return node.id, steps[::-1]


def _parse(text: str) -> ast.expr:
    if len(text) > _MAX_LENGTH:
        raise ConditionError(f"a condition may have {_MAX_LENGTH} characters at most")
    if not text.strip():
        raise ConditionError("the condition is empty")
    try:
        body = ast.parse(f"({text}\n)", mode="eval").body  # in brackets, it may span lines
        if (body.lineno, body.col_offset) == (1, 0):  # it took them for its own, as `a, b` does
            raise SyntaxError
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ConditionError(
            f"`{text}` is not one expression: compare with ==, join with `and` and `or`, use "
            "plain spaces and quotes, and write a key that is not a plain word as input['from']"
        ) from None
    return body


def _not_allowed(node: ast.expr) -> ConditionError:
    what = {ast.Call: "a call", ast.BinOp: "arithmetic, or a key with a hyphen outside ['...'],"}
    return ConditionError(
        f"{what.get(type(node), 'this syntax')} is not allowed in a condition: "
        "use paths, values, comparisons, `and`, `or`, `not` and `in`"
    )
