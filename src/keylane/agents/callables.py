"""What `run.call` was given, as a tool, its arguments, and the object that it belongs to."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from keylane.agents.owners import owners_of, state_of
from keylane.errors import StepFailed
from keylane.journal.exact import private_in
from keylane.journal.requests import Request
from keylane.journal.values import Packed, encode
from keylane.project.tools import Tool, declaration_of


class Invocation(NamedTuple):
    tool: Tool
    request: Request
    typed: bool = False  # a workflow's: its values keep their types. Any other's are JSON
    placed: int = 0  # how many of its arguments were given by position
    live: dict[str, Any] = {}  # noqa: RUF012 - a partial's clients, which cross no step
    opaque: bool = False  # it may call anything, so no approval rule can be ruled out
    approved: bool = False  # by the decision that started its run, and past its `before` hook
    passed_on: bool = False  # it is a tool agent's, and its payload comes from another agent

    @classmethod
    def of_json(cls, tool: Tool, arguments: bytes) -> "Invocation":
        request = Request(tool.name, Packed(arguments))
        if tool.former_name != tool.name:
            request.former = lambda: (tool.former_name, arguments)
        return cls(tool, request)

    def with_arguments(self, arguments: dict[str, Any]) -> "Invocation":
        if not self.typed:
            changed = self.of_json(self.tool, encode(arguments, "the arguments"))
            return self._replace(request=changed.request)
        request = Request.of(self.tool.name, arguments)
        request.owners, request.former = self.request.owners, self.request.former
        return self._replace(request=request)


def invocation(
    given: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Invocation:
    """Raises `TypeError` as a plain call would, or `StepFailed` if an argument cannot cross."""
    if type(given) is FunctionType and (tool := Tool.of(given)).is_ordinary:
        request = Request.of(tool.name, _by_name(tool, args, kwargs))
        if request.packed.tree:
            request.owners = owners_of(tool, private_in(request.packed.tree))
        return Invocation(tool, request, True, len(args))
    function, presets, placed, named = given, [], args, kwargs
    while isinstance(function, functools.partial) and not _is_listed(function):
        presets += [*function.args, *function.keywords.values()]
        placed, named = (*function.args, *placed), function.keywords | named
        function = function.func
    if presets and placed and placed[0] is presets[0]:  # as in `partial(Shop.publish, shop)`
        method = getattr(placed[0], getattr(function, "__name__", ""), None)
        if inspect.ismethod(method) and method.__func__ is function:
            function, placed = method, placed[1:]
    tool = Tool.of(function)
    if function is not given and (declared := declaration_of(given)):
        tool = tool if declared == tool.declaration else tool.declared(declared)
    arguments = _by_name(tool, placed, named)
    live = {
        name: arguments.pop(name)
        for name, value in (list(arguments.items()) if presets else ())
        if any(value is each for each in presets) and state_of(value) is None
    }
    request = Request.of(tool.name, arguments)
    request.owners = owners_of(tool, [*live.values(), *private_in(request.packed.tree)])
    if function is not given or tool.former_name != tool.name:
        request.former = functools.cache(lambda: _as_formerly(given, args, kwargs))
    is_lambda = getattr(function, "__name__", None) == "<lambda>"
    opaque = tool.is_anonymous or is_lambda or any(map(callable, live.values()))
    return Invocation(tool, request, True, len(placed), live, opaque)


def _by_name(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return tool.by_name(args, kwargs)
    except TypeError as error:  # before a doomed attempt is stored
        raise TypeError(f"run.call({tool.name}): {error}") from None


@functools.lru_cache(maxsize=1024)
def _is_listed(partial: Callable[..., Any]) -> bool:
    """One with a name in `tools/` is a tool of its own, and its presets stay out of the record."""
    tool = Tool.of(partial)
    return tool.is_assigned and tool.name == tool.former_name


def _as_formerly(
    given: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> tuple[str, bytes]:
    tool, arguments = Tool.of(given), b"null"
    with suppress(StepFailed):
        arguments = encode(dict(zip(tool.argument_names, args, strict=False), **kwargs), "it")
    return tool.former_name, arguments
