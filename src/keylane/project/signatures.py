"""Finds at load that a function cannot be called the way the runtime will call it."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from keylane.project.problems import LoadError
from keylane.project.tools import Function, Tool


def _accepts(function: Function, *positional: str, by_name: tuple[str, ...] = ()) -> bool:
    try:
        Tool.of(function).signature.bind(*positional, **dict.fromkeys(by_name))
    except TypeError:
        return False
    return True


def check_positional(function: Function, role: str, *parameters: str) -> None:
    if not _accepts(function, *parameters):
        raise _signature_error(function, f"{role} must take ({', '.join(parameters)})")


def with_context(function: Function, role: str, *parameters: str) -> Function:
    """A function of `parameters` and then the context, from one that may leave the context out."""
    if not callable(function):
        raise LoadError(f"{role} must be a function")
    if _accepts(function, *parameters, "context"):
        return function
    by_name = _accepts(function, *parameters, by_name=("context",))
    if not by_name and (Tool.of(function).takes_context or not _accepts(function, *parameters)):
        raise _signature_error(function, f"{role} must take ({', '.join(parameters)}, context)")

    def call(*arguments: Any) -> Any:
        return function(*arguments[:-1], **({"context": arguments[-1]} if by_name else {}))

    async def call_async(*arguments: Any) -> Any:
        return await call(*arguments)

    adapted: Function = call_async if inspect.iscoroutinefunction(function) else call
    functools.update_wrapper(adapted, function)
    del vars(adapted)["__wrapped__"]  # or it would report the old signature
    return adapted


def takes_text(function: Function) -> bool:
    """Whether its first parameter is annotated `str`."""
    parameters = [*Tool.of(function).signature.parameters.values()]
    return any(each.annotation in (str, "str") for each in parameters[:1])


def check_workflow(function: Function) -> None:
    if not any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
        raise _signature_error(function, "a workflow must be `async def f(run, payload)`")
    check_positional(function, "a workflow", "run", "payload")


def check_agent_function(tool: Tool) -> None:
    if not _accepts(tool.function, by_name=("payload",) + ("context",) * tool.takes_context):
        raise _signature_error(tool.function, "a tool agent's function is called with payload=")


def check_keywords(tool: Tool, role: str, offered: Sequence[str]) -> None:
    """It may leave out any of the `offered` arguments, but cannot need another."""
    kinds = {name: each.kind for name, each in tool.signature.parameters.items()}
    taken = tuple(name for name in (*offered, "context") if name in kinds)
    taken = tuple(name for name in taken if kinds[name] != inspect.Parameter.VAR_POSITIONAL)
    if not _accepts(tool.function, by_name=taken):
        raise _signature_error(tool.function, f"{role} may take {', '.join([*offered, 'context'])}")


def check_tool(tool: Tool, *, by_name: bool = True) -> None:
    """A workflow gives its arguments as it likes. Any other caller gives them `by_name`."""
    function, declaration = tool.function, tool.declaration
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise _signature_error(function, "a tool must return its result, not yield it")
    parameters = tool.signature.parameters.values()
    if by_name and any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        raise _signature_error(function, "a tool is given its arguments by name, so remove the `/`")
    if declaration.verify is not None:
        role = f"the verify function of {tool.name}"
        check_positional(declaration.verify, role, "result", "context")
    if declaration.reconcile is not None and not tool.takes_any:
        role = f"the reconcile function of {tool.name}"
        check_keywords(Tool.of(declaration.reconcile), role, [*tool.argument_names, *tool.preset])


def _signature_error(function: Function, expected: str) -> LoadError:
    tool = Tool.of(function)
    found = f"{tool.short_name}({', '.join(tool.signature.parameters)})"
    return LoadError(f"{expected}; found {found}", function=function)
