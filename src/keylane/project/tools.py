"""The `@tool` decorator, and the description of a function that the runtime works from.

`import keylane` loads this module, so what needs pydantic is in `parameters`, imported late.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from keylane.project import names, wrappers
from keylane.project.problems import suggestion
from keylane.rates import Rate, parse_rate

if TYPE_CHECKING:
    from keylane.project.parameters import Parameters

Function = wrappers.Function
# What each allows after a failure is in journal/effects.py. Journals store these names.
Safety = Literal["read_only", "idempotent", "reconcile", "undeclared"]
F = TypeVar("F", bound=Function)

_DECLARATION = "__keylane_declaration__"
# What a model is given for an agent's discoverable tools.
SEARCH_TOOLS, USE_TOOL = "search_tools", "use_tool"


@dataclass(frozen=True)
class Happened:
    """Returned by a `reconcile` function: the destination has the effect, with this result."""

    result: Any = None


@dataclass(frozen=True)
class NotHappened:
    """Returned by a `reconcile` function: the destination does not have the effect."""


@dataclass(frozen=True)
class Declaration:
    """What a tool says about its effect, which decides whether a cut-off call may run again."""

    read_only: bool = False
    idempotent: bool = False
    reconcile: Function | None = None
    verify: Function | None = None
    timeout: float | None = None
    settle: float | None = None
    undoes: tuple[Function, ...] = ()
    rate_limit: str | None = None

    def __post_init__(self) -> None:
        for name in ("read_only", "idempotent"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"@tool: {name} must be True or False")
        for name in ("reconcile", "verify"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"@tool: {name} must be a function, not its name or its result")
        if self.timeout is not None and not (_is_seconds(self.timeout) and self.timeout > 0):
            raise TypeError("@tool: timeout must be a number of seconds above 0")
        if self.settle is not None and not _is_seconds(self.settle):
            raise TypeError("@tool: settle must be a number of seconds, 0 or more")
        if self.read_only + self.idempotent + (self.reconcile is not None) > 1:
            raise TypeError("@tool: declare only one of read_only, idempotent and reconcile")
        if self.read_only and self.settle is not None:
            raise TypeError("@tool: a read_only tool has no effect to settle; remove settle")
        if not all(map(callable, self.undoes)):
            raise TypeError("@tool: undoes must be a function or a list of them, not their names")
        if self.read_only and self.undoes:
            raise TypeError("@tool: a read_only tool changes nothing, so it undoes nothing")
        if self.rate_limit is not None:
            try:
                parse_rate(self.rate_limit)
            except ValueError as error:
                raise TypeError(f"@tool: rate_limit: {error}") from None

    @property
    def safety(self) -> Safety:
        if self.read_only:
            return "read_only"
        if self.idempotent:
            return "idempotent"
        return "undeclared" if self.reconcile is None else "reconcile"


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    read_only: bool = False,
    idempotent: bool = False,
    reconcile: Function | None = None,
    verify: Function | None = None,
    timeout: float | None = None,
    settle: float | None = None,
    undoes: Function | Sequence[Function] = (),
    rate_limit: str | None = None,
) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Declare what may be done when a call to this function is cut off or fails.

    Give one of `read_only`, `idempotent` and `reconcile`. `verify(result, context)` confirms the
    effect, `timeout` limits one call, and `settle` is how long a cut-off call may still be on its
    way. `undoes` names the tool whose effect this one takes back, so that a retry makes that anew.
    `rate_limit`, such as "10/second", holds for its calls by all agents and workers.
    The function itself is unchanged, and can be called directly.
    """
    known = [field.name for field in fields(Declaration)]
    for name in options:
        if name not in known:
            raise TypeError(f"@tool has no option {name!r}{suggestion(name, known)}")
    undoes: Any = options.pop("undoes", None) or ()
    several = isinstance(undoes, list | tuple)
    declaration = Declaration(**options, undoes=tuple(undoes) if several else (undoes,))

    def declare(function: Any) -> Any:
        if not callable(function):
            raise TypeError("@tool takes its options by name, as in @tool(read_only=True)")
        if inspect.ismethod(function) or inspect.isbuiltin(function):  # these take no attributes
            function = functools.update_wrapper(functools.partial(function), function)
        setattr(function, _DECLARATION, declaration)
        return function

    return declare if function is None else declare(function)


