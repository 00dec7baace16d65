"""The `@tool` decorator, and the description of a function that the runtime works from.

`import keylane` loads this module, so what needs pydantic is in `parameters`, imported late.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from keylane.project.problems import suggestion

if TYPE_CHECKING:
    from keylane.project.parameters import Parameters

Function = Callable[..., Any]
# What each allows after a failure is in journal/effects.py. Journals store these names.
Safety = Literal["read_only", "idempotent", "reconcile", "undeclared"]
F = TypeVar("F", bound=Function)

_DECLARATION = "__keylane_declaration__"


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
) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Declare what may be done when a call to this function is cut off or fails.

    Give one of `read_only`, `idempotent` and `reconcile`. `verify(result, context)` confirms the
    effect, `timeout` limits one call, and `settle` is how long a cut-off call may still be on its
    way. The function itself is unchanged, and can be called directly.
    """
    known = [field.name for field in fields(Declaration)]
    for name in options:
        if name not in known:
            raise TypeError(f"@tool has no option {name!r}{suggestion(name, known)}")
    declaration = Declaration(**options)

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


class Tool:
    """A function as the runtime sees it. Get one with `Tool.of`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.name = _reference(function)
        self.short_name = self.name.rpartition(".")[2]  # what a model calls it
        self.declaration: Declaration = getattr(function, _DECLARATION, None) or Declaration()
        try:
            self.signature = inspect.signature(function)
        except ValueError:  # some built-in functions do not tell
            self.signature = inspect.signature(lambda **arguments: None)
        parameters = self.signature.parameters
        self.takes_context = "context" in parameters
        self.argument_names = [name for name in parameters if name != "context"]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._last_valid: tuple[str, ...] | None = None  # the argument names of the last valid call

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(function: Function) -> "Tool":
        return Tool(function)

    def __repr__(self) -> str:
        return f"Tool({self.name})"

    @functools.cached_property
    def parameters(self) -> "Parameters":
        from keylane.project.parameters import Parameters

        return Parameters(self.function, self.signature)

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert JSON arguments to the annotated types, or raise `ArgumentError`."""
        return self.parameters.bind(self.short_name, arguments)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Raises TypeError where a plain call would."""
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if len(arguments) < len(args) + len(kwargs) or "context" in kwargs:
            raise TypeError("too many arguments")
        if (names := tuple(arguments)) != self._last_valid:
            self.signature.bind(**arguments, **({"context": None} if self.takes_context else {}))
            self._last_valid = names
        return arguments

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those of the arguments that the function has a parameter for."""
        if self.takes_any:
            return offered
        return {name: value for name, value in offered.items() if name in self.signature.parameters}


def _reference(function: Function) -> str:
    """`a.b.f` for `f` in `tools/a/b.py`; the full dotted name for a function from elsewhere."""
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if getattr(sys.modules.get(module), name, None) is not function:
        # Functions from one factory share a name, but the ledger must tell them apart.
        module, name = _assigned_name(function) or (module, name)
    return f"{module}.{name}".removeprefix("tools.")


def _assigned_name(function: Function) -> tuple[str, str] | None:
    for module in sorted(name for name in list(sys.modules) if name.startswith("tools.")):
        for name, value in list(vars(sys.modules[module]).items()):
            if value is function:
                return module, name
    return None
