"""The files that make up a deployment, read once, so that later edits do not leak into it."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from keylane.project.problems import Place, Problem

MAX_FILE_BYTES = 1024 * 1024  # of an agent, defaults, connector or schema file
CODE_FOLDERS = ("tools", "workflows", "checks", "middleware", "hooks", "guardrails", "migrations")
CODECS = "codecs"  # a folder of code too, but Python has a module of that name
_YAML = (".yaml", ".yml")
_DATA_SUFFIXES = {"agents": _YAML, "connectors": _YAML, "schemas": (".json",)}
_CACHES = {"__pycache__", "node_modules", "site-packages"}


@dataclass(frozen=True)
class Snapshot:
    """A project's files at one moment. Two are equal if they would load alike."""

    sources: dict[str, bytes] = field(compare=False)
    problems: tuple[Problem, ...]
    deployment: str


def read_snapshot(directory: Path) -> Snapshot:
    problems: list[Problem] = []
    sources = read_sources(directory, problems)
    return Snapshot(sources, tuple(sorted(problems)), deployment_of(sources))


def read_sources(directory: Path, problems: list[Problem]) -> dict[str, bytes]:
    """The content of each source file, by its relative path, in order of path."""
    sources = {}
    for path in _walk(directory, PurePosixPath(), frozenset(), problems):
        try:
            with (directory / path).open("rb") as file:
                sources[str(path)] = file.read(-1 if path.suffix == ".py" else MAX_FILE_BYTES + 1)
        except OSError as error:
            problems.append(_unreadable(path, error))
    return dict(sorted(sources.items()))


def deployment_of(sources: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for path, content in sources.items():
        digest.update(os.fsencode(path) + b"\0")
        digest.update(hashlib.sha256(content.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:12]


def digest_of(value: Any) -> str:
    """The digest of a JSON value, whatever the order of its keys. Plans store these."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _walk(
    directory: Path, folder: PurePosixPath, above: frozenset[Path], problems: list[Problem]
) -> Iterator[PurePosixPath]:
    real = (directory / folder).resolve()
    if real in above:  # a link back to a folder that is being walked
        return
    try:
        entries = list(os.scandir(real))
    except OSError as error:
        if _is_layout(folder):  # any other may be a data folder of another user
            problems.append(_unreadable(folder, error))
        return
    names = {entry.name for entry in entries}
    if folder.parts and names & {"pyvenv.cfg", "conda-meta"}:
        return
    suffixes = (".py", *_DATA_SUFFIXES.get(folder.parts[0] if folder.parts else "", ()))
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not _is_folder(entry):
            # `keylane dev` passes here often, and a path for each data file would be slow.
            if entry.name.lower().endswith(suffixes) and _is_source(folder / entry.name):
                yield folder / entry.name
        elif _may_hold_sources(path := folder / entry.name, entry):
            yield from _walk(directory, path, above | {real}, problems)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _is_layout(path: PurePosixPath) -> bool:
    return not path.parts or path.parts[0] in (*CODE_FOLDERS, CODECS, *_DATA_SUFFIXES)


def _is_source(path: PurePosixPath) -> bool:
    return path.suffix == ".py" or path.suffix.lower() in _DATA_SUFFIXES.get(path.parts[0], ())


def _may_hold_sources(path: PurePosixPath, entry: os.DirEntry[str]) -> bool:
    if entry.name in _CACHES:
        return False
    if _is_layout(path):
        return True
    if entry.is_symlink():  # it may lead to a whole disk of data
        return os.path.exists(os.path.join(entry, "__init__.py"))
    return entry.name.isidentifier()


def _unreadable(path: PurePosixPath, error: OSError) -> Problem:
    return Problem(Place(str(path)), f"cannot be read: {error.strerror}")