def is_declared(function: Function) -> bool:
    """Whether it has `@tool` on it, even a bare one."""
    return hasattr(function, _DECLARATION)


def declaration_of(function: Function) -> Declaration | None:
    """Its own, or else that of the function that it only passes its arguments to."""
    declaration = getattr(_declarer(function), _DECLARATION, None)
    return declaration if isinstance(declaration, Declaration) else None


def _declarer(function: Function) -> Function | None:
    if getattr(function, _DECLARATION, None):
        return function
    is_partial = isinstance(function, functools.partial)
    inner = function.func if is_partial else wrappers.passes_on_to(function)  # type: ignore[attr-defined]
    return _declarer(inner) if inner and inner is not function else None


def _inherits(wrapper: Any) -> bool:
    """Whether `functools.wraps` has given it the declaration of what it wraps."""
    return getattr(wrapper.__wrapped__, _DECLARATION, None) is getattr(wrapper, _DECLARATION)


class Tool:
    """A function as the runtime sees it. Get one with `Tool.of`."""

    in_worker = False  # it is Keylane's own code, so `isolation` does not apply to it

    def __init__(self, function: Function, name: str | None = None) -> None:
        """`name` is for a function that is not the project's."""
        self.function = function
        own, assigned = names.own_name(function), None if name else names.assigned_name(function)
        in_tools = bool(assigned and assigned.startswith("tools."))
        # Stored plans and steps of 0.1.0 have this name, which was not always one function's alone.
        self.former_name = (assigned if assigned and in_tools else own).removeprefix("tools.")
        self.name = (assigned or own).removeprefix("tools.")
        self.is_assigned = bool(assigned)  # to a name in the project, other than its own
        # A function at the top level of a module, under its own name.
        self.is_ordinary = names.is_found(function) and not getattr(function, "__closure__", None)
        self.short_name = self.name.rpartition(".")[2]  # what a model calls it
        if name:
            self.name = self.former_name = self.short_name = name
        self.declaration = declaration_of(function) or Declaration()
        self._described = wrappers.described_by(function)
        try:
            self.signature = wrappers.signature_of(self._described)
        except ValueError:  # some built-in functions do not tell
            self.signature = inspect.signature(lambda *args, **arguments: None)
        parameters = self.signature.parameters
        self.takes_context = "context" in parameters
        self.argument_names = [name for name in parameters if name != "context"]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        every = parameters.values()
        self._positional = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._leading = [name for name in self._positional if name != "context"]
        self._rest = next((each.name for each in every if each.kind is each.VAR_POSITIONAL), None)
        self._last_valid: object = None  # the shape of the last valid call

    @staticmethod
    def of(function: Function) -> "Tool":
        try:
            return _tool_of(function)
        except TypeError:  # a callable object that has no hash
            return Tool(function)

    @staticmethod
    def own(name: str, function: Function) -> "Tool":
        made = Tool(function, name)
        made.in_worker = True
        return made

    def __repr__(self) -> str:
        return f"Tool({self.name})"

    def declared(self, declaration: Declaration) -> "Tool":
        """The same function, under another declaration."""
        other = copy(self)
        other.declaration = declaration
        return other

    @functools.cached_property
    def parameters(self) -> "Parameters":
        from keylane.project.parameters import Parameters

        return Parameters(self._described, self.signature)

    @property
    def description(self) -> str:
        return self.parameters.description

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters.schema

    @functools.cached_property
    def schema_digest(self) -> str:
        """Stored plans have it, so it does not look behind decorators as `parameters` does."""
        from keylane.project.parameters import Parameters

        with suppress(ValueError):
            if (written := inspect.signature(self.function)) != self.signature:
                return Parameters(self.function, written).digest
        return self.parameters.digest

    @functools.cached_property
    def is_anonymous(self) -> bool:
        """Whether no rule could name it, as with a lambda. So it may call anything."""
        name = getattr(self.function, "__qualname__", "<")
        unnamed = "<" in name or not getattr(self.function, "__module__", None)
        return unnamed and not self.is_assigned

    @functools.cached_property
    def behind(self) -> list[tuple[str, dict[str, Any]]]:
        """Its name and those of the functions that it holds, with the arguments preset for each."""
        if self.in_worker:
            return [(self.name, {})]
        _, *held = wrappers.behind(self.function)
        return [(self.name, {}), *((Tool.of(each).name, preset) for each, preset in held)]

    @property
    def rate(self) -> Rate | None:
        text = self.declaration.rate_limit
        return parse_rate(text) if text else None

    @property
    def limited_as(self) -> str:
        """The tool whose rate limit it uses: a partial or a wrapper shares that of its function."""
        if not (self.rate and (declarer := _declarer(self.function))):
            return self.name
        declarer = inspect.unwrap(declarer, stop=lambda each: not _inherits(each))
        return self.name if declarer is self.function else Tool.of(declarer).name

    @functools.cached_property
    def preset(self) -> dict[str, Any]:
        function = self.function
        return wrappers.presets(function) if isinstance(function, functools.partial) else {}

    @functools.cached_property
    def undoes(self) -> tuple[str, ...]:
        return tuple(Tool.of(each).name for each in self.declaration.undoes)

    @functools.cached_property
    def context_fields(self) -> tuple[list[str], bool]:
        """The fields that it sets in its context, and whether it may set others."""
        return wrappers.fields_set_by(self.function) if self.takes_context else ([], False)

    @property
    def is_harmless_to_repeat(self) -> bool:
        """An idempotent tool that takes no context knows a repeat by its arguments."""
        return self.declaration.idempotent and not self.takes_context

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        every = self.signature.parameters.values()
        return {each.name: each.default for each in every if each.default is not each.empty}

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert JSON arguments to the annotated types, or raise `ArgumentError`."""
        return self.parameters.bind(self.short_name, arguments)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`*args` are a list under its own name. Raises TypeError where a plain call would."""
        arguments = dict(zip(self._leading, args, strict=False)) if args else {}
        if rest := args[len(self._leading) :]:
            if not self._rest:
                raise TypeError("too many arguments")
            arguments[self._rest] = list(rest)
        if (shape := (len(args), *kwargs)) != self._last_valid:
            if "context" in kwargs and self.takes_context:
                raise TypeError("Keylane fills in `context`; leave it out")
            if twice := kwargs.keys() & {*arguments, self._rest}:
                raise TypeError(f"multiple values for argument {min(twice)!r}")
            context = {"context": None} if self.takes_context else {}
            given, named = self.by_place(arguments | kwargs | context, len(args))
            self.signature.bind(*given, **named)
            self._last_valid = shape
        return arguments | kwargs

    def by_place(
        self, arguments: dict[str, Any], count: int
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Undoes `by_name`, for a call that gave so many arguments by position."""
        if not count:
            return (), arguments
        named, placed = dict(arguments), list[Any]()
        for name in self._positional:
            if name not in named or count <= 0:
                return tuple(placed), named
            placed.append(named.pop(name))
            count -= name != "context"
        return (*placed, *named.pop(self._rest or "", ())), named

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those of the arguments that the function has a parameter for."""
        if self.takes_any:
            return offered
        return {name: value for name, value in offered.items() if name in self.signature.parameters}


_tool_of = functools.lru_cache(maxsize=4096)(Tool)
