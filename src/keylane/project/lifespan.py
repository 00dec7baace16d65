"""Finds the `lifespan()` of a project's `lifespan.py`, and checks it without calling it."""

import contextlib
import inspect
from typing import Any

from keylane.project.code import LIFESPAN, LifespanFunction, ProjectCode
from keylane.project.problems import LoadError, Place, Problem

_EXPECTED = "`async def lifespan()` with one `yield`, under @asynccontextmanager"
_MADE_BY_SYNC_DECORATOR = contextlib.contextmanager(iter).__code__


def link_lifespan(code: ProjectCode, problems: list[Problem]) -> None:
    if not (file := code.files.get(LIFESPAN)):
        return
    try:
        code.lifespan = _checked(getattr(code.module(LIFESPAN), "lifespan", None))
    except LoadError as error:
        defined = code.place_of(error.function) if error.function else None
        problems.append(error.problem(defined or Place(file)))


def _checked(function: Any) -> LifespanFunction:
    if function is None:
        raise LoadError(f"there is no function 'lifespan'; define {_EXPECTED}")
    if fault := _wrong_kind(function):
        raise LoadError(f"lifespan must be {_EXPECTED}; {fault}", function=function)
    signature = inspect.signature(function)
    try:
        signature.bind()
    except TypeError:
        found = f"lifespan({', '.join(signature.parameters)})"
        cause = f"lifespan must take no arguments; found {found}"
        raise LoadError(cause, function=function) from None

    def manager() -> Any:
        made = function()
        return contextlib.asynccontextmanager(lambda: made)() if inspect.isasyncgen(made) else made

    return manager


def _wrong_kind(function: Any) -> str | None:
    if not callable(function) or isinstance(function, contextlib.AbstractAsyncContextManager):
        return f"found a value of type {type(function).__name__}"
    if inspect.isclass(function) and issubclass(function, contextlib.AbstractAsyncContextManager):
        return None
    inner = inspect.unwrap(function)
    if inspect.iscoroutinefunction(inner):
        return "this one has no `yield`"
    if not inspect.isasyncgenfunction(inner):
        return "this one is not async"
    if getattr(function, "__code__", None) is _MADE_BY_SYNC_DECORATOR:
        return "this one is under @contextmanager"
    return None
