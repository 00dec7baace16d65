"""The code that a workflow replays: its function, and the helpers and constants that it reaches.

The syntax is written out as JSON values, without whatever does not change what it does, and
without the fields that differ between Python versions. A tool is written as its name alone.
"""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from keylane.project import tools
from keylane.project.code import ProjectCode
from keylane.project.fields.topics import topic_fault
from keylane.project.problems import LoadError, Place, Problem
from keylane.project.sources import digest_of
from keylane.project.tools import Tool

_Use = Literal["called", "step", "mentioned"]
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "annotation", "returns", "simple"}
_CALL_THEIR_ARGUMENTS = ("map", "filter", "sorted", "min", "max", "functools.reduce")
_DECORATOR = {"keylane.tool", f"{tools.__name__}.tool"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class WorkflowCode:
    digest: str
    tools: tuple[Tool, ...]
    parts: dict[str, str]  # the digest of each function, class and constant
    lambdas: tuple[Place, ...]  # that it gives to `run.call`
    doubtful_emits: tuple[Problem, ...]
    signals: frozenset[str | None]  # the names that it waits for. None for one that is computed
    children: tuple[tuple[Place, str, str], ...]  # each method, with the agent that it names


def workflow_code(code: ProjectCode, reference: str) -> WorkflowCode:
    serializer = _Serializer(code)
    try:
        start = serializer.follow(f"workflows.{reference}".split("."), "called")
        written = serializer.written()
        digest = digest_of([start, written])
        parts = {name: digest_of(each) for name, each in written.items()}
    except RecursionError:
        raise LoadError("the workflow has an expression that is nested too deeply") from None
    reached = tuple(sorted(serializer.tools, key=lambda tool: tool.name))
    found = tuple(serializer.lambdas), tuple(serializer.emits), frozenset(serializer.signals)
    return WorkflowCode(digest, reached, parts, *found, tuple(serializer.children))


def _emit_fault(node: ast.AST) -> str | None:
    """Other things have an `emit` too, so only what is named `run` is taken for the run."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("run"), "emit"))):
            return "this run.emit is not awaited, so it writes nothing"
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("run"), "agent" | "start" as method))):
            return f"this run.{method} is not awaited, so it starts nothing"
        case ast.Call(ast.Attribute(ast.Name("run"), "emit"), arguments, keywords):
            given = arguments or [each.value for each in keywords if each.arg == "topic"]
            if given and isinstance(topic := given[0], ast.Constant):
                fault = topic_fault(str(topic.value))
                return fault and f"this run.emit will raise: {fault}"
    return None


def _child_named(node: ast.AST) -> tuple[str, str] | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("run"), "agent" | "start" as method), args, keywords):
            given = args or [each.value for each in keywords if each.arg == "name"]
            if given and isinstance(name := given[0], ast.Constant):
                return method, str(name.value)
    return None


class _Scope(NamedTuple):
    module: str
    local: Mapping[str, str | None]  # None for a variable, or the dotted name that it imports
    is_class: bool = False


class _Definition(NamedTuple):
    guards: tuple[tuple[ast.expr, bool], ...]  # the `if` tests around it, and their outcomes
    statement: ast.stmt


@dataclass
class _TopLevel:
    """Which statements give each global name of a module its value."""

    package: str  # what its relative imports start from
    statements: dict[str, list[_Definition]] = field(default_factory=lambda: defaultdict(list))
    imports: dict[str, str] = field(default_factory=dict)  # to the dotted name that is imported
    stars: list[str] = field(default_factory=list)

    def add(self, body: Sequence[ast.stmt], guards: tuple[Any, ...] = ()) -> None:
        for statement in body:
            match statement:
                case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                    pass  # the file's own script, which a worker never runs
                case ast.If(test, then, otherwise):
                    self.add(then, (*guards, (test, True)))
                    self.add(otherwise, (*guards, (test, False)))
                case ast.Try(tried, handlers, otherwise, last):
                    caught = [each for handler in handlers for each in handler.body]
                    self.add([*caught, *tried, *otherwise, *last], guards)
                case ast.ImportFrom(names=[ast.alias(name="*")]):
                    self.stars.append(_imported(statement, self.package)["*"].removesuffix(".*"))
                case ast.Import() | ast.ImportFrom():
                    self.imports.update(_imported(statement, self.package))
                case _:
                    altered = _altered(statement) - self.imports.keys()
                    for name in _bound_names([statement]) | altered:
                        self.statements[name].append(_Definition(guards, statement))


class _Serializer:
    """Follows names through the project's modules, and writes what they lead to as JSON."""

    def __init__(self, code: ProjectCode) -> None:
        self.tools: set[Tool] = set()
        self.lambdas: list[Place] = []
        self.emits: list[Problem] = []
        self.signals: set[str | None] = set()
        self.children: list[tuple[Place, str, str]] = []
        self._code = code
        self._modules: dict[str, _TopLevel] = {}
        self._pending: list[tuple[str, str]] = []

    def written(self) -> dict[str, Any]:
        """Every definition that was reached, and those that they reach in turn."""
        written: dict[str, Any] = {}
        while self._pending:
            module, name = self._pending.pop()
            if f"{module}.{name}" not in written:
                statements = self._top_level(module).statements[name]
                written[f"{module}.{name}"] = self._write(statements, _Scope(module, {}))
        return written

    def _top_level(self, module: str) -> _TopLevel:
        if module not in self._modules:
            file = self._code.files[module]
            is_package = file is None or file.endswith("__init__.py")
            found = _TopLevel(module if is_package else module.rpartition(".")[0])
            if file is not None:
                try:
                    found.add(ast.parse(self._code.sources[file]).body)
                except (SyntaxError, ValueError):
                    self._code.module(module)  # says where
            self._modules[module] = found
        return self._modules[module]

    def follow(self, parts: list[str], use: _Use, seen: frozenset[str] = frozenset()) -> str:
        """Note what an absolute dotted name leads to, and return that thing's own name."""
        module, *rest = parts
        if module not in self._code.files:
            return ".".join(parts)
        while rest and f"{module}.{rest[0]}" in self._code.files:
            definitions = self._top_level(module)
            own = f"{module}.{rest[0]}"
            if rest[0] in definitions.statements or definitions.imports.get(rest[0], own) != own:
                break  # the package hides its module behind a name of its own
            module, rest = own, rest[1:]
        if not rest:  # the module itself is passed around, so any of it may be used
            for name in list(self._top_level(module).statements):
                self._global(module, [name], "mentioned", seen)
            return module
        return self._global(module, rest, use, seen) or ".".join(parts)

    def _global(self, module: str, parts: list[str], use: _Use, seen: frozenset[str]) -> str | None:
        name, *rest = parts
        definitions, full = self._top_level(module), f"{module}.{name}"
        if full in seen:  # as with `from .f import f` in a package: this time, it is the module
            return (
                self._global(full, rest, use, seen) if rest and full in self._code.files else None
            )
        found = None
        if name in definitions.imports:
            found = self.follow([*definitions.imports[name].split("."), *rest], use, seen | {full})
        if name in definitions.statements:
            if not rest and (tool := self._tool(module, name, use)):
                self.tools.add(tool)
                return f"tool {tool.former_name}"
            self._pending.append((module, name))
            return ".".join([full, *rest])
        for source in reversed(definitions.stars):
            if found is None and source in self._code.files:
                found = self._global(source, parts, use, seen | {full})
        return found

    def _tool(self, module: str, name: str, use: _Use) -> Tool | None:
        if use == "called":  # called directly, even a tool is replayed as the workflow's own code
            return None
        value = getattr(self._code.module(module), name, None)
        if not callable(value) or inspect.isclass(value):
            return None
        is_function = inspect.isroutine(inspect.unwrap(value))
        is_listed = is_function and module.partition(".")[0] == "tools"
        return Tool.of(value) if use == "step" or is_listed or tools.is_declared(value) else None

    def _name(self, parts: list[str], scope: _Scope, use: _Use) -> str:
        if parts[0] not in scope.local:
            return self._global(scope.module, parts, use, frozenset()) or ".".join(parts)
        if source := scope.local[parts[0]]:
            return self.follow([*source.split("."), *parts[1:]], use)
        return ".".join(parts)

    def _write(self, node: Any, scope: _Scope, use: _Use = "mentioned") -> Any:
        if isinstance(node, list | tuple):
            return [self._write(each, scope) for each in node if not _is_inert(each)]
        if not isinstance(node, ast.AST):
            return ascii(node)
        if isinstance(node, ast.Attribute) and node.attr == "signal" and use != "called":
            self.signals.add(None)  # it is passed around
        if parts := _dotted(node):
            return self._name(parts, scope, use)
        if cause := _emit_fault(node):
            self.emits.append(Problem(self._place(node, scope), cause))
        if child := _child_named(node):
            self.children.append((self._place(node, scope), *child))
        match node:
            case ast.Call():
                return self._call(node, scope)
            case ast.JoinedStr(values):
                return ["Text", *self._text(values, scope)]
            case ast.Constant(str()):
                return ["Text", *self._text([node], scope)]
            case ast.AnnAssign(target, _, value) if value and not scope.is_class:
                return self._write(ast.Assign([target], value), scope)
        return self._fields(node, scope)

    def _place(self, node: ast.AST, scope: _Scope) -> Place:
        return Place(self._code.files[scope.module] or "", getattr(node, "lineno", 1))

    def _call(self, call: ast.Call, scope: _Scope) -> list[Any]:
        function = self._write(call.func, scope, "called")
        is_step = isinstance(call.func, ast.Attribute) and call.func.attr == "call"
        if is_step and call.args and isinstance(call.args[0], ast.Lambda):
            self.lambdas.append(Place(self._code.files[scope.module] or "", call.args[0].lineno))
        if isinstance(call.func, ast.Attribute) and call.func.attr == "signal":
            given = call.args or [each.value for each in call.keywords if each.arg == "name"]
            name = given[0] if given else None
            self.signals.add(str(name.value) if isinstance(name, ast.Constant) else None)
        use: _Use = "called" if function in _CALL_THEIR_ARGUMENTS else "mentioned"
        arguments = [
            self._write(each, scope, "step" if is_step and index == 0 else use)
            for index, each in enumerate(call.args)
        ]
        keywords = [[each.arg, self._write(each.value, scope, use)] for each in call.keywords]
        return ["Call", function, arguments, keywords]

    def _text(self, values: list[ast.expr], scope: _Scope) -> list[Any]:
        """Python versions cut an f-string's text into different pieces."""
        pieces: list[Any] = [""]
        for value in values:
            if isinstance(value, ast.Constant):
                pieces[-1] += value.value
            else:
                pieces += [self._write(value, scope), ""]
        return pieces

    def _fields(self, node: ast.AST, scope: _Scope) -> list[Any]:
        inner = self._enter(node, scope)
        fields = {}
        for name, value in ast.iter_fields(node):
            # A class's annotations make its fields; any others change nothing that runs.
            if name in _IGNORED_FIELDS and not (
                name == "annotation" and isinstance(node, ast.stmt)
            ):
                continue
            if name == "decorator_list":
                value = [each for each in value if not self._declares(each, scope)]
            if value is not None and value != []:
                is_outside = name in ("decorator_list", "args", "bases")
                fields[name] = self._write(value, scope if is_outside else inner)
        return [type(node).__name__, fields]

    def _declares(self, decorator: ast.expr, scope: _Scope) -> bool:
        parts = _dotted(decorator.func if isinstance(decorator, ast.Call) else decorator)
        return parts is not None and self._name(parts, scope, "called") in _DECORATOR

    def _enter(self, node: ast.AST, scope: _Scope) -> _Scope:
        """The scope inside `node`, in which its own variables hide the module's names."""
        if isinstance(node, _COMPREHENSIONS):
            # The first iterable is read outside, so in `[x for x in x]` the module's x is used.
            self._write(node.generators[0].iter, scope)
            variables = _bound_names([each.target for each in node.generators])
            return _Scope(scope.module, {**scope.local, **dict.fromkeys(variables)})
        if isinstance(node, ast.ClassDef):
            return scope._replace(is_class=True)
        if not isinstance(node, _FUNCTIONS):
            return scope
        body = node.body if isinstance(node.body, list) else [node.body]
        local = {**scope.local, **dict.fromkeys(_bound_names([node.args, *body]))}
        for each in _in_scope(body):
            if isinstance(each, ast.Import | ast.ImportFrom):
                local.update(_imported(each, self._top_level(scope.module).package))
        return _Scope(scope.module, local)


def _is_inert(node: Any) -> bool:
    """A docstring, a `pass`, or an import: each use of an imported name is written in full."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass | ast.Import | ast.ImportFrom)


def _imported(statement: ast.Import | ast.ImportFrom, package: str) -> dict[str, str]:
    if isinstance(statement, ast.Import):
        tops = {alias.name.partition(".")[0] for alias in statement.names if not alias.asname}
        return {top: top for top in tops} | {a.asname: a.name for a in statement.names if a.asname}
    parts = package.split(".")
    base = parts[: len(parts) + 1 - statement.level] if statement.level else []
    module = ".".join(filter(None, [*base, statement.module]))
    return {alias.asname or alias.name: f"{module}.{alias.name}" for alias in statement.names}


def _in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and their descendants, without the inside of any that is a scope of its own."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            pending.extend(ast.iter_child_nodes(node))


def _bound_names(nodes: Sequence[ast.AST]) -> set[str]:
    """The names that these nodes assign or define in their scope."""
    names, outer = set(), set()
    for node in _in_scope(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.Global(names=declared):
                outer.update(declared)
            case ast.alias():
                pass
            case _ if isinstance(defined := getattr(node, "name", None), str):
                names.add(defined)  # def, class, `except ... as` and `case ... as`
    return names - outer


def _dotted(node: ast.AST) -> list[str] | None:
    """["a", "b", "c"] for the expression `a.b.c`."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id, *reversed(parts)] if isinstance(node, ast.Name) else None


def _altered(statement: ast.stmt) -> set[str]:
    """The names whose value it changes in place, as `STEPS.append(x)` and `LIMITS[k] = v` do."""
    names = set()
    for node in _in_scope([statement]):
        match node:
            case (
                ast.Expr(value=ast.Call(func=ast.Attribute(value=target)))
                | ast.Subscript(value=target, ctx=ast.Store() | ast.Del())
                | ast.Attribute(value=target, ctx=ast.Store() | ast.Del())
            ):
                while isinstance(target, ast.Attribute | ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    names.add(target.id)
    return names
