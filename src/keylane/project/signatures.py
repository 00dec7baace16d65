"""Finds at load that a function cannot be called the way the runtime will call it."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from keylane.project.problems import Refused
from keylane.project.tools import Function, Tool

NOTIFY_ARGUMENTS = ("token", "owner", "deadline", "tool", "arguments", "message", "resume_token")


def accepts(function: Function, *positional: str, by_name: tuple[str, ...] = ()) -> bool:
    try:
        Tool.of(function).signature.bind(*positional, **dict.fromkeys(by_name))
    except TypeError:
        return False
    return True


def require(function: Function, role: str, *parameters: str) -> Function:
    """`function`, if it can be called with these positional arguments."""
    if not accepts(function, *parameters):
        raise _wrong(function, f"{role} must take ({', '.join(parameters)})")
    return function


def with_context(function: Function, role: str, *parameters: str) -> Function:
    """A function of `parameters` and then the context, from one that may leave the context out."""
    if not callable(function):
        raise Refused(f"{role} must be a function")
    if accepts(function, *parameters, "context"):
        return function
    by_name = accepts(function, *parameters, by_name=("context",))
    if not by_name and (Tool.of(function).takes_context or not accepts(function, *parameters)):
        raise _wrong(function, f"{role} must take ({', '.join(parameters)}, context)")

    def call(*arguments: Any) -> Any:
        return function(*arguments[:-1], **({"context": arguments[-1]} if by_name else {}))

    async def call_async(*arguments: Any) -> Any:
        return await call(*arguments)

    adapted: Function = call_async if inspect.iscoroutinefunction(function) else call
    functools.update_wrapper(adapted, function)
    del vars(adapted)["__wrapped__"]  # or it would report the old signature
    return adapted


def check_workflow(function: Function) -> None:
    if not any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
        raise _wrong(function, "a workflow must be `async def f(run, payload)`")
    require(function, "a workflow", "run", "payload")


def check_called_with(tool: Tool, role: str, *names: str) -> None:
    if not accepts(tool.function, by_name=names + ("context",) * tool.takes_context):
        raise _wrong(tool.function, f"{role} is called with {', '.join(f'{n}=' for n in names)}")


def check_notify(tool: Tool) -> None:
    _check_offered(tool, "a notify tool", NOTIFY_ARGUMENTS)


def _check_offered(tool: Tool, role: str, offered: Sequence[str]) -> None:
    """It may leave out any argument on offer, but cannot need another."""
    taken = tuple(name for name in (*offered, "context") if name in tool.signature.parameters)
    if not accepts(tool.function, by_name=taken):
        raise _wrong(tool.function, f"{role} may take {', '.join([*offered, 'context'])}")


def check_tool(tool: Tool) -> None:
    function, declaration = tool.function, tool.declaration
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise _wrong(function, "a tool must return its result, not yield it")
    every = tool.signature.parameters.values()
    if any(each.kind is each.POSITIONAL_ONLY for each in every):
        raise _wrong(function, "a tool is given its arguments by name, so remove the `/`")
    if declaration.verify is not None:
        require(declaration.verify, f"the verify function of {tool.name}", "result", "context")
    if declaration.reconcile is not None and all(p.kind is not p.VAR_KEYWORD for p in every):
        named = [name for name in tool.signature.parameters if name != "context"]
        role = f"the reconcile function of {tool.name}"
        _check_offered(Tool.of(declaration.reconcile), role, named)


def _wrong(function: Function, expected: str) -> Refused:
    tool = Tool.of(function)
    found = f"{tool.short_name}({', '.join(tool.signature.parameters)})"
    return Refused(f"{expected}; found {found}", function=function)
