"""What is wrong with an agent's `state`, and which of its tools may change that."""

import ast
import inspect
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from keylane.project import wrappers
from keylane.project.documents import YamlNode
from keylane.project.model import Agent
from keylane.project.problems import Problem
from keylane.project.sources import CODE_FOLDERS
from keylane.project.tools import Function, Tool

# Methods that change nothing. Any other, of the state or a part of it, is taken to.
_READING = frozenset(
    name for kind in (str, tuple, frozenset, Decimal, datetime) for name in dir(kind)
) | {"get", "items", "keys", "values", "model_dump", "model_dump_json", "get_secret_value"}
_PASSING = ("list", "dict", "tuple", "sorted", "reversed", "enumerate", "zip", "next", "min", "max")


def state_problems(agent: Agent, node: YamlNode) -> Iterator[Problem]:
    spec = agent.spec
    if spec.state and not spec.concurrency:
        yield Problem(
            node.at("state") if node.at("state").file == node.place.file else node.at("name"),
            f"state belongs to a key, and {spec.name} has none; add `concurrency: {{key: ...}}`, "
            "or say `state: false`. A sequence's member needs neither to use the sequence's state",
        )
    for index, member in enumerate(agent.members):
        if member.spec.state and not spec.state:
            yield Problem(
                node.at("agents", index),
                f"{member.name} has state, but as a member it runs in the lane of {spec.name}, and "
                f"uses that one's; give {spec.name} `state: true` and a concurrency key",
            )


def state_warnings(agent: Agent) -> Iterator[tuple[Tool, str]]:
    tools = (tool for each in agent.with_members() for tool in each.callable_tools)
    for tool in tools if agent.spec.state else ():
        if tool.declaration.reconcile and may_change_state(tool) and not reconciles_state(tool):
            yield (
                tool,
                f"{tool.name} may change the state, so a call that is cut off waits for an "
                "operator; make the same change in its reconcile function, or return the value",
            )


def may_change_state(tool: Tool) -> bool:
    """As far as its source tells. A yes is the safe answer."""
    is_own = tool.takes_context and (tool.context_fields[1] or _mentions_state(tool.function))
    return is_own and _may_change(tool.function)


def reconciles_state(tool: Tool) -> bool:
    """Whether its `reconcile` sees to the state, so that no change there means that none is due."""
    reconcile = tool.declaration.reconcile
    return bool(reconcile and _mentions_state(reconcile) and may_change_state(Tool.of(reconcile)))


def _source(function: Function) -> Function:
    source: Function = inspect.unwrap(wrappers.described_by(wrappers.without_presets(function)))
    return source


def _mentions_state(function: Function) -> bool:
    node = wrappers.syntax_of(_source(function))
    return not node or any(getattr(each, "value", None) == "state" for each in ast.walk(node))


def _may_change(function: Function) -> bool:
    source = _source(function)
    if not (tree := wrappers.syntax_of(source)):
        return True
    nodes, holders = [*ast.walk(tree)], set[str]()

    def is_state(node: Any) -> bool:
        """Whether the expression may be the state, or a part of it."""
        match node:
            case ast.Name(id=name):
                return name in holders or name == "context"
            case ast.Subscript(ast.Name("context"), ast.Constant(key)) | ast.Call(
                ast.Attribute(ast.Name("context")), [ast.Constant(key), *_]
            ):
                return key == "state"
            case ast.Subscript(value=whole) | ast.Call(func=ast.Attribute(value=whole)):
                return is_state(whole)
            case ast.Call(func=called) if getattr(called, "id", None) not in _PASSING:
                return False
            case ast.JoinedStr() | ast.Compare():
                return False
        return any(map(is_state, ast.iter_child_nodes(node)))

    for _ in range(3):  # a name may be given its value further down, in a loop
        for node in nodes:
            if is_state(getattr(node, "iter", None) or _assigned(node) or ast.Pass()):
                targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
                names = (each for target in targets for each in ast.walk(target))
                stored = (it for it in names if isinstance(it, ast.Name))
                holders.update(it.id for it in stored if isinstance(it.ctx, ast.Store))

    def changes(node: ast.AST) -> bool:
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store()):
                return is_state(node)
            case ast.AugAssign(target=target):
                return is_state(target)
            case ast.Call(ast.Attribute(attr=method)) if is_state(node):
                return method not in _READING and not _sets_other_fields(node)
            case ast.Call(called, args, keywords):
                given = [it for it in (*args, *(each.value for each in keywords)) if is_state(it)]
                return bool(given) and (any(map(_is_whole, given)) or _is_helper(called, source))
        return False

    return any(map(changes, nodes))


def _assigned(node: ast.AST) -> ast.AST | None:
    return node.value if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) else None


def _sets_other_fields(call: ast.Call) -> bool:
    return ast.unparse(call.func) == "context.update" and "state" not in ast.unparse(call)


def _is_whole(node: ast.AST) -> bool:
    return ast.unparse(node) in ("context", "context['state']", "context.get('state')", "state")


def _is_helper(called: ast.AST, function: Function) -> bool:
    """Whether it is the project's own code, which may change what it is given."""
    found = getattr(function, "__globals__", {}).get(ast.unparse(called).partition(".")[0])
    module = found.__name__ if inspect.ismodule(found) else getattr(found, "__module__", None)
    is_code = inspect.isroutine(found) or inspect.ismodule(found)
    return is_code and str(module).partition(".")[0] in CODE_FOLDERS
