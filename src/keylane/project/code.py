"""Imports a project's Python files, from the content that its deployment was named after."""

import importlib
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from keylane.project.problems import LoadError, Place, suggestion
from keylane.project.sources import CODE_FOLDERS, CODECS
from keylane.project.tools import Function, is_declared

LIFESPAN = "lifespan"  # the module
CODECS_PACKAGE = "project_codecs"  # as which `codecs/` is imported
_PACKAGES = (*CODE_FOLDERS, CODECS_PACKAGE)
LifespanFunction = Callable[[], AbstractAsyncContextManager[object]]


class _SnapshotLoader(SourceFileLoader):
    """Keeps no bytecode: its cache misses an edit of the same size within the same second."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # Tracebacks and `inspect` then read this text too, whatever becomes of the file.
        lines = [f"{line}\n" for line in decode_source(self._source).split("\n")]
        linecache.cache[self.path] = len(self._source), None, lines, self.path
        return code


class ProjectCode(MetaPathFinder):
    """One project's modules. A process can import from one project at a time: the active one."""

    def __init__(self, directory: Path, sources: dict[str, bytes]) -> None:
        self.directory = directory
        self.sources = {path: text for path, text in sources.items() if path.endswith(".py")}
        self._paths = {str(directory / path): path for path in self.sources}
        self.files: dict[str, str | None] = {}  # by module name; None for a bare folder
        for path in self.sources:
            first, *rest = path.removesuffix(".py").removesuffix("/__init__").split("/")
            in_codecs = path.startswith(f"{CODECS}/")
            self._name([CODECS_PACKAGE if in_codecs else first, *rest], path)
            # What protoc generates imports its neighbours as if their folder were on the path.
            if in_codecs and path.endswith("_pb2.py") and "/".join(rest) + ".py" not in sources:
                self._name(rest, path)
        self.lifespan: LifespanFunction | None = None  # the loader sets it
        self._set_aside: dict[str, ModuleType] = {}
        self._failures: dict[str, LoadError] = {}

    def _name(self, parts: list[str], path: str) -> None:
        for end in range(1, len(parts)):
            self.files.setdefault(".".join(parts[:end]), None)
        self.files[".".join(parts)] = path

    def activate(self) -> None:
        if self in sys.meta_path:
            return
        for other in [finder for finder in sys.meta_path if isinstance(finder, ProjectCode)]:
            other._deactivate(successor=self)
        reserved = (*_PACKAGES, LIFESPAN) if self.files.get(LIFESPAN) else _PACKAGES
        for name in [name for name in sys.modules if name.partition(".")[0] in reserved]:
            if not self._owns(sys.modules[name]):
                del sys.modules[name]
        sys.modules.update(self._set_aside)
        sys.meta_path.insert(0, self)
        sys.path.append(str(self.directory))
        importlib.invalidate_caches()

    def _deactivate(self, successor: "ProjectCode") -> None:
        sys.meta_path.remove(self)
        if str(self.directory) in sys.path:
            sys.path.remove(str(self.directory))
        loaded = {name: sys.modules[name] for name in self.files if name in sys.modules}
        self._set_aside = {name: module for name, module in loaded.items() if self._owns(module)}
        # The same code keeps its modules, and with them whatever a user's test has patched.
        # But two imports of it are never mixed, or a tool might see the other's `lifespan`.
        same = (successor.directory, successor.sources) == (self.directory, self.sources)
        theirs = successor._set_aside
        if not same or any(theirs.get(name, own) is not own for name, own in loaded.items()):
            for name in self._set_aside:
                del sys.modules[name]

    def _owns(self, module: ModuleType) -> bool:
        file = getattr(module, "__file__", None)
        if file is not None:
            return file in self._paths
        folders = getattr(module, "__path__", [])
        if module.__name__ in _PACKAGES and isinstance(folders, list):  # pinned by `find_spec`
            return folders == [str(self._folder(module.__name__))]
        return module.__name__ in self.files and hasattr(module, "__path__")

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A project's `email.py` must not take the place of the module that Keylane imports.
        if fullname not in self.files or fullname in (*sys.stdlib_module_names, "keylane"):
            return None
        found = PathFinder.find_spec(fullname, [str(self.directory)] if path is None else path)
        if found and found.origin and not found.origin.endswith(".py"):
            return found  # a compiled module
        # The rest comes from the snapshot, as the files may since have been changed or removed.
        if file := self.files[fullname]:
            origin = str(self.directory / file)
            loader = _SnapshotLoader(fullname, origin, self.sources[file])
            return spec_from_file_location(fullname, origin, loader=loader)
        # A code folder goes before an installed `tools` package, but any other folder gives way.
        if fullname not in _PACKAGES and self._found_by_python(fullname, path):
            return None
        spec = ModuleSpec(fullname, None, is_package=True)
        spec.submodule_search_locations = [str(self._folder(fullname))]
        return spec

    def _folder(self, name: str) -> Path:
        first, *rest = name.split(".")
        return self.directory.joinpath(CODECS if first == CODECS_PACKAGE else first, *rest)

    def _found_by_python(self, name: str, path: Sequence[str] | None) -> bool:
        """Of a bare folder: it is still there with no `__init__.py`, or its name is installed."""
        spec = PathFinder.find_spec(name, path)
        return spec is not None and Path(spec.origin or "").parent != self._folder(name)

    def module(self, name: str) -> ModuleType:
        """Import one of `files`, or raise `LoadError` with the line at which that failed."""
        if name in self._failures:
            raise self._failures[name]
        self.activate()
        try:
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:
            self._failures[name] = self._explain(error, name)
            raise self._failures[name] from None

    def module_of(self, folder: str, reference: str) -> ModuleType:
        """The module that holds `reference`: `tools/a/b.py` for ("tools", "a.b.f")."""
        inner, _, last = reference.rpartition(".")
        if not inner or not last or "/" in reference or ":" in reference:
            raise LoadError(f"{reference!r} is not a reference: `a.f` names f in {folder}/a.py")
        prefix = f"{CODECS_PACKAGE if folder == CODECS else folder}."
        if prefix + inner not in self.files:
            known = [f"{n.removeprefix(prefix)}.{last}" for n in self.files if n.startswith(prefix)]
            file = f"{folder}/{inner.replace('.', '/')}.py"
            raise LoadError(f"there is no {file} for {reference!r}{suggestion(reference, known)}")
        return self.module(prefix + inner)

    def bare_tools(self) -> dict[str, Function]:
        """What `tools/__init__.py` defines or assigns, or imports from the project."""
        module = self.module("tools") if self.files.get("tools") else None
        return {
            name: value
            for name, value in (vars(module) if module else {}).items()
            if not name.startswith("_") and callable(value) and not inspect.isclass(value)
            if is_declared(value) or getattr(value, "__module__", None) in self.files
        }

    def function(self, folder: str, reference: str) -> Function:
        is_bare = folder == "tools" and reference.isidentifier() and self.files.get(folder)
        module = self.module(folder) if is_bare else self.module_of(folder, reference)
        name = reference.rpartition(".")[2]
        found: Function | None = getattr(module, name, None)
        if not callable(found) or inspect.isclass(found):
            file = self.files[module.__name__] or self._folder(module.__name__).relative_to(
                self.directory
            )
            hint = suggestion(name, public_functions(module))
            raise LoadError(f"{file} has no function {name!r}{hint}")
        return found

    def file_at(self, path: str) -> str | None:
        """The project's name for a file, if it is one of its own."""
        return self._paths.get(path)

    def place_of(self, function: Function) -> Place | None:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or code.co_filename not in self._paths:
            return None
        return Place(self._paths[code.co_filename], code.co_firstlineno)

    def _explain(self, error: BaseException, module: str) -> LoadError:
        kind = type(error).__name__
        if isinstance(error, SyntaxError) and error.filename in self._paths:
            place = Place(self._paths[error.filename], max(error.lineno or 1, 1))
            return LoadError(f"{kind}: {error.msg}", place)
        place = Place(self.files[module] or module)
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename in self._paths:
                place = Place(self._paths[frame.f_code.co_filename], line)
        return LoadError(f"{kind}: {error}{self._hint(error)}", place)

    def _hint(self, error: BaseException) -> str:
        package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
        if package == CODECS:
            return (
                f"; that is Python's own module. Within {CODECS}/ write `from . import NAME`, and "
                f"elsewhere `from {CODECS_PACKAGE} import NAME`. Run protoc with `-I {CODECS}`"
            )
        if not isinstance(error, ModuleNotFoundError):
            return ""
        if package == "connic":
            return (
                "; write keylane in place of connic. Apart from its two triggers, "
                "define what came from connic.tools yourself, in tools/__init__.py"
            )
        if f"{CODECS_PACKAGE}.{package}" in self.files:
            return f"; install it beside Keylane, or for your own write `from . import {package}`"
        return "" if package in self.files else "; install it beside Keylane"


def public_functions(module: ModuleType) -> dict[str, Any]:
    """The functions that a module defines itself, not those that it imports."""
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and callable(value)
        and not inspect.isclass(value)
        and getattr(value, "__module__", None) == module.__name__
        and inspect.isroutine(inspect.unwrap(value))
    }
