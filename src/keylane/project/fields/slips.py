"""Warnings for conditions that are good Python, and do not mean what they seem to say."""

import ast
from collections.abc import Iterator

from keylane.messages.events import Origin
from keylane.project.annotations import ORIGIN
from keylane.project.conditions import Condition, ConditionError, split_path
from keylane.project.problems import suggestion

_ORIGIN_FIELDS = (*Origin.__struct_fields__, "headers")


def unknown_origin_field(field: str, harm: str) -> str | None:
    if not field or field in _ORIGIN_FIELDS:
        return None
    return f"{ORIGIN} has no field {field!r}, so {harm}{suggestion(field, _ORIGIN_FIELDS)}"


def slips_in(text: str) -> Iterator[str]:
    expression = Condition(text).expression
    nodes = list(ast.walk(expression))
    comparisons = [node for node in nodes if isinstance(node, ast.Compare)]
    sides = {side for each in comparisons for side in (each.left, *each.comparators)}
    for node in nodes:
        match node:
            case ast.BoolOp(values=parts):
                # In `(input.total or 0) > 5`, the last part is a default.
                if value := next(filter(_is_value, parts[:-1] if node in sides else parts), None):
                    yield (
                        f"{ast.unparse(value)} is compared with nothing, so it counts the same "
                        "whatever the event; for one of several values, write `path in ['a', 'b']`"
                    )
            case ast.Compare(ops=[*_, ast.In() | ast.NotIn()], comparators=[*_, last]):
                in_brackets = _end(last) != _end(node)
                if in_brackets and isinstance(last, ast.Constant):
                    value_text = ast.unparse(last)
                    yield (
                        f"({value_text}) is no list, so `in` does not test for that one value; "
                        f"write [{value_text}]"
                    )
            case ast.Attribute() | ast.Subscript():
                root, steps = split_path(node)
                if root == "input" and steps[:-1] == [ORIGIN]:
                    yield from filter(None, [unknown_origin_field(str(steps[1]), "it is null")])


def holds_by_default(text: str) -> bool:
    """Whether it holds with all of its fields missing, and does not ask about null."""
    condition = Condition(text)
    words = {ast.unparse(it) for it in ast.walk(condition.expression) if isinstance(it, ast.expr)}
    if words & {"null", "None"} or not words & {"input", "context"}:
        return False
    try:
        return condition.holds(input={}, context={})
    except ConditionError:
        return False


def _is_value(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) in (str, int, float)
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)


def _end(node: ast.expr) -> tuple[int | None, int | None]:
    return node.end_lineno, node.end_col_offset
