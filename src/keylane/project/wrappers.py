"""What lies behind a callable: the function of a partial, and what a decorator has wrapped."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from types import CodeType
from typing import Any

Function = Callable[..., Any]
_Definition = ast.FunctionDef | ast.AsyncFunctionDef


def syntax_of(function: Function) -> _Definition | None:
    code = getattr(function, "__code__", None)
    return _syntax(code, code.co_filename) if isinstance(code, CodeType) else None


@functools.lru_cache(maxsize=1024)
def _syntax(code: CodeType, file: str) -> _Definition | None:
    with suppress(OSError, SyntaxError, TypeError):
        text = inspect.getsource(code)
        tree: Any = ast.parse(f"if 1:\n{text}").body[0] if text[0].isspace() else ast.parse(text)
        return tree.body[0] if isinstance(tree.body[0], _Definition) else None
    return None


def captured(function: Function) -> dict[str, Any]:
    """The variables of a closure."""
    found = {}
    if inspect.isfunction(function):
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # it has not been assigned yet
                found[name] = cell.cell_contents
    return found


def passes_on_to(function: Function) -> Function | None:
    """The function that a decorator without `wraps` calls, with just the arguments it is given."""
    if not (inner := captured(function)) or not (node := syntax_of(function)):
        return None
    takes = node.args
    if takes.args or takes.posonlyargs or takes.kwonlyargs or not (takes.vararg and takes.kwarg):
        return None
    rest = f"(*{takes.vararg.arg}, **{takes.kwarg.arg})"
    calls = {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Call)}
    called = [each for name, each in inner.items() if name + rest in calls]
    changed = any(_may_change(each, takes.vararg.arg, takes.kwarg.arg) for each in ast.walk(node))
    return called[0] if len(called) == 1 and callable(called[0]) and not changed else None


def _may_change(node: ast.AST, args: str, kwargs: str) -> bool:
    if isinstance(node, ast.Subscript | ast.Attribute):
        return getattr(node.value, "id", None) == kwargs
    return isinstance(node, ast.Name) and type(node.ctx) is ast.Store and node.id in (args, kwargs)


def described_by(function: Function) -> Function:
    """The callable whose signature and docstring are this one's."""
    for _ in range(20):
        if not (inner := passes_on_to(inspect.unwrap(function))):
            break
        function = inner
    return function


def signature_of(function: Function) -> inspect.Signature:
    """As its callers see it: without the parameters that a decorator with `wraps` fills in."""
    signature, layer = inspect.signature(function), getattr(function, "__func__", function)
    bound = layer is not function
    dropped, named = set[str](), set[str]()
    for wrapper in reversed([*islice(_wrapping(layer), 20)]):
        names = [name for name in signature.parameters if name not in dropped]
        places, keywords = _supplied_by(wrapper)
        dropped |= {names[place - bound] for place in places if 0 <= place - bound < len(names)}
        named |= keywords
    every = signature.parameters.values()
    needed = (each.name for each in every if each.default is each.empty)
    dropped |= named.intersection(needed)
    rest = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    kept = [each for each in every if each.name not in dropped or each.kind in rest]
    return signature.replace(parameters=kept)


def _wrapping(function: Any) -> Iterator[Any]:
    while hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        yield function
        function = function.__wrapped__


def _supplied_by(wrapper: Any) -> tuple[list[int], set[str]]:
    """The places and the names of the arguments that it adds to its caller's."""
    inner = [name for name, each in captured(wrapper).items() if each is wrapper.__wrapped__]
    if not inner or not (node := syntax_of(wrapper)):
        return [], set()
    own = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
    takes = {*own, *(each.arg for each in node.args.kwonlyargs)}
    places, names = list[int](), set[str]()
    for each in ast.walk(node):
        if isinstance(each, ast.Call) and getattr(each.func, "id", None) in inner:
            leading = [*takewhile(lambda it: not isinstance(it, ast.Starred), each.args)]
            if node.args.vararg and len(leading) == len(each.args):
                continue  # it has taken its arguments apart, and may have put them back
            added = [at for at, it in enumerate(leading) if getattr(it, "id", None) not in takes]
            places = added[: max(len(leading) - len(own), 0)]
            names |= {it.arg for it in each.keywords if it.arg and it.arg not in takes}
    return places, names


def behind(function: Function) -> Iterator[tuple[Function, dict[str, Any]]]:
    """Itself and every function that it holds, each with the arguments that partials give it."""
    pending: list[tuple[Any, dict[str, Any]]] = [(function, {})]
    seen: list[Any] = []
    while pending and len(seen) < 100:
        current, preset = pending.pop()
        if any(current is each for each in seen):
            continue
        seen.append(current)
        yield current, preset
        held = [*captured(current).values(), getattr(current, "__wrapped__", None)]
        if isinstance(current, functools.partial):
            pending.append((current.func, presets(current) | preset))
            held += [*current.args, *current.keywords.values()]
        elif not inspect.isroutine(current) and not inspect.isclass(current):
            held += getattr(current, "__dict__", {}).values()
        pending += [(each, preset) for each in held if callable(each) and not inspect.isclass(each)]


def without_presets(function: Function) -> Function:
    """The function of a partial, or the function itself."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def presets(partial: "functools.partial[Any]") -> dict[str, Any]:
    """Its arguments, by name."""
    try:
        names = [*inspect.signature(partial.func).parameters]
    except ValueError:
        names = []
    return dict(zip(names, partial.args, strict=False)) | partial.keywords


def fields_set_by(function: Function) -> tuple[list[str], bool]:
    """The fields that its source sets in `context`, and whether it may set others."""
    if not (node := syntax_of(inspect.unwrap(described_by(without_presets(function))))):
        return [], True
    parents = {child: each for each in ast.walk(node) for child in ast.iter_child_nodes(each)}
    named: list[Any] = []
    for use in parents:
        if not (isinstance(use, ast.Name) and use.id == "context"):
            continue
        match parents[use], parents.get(parents[use]):
            case ast.Subscript(ctx=ast.Store(), slice=key), _:
                named.append(getattr(key, "value", None))
            case (ast.Subscript(), _) | (ast.Attribute(attr="get"), _) | (ast.Compare(), _):
                pass
            case ast.Attribute(attr="setdefault"), ast.Call(args=[key, *_]):
                named.append(getattr(key, "value", None))
            case ast.Attribute(attr="update"), ast.Call(args=given, keywords=keywords):
                named += [each.arg for each in keywords]
                for each in given:
                    named += [getattr(key, "value", None) for key in getattr(each, "keys", [None])]
            case ast.AugAssign(op=ast.BitOr(), value=ast.Dict(keys=keys)), _:
                named += [getattr(key, "value", None) for key in keys]
            case _:
                named.append(None)
    fields = sorted({name for name in named if isinstance(name, str)})
    return fields, not all(isinstance(name, str) for name in named)
