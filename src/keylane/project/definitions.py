"""Which statements give each name of a module or function its value."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Definition(NamedTuple):
    guards: tuple[tuple[ast.expr, bool], ...]  # the `if` tests around it, and their outcomes
    statement: ast.stmt


@dataclass
class Definitions:
    """The top level of one module."""

    package: str  # what its relative imports start from
    statements: dict[str, list[Definition]] = field(default_factory=lambda: defaultdict(list))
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
                    self.stars.append(imported(statement, self.package)["*"].removesuffix(".*"))
                case ast.Import() | ast.ImportFrom():
                    self.imports.update(imported(statement, self.package))
                case _:
                    for name in bound([statement]) | (_altered(statement) - self.imports.keys()):
                        self.statements[name].append(Definition(guards, statement))


def imported(statement: ast.Import | ast.ImportFrom, package: str) -> dict[str, str]:
    if isinstance(statement, ast.Import):
        tops = {alias.name.partition(".")[0] for alias in statement.names if not alias.asname}
        return {top: top for top in tops} | {a.asname: a.name for a in statement.names if a.asname}
    parts = package.split(".")
    base = parts[: len(parts) + 1 - statement.level] if statement.level else []
    module = ".".join(filter(None, [*base, statement.module]))
    return {alias.asname or alias.name: f"{module}.{alias.name}" for alias in statement.names}


def in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and their descendants, without the inside of any that is a scope of its own."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*FUNCTIONS, *COMPREHENSIONS, ast.ClassDef)):
            pending.extend(ast.iter_child_nodes(node))


def bound(nodes: Sequence[ast.AST]) -> set[str]:
    """The names that these nodes assign or define in their scope."""
    names, outer = set(), set()
    for node in in_scope(nodes):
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


def dotted(node: ast.AST) -> list[str] | None:
    """["a", "b", "c"] for the expression `a.b.c`."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id, *reversed(parts)] if isinstance(node, ast.Name) else None


def _altered(statement: ast.stmt) -> set[str]:
    """The names whose value it changes in place, as `STEPS.append(x)` and `LIMITS[k] = v` do."""
    names = set()
    for node in in_scope([statement]):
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
