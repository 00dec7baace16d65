"""How a call goes to another process of the same project, and how its outcome comes back."""

import io
import pickle
import sys
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import cloudpickle  # type: ignore[import-untyped]

from keylane.calls.call import Call, Order
from keylane.errors import AbortTool, PermanentError, StopProcessing, TransientError
from keylane.journal.failures import Relayed, describe, traceback_of, users_frames
from keylane.journal.logs import in_project

MAX_TABLE = 1000  # a larger dict in a module is data, and is not searched for clients
# What the engine tells apart, and the attribute that it reads of each.
_KINDS: dict[type[BaseException], str] = {
    TransientError: "retry_after",
    PermanentError: "",
    StopProcessing: "response",
    AbortTool: "result",
    Exception: "",
    BaseException: "",
}


@runtime_checkable
class Context(Protocol):
    """An argument whose changes come back."""

    def outcome(self) -> Any: ...

    def adopt(self, outcome: Any) -> None: ...


class Unsent(NamedTuple):
    """Stands for what a call returned, if that cannot leave its process."""

    cause: str


class Outcome(NamedTuple):
    value: bytes  # or its error's attribute
    contexts: bytes
    # The kind, its own name, its description, and its tracebacks with and without data.
    error: tuple[type[BaseException], str, str, tuple[str, str]] | None
    published: bool = True  # as a `StopProcessing` says


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What has a name in one of the project's modules goes by that name.

    So a client in a module's global is the other process's own, and is never copied.
    """

    @cached_property
    def _names(self) -> dict[int, tuple[Any, ...]]:
        named = [
            (value, (module.__name__, name))
            for module in _project_modules()
            for name, value in list(vars(module).items())
            if not name.startswith("__")
        ]
        tables = (each for each in named if type(each[0]) is dict and len(each[0]) <= MAX_TABLE)
        listed = [
            (value, (*name, key))
            for table, name in tables
            for key, value in list(table.items())
            if type(key) in (str, int)
        ]
        return {id(value): name for value, name in (*listed, *named)}

    def reducer_override(self, value: Any) -> Any:
        plain = isinstance(value, type | ModuleType | Context) or _has_own_name(value)
        if not plain and (name := self._names.get(id(value))):
            return _global, name
        return super().reducer_override(value)


def _project_modules() -> Iterator[ModuleType]:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and in_project(vars(module).get("__file__") or ""):
            yield module


def _has_own_name(value: object) -> bool:
    return type(value) is FunctionType and value.__globals__.get(value.__qualname__) is value


def _global(module: str, name: str, *key: object) -> Any:
    value = getattr(import_module(module), name)
    return value[key[0]] if key else value


def pack_order(order: Order) -> bytes:
    """Raises `PermanentError` if the function or an argument cannot be sent."""
    packed = io.BytesIO()
    try:
        _Pickler(packed).dump(order[:3])
    except Exception as error:
        raise not_sent(error) from None
    return packed.getvalue()


def not_sent(error: BaseException) -> PermanentError:
    return PermanentError(
        f"it was not called, because it cannot be sent to another process ({describe(error)}). "
        "Under `isolation: process`, keep a client in a module's global, or make it in the tool"
    )


def _contexts(order: Order) -> list[Context]:
    given = (*order.arguments, *order.keywords.values())
    return [each for each in given if isinstance(each, dict) and isinstance(each, Context)]


def pack_outcome(call: Call) -> Outcome:
    value, raised = call.value, None
    if (error := call.error) is not None:
        kind = next(kind for kind in _KINDS if isinstance(error, kind))
        value = getattr(error, _KINDS[kind], None)
        traces = traceback_of(error), traceback_of(error, with_data=False)
        text = repr(error) if kind is BaseException else describe(error)
        raised = kind, type(error).__name__, text, traces if users_frames(error) else ("", "")
    try:
        contexts = cloudpickle.dumps([each.outcome() for each in _contexts(call.order)])
        published = not isinstance(error, StopProcessing) or bool(error.publish_outbound)
        return Outcome(cloudpickle.dumps(value), contexts, raised, published)
    except Exception as fault:
        return Outcome(pickle.dumps(_unsent(fault)), pickle.dumps([]), raised)


def _unsent(error: BaseException) -> Unsent:
    return Unsent(f"it, or the context, cannot leave the tool's process: {describe(error)}")


def unpack_outcome(outcome: Outcome, call: Call) -> None:
    try:
        value = pickle.loads(outcome.value)
        for context, changes in zip(
            _contexts(call.order), pickle.loads(outcome.contexts), strict=False
        ):
            context.adopt(changes)
    except BaseException as fault:
        value = _unsent(fault)
    if not outcome.error:
        call.value = value
        return
    kind, name, text, tracebacks = outcome.error
    call.error = error = type(name, (Relayed, kind), {})()
    error.text, error.tracebacks = text, tracebacks
    if attribute := _KINDS[kind]:
        setattr(error, attribute, value)
    if not outcome.published:
        error.publish_outbound = False


class ProcessLost(Relayed, Exception):
    """The process of a call ended before the call did."""

    def __init__(self, text: str, stack: str) -> None:
        self.text, self.tracebacks = text, (stack, stack)
