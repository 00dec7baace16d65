"""Where a server is and what it is sent, once the placeholders are filled. No error has a value."""

import importlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from keylane.errors import UsageError
from keylane.journal.values import comparable
from keylane.project.fields.mcp import (
    BAD_CHARACTER,
    PLACEHOLDER,
    McpServer,
    fits_a_header,
    is_url,
)
from keylane.project.model import Agent, Project

_PASSED_ON = ("LANG", "LC_ALL", "TMPDIR", "TZ")  # beside those that the SDK passes on
Pairs = tuple[tuple[str, str], ...]


class BadAddress(Exception):
    """A placeholder has no usable value, or a program is missing."""


class Url(NamedTuple):
    url: str
    headers: Pairs
    hidden: tuple[str, ...]  # the values that no error may quote


class Program(NamedTuple):
    command: tuple[str, ...]
    env: Pairs
    directory: Path
    deployment: str


Address = Url | Program


def require_servers(project: Project, agents: Iterable[Agent]) -> None:
    """Call before a worker starts: it refuses what could never work, and loads the SDK."""
    used = [(it, each) for it in agents if it.spec.type == "llm" for each in it.spec.mcp_servers]
    problems = {}
    for agent, server in used:
        try:
            address_of(server, project, None)
        except BadAddress as error:
            cause = f"uses the MCP server {server.name}, but {error}"
            problems[cause] = f"The agent {agent.name} {cause}."
    if problems:
        raise UsageError("\n".join(problems.values()))
    if used:
        importlib.import_module("keylane.agents.mcp.connections")


def address_of(server: McpServer, project: Project, context: Mapping[str, Any] | None) -> Address:
    """With no context, only the variables are checked."""
    if not server.url:
        return _program(server, project)
    if not is_url(url := _with_variables(server.url)):
        raise BadAddress("its url is not an http:// or https:// address")
    values: list[str] = []
    headers = {name: _header(name, text, context, values) for name, text in server.headers.items()}
    # A server that refuses `Bearer abc` may quote only the last word.
    last_words = (each.rpartition(" ")[2] for each in headers.values())
    return Url(url, tuple(headers.items()), (*headers.values(), *last_words, *values))


def _program(server: McpServer, project: Project) -> Program:
    name, *arguments = map(_with_variables, (*server.command, *server.args))
    env = {each: os.environ[each] for each in _PASSED_ON if each in os.environ}
    # As if the virtual environment that runs Keylane were activated.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    env |= {each: _with_variables(text) for each, text in server.env.items()}
    if name in ("python", "python3"):
        name = sys.executable
    found = shutil.which(project.directory / name if "/" in name else name, path=env["PATH"])
    if not found:
        raise BadAddress(f"there is no program {server.command[0]!r} that can be run")
    command = (str(found), *arguments)
    return Program(command, tuple(env.items()), project.directory, project.deployment)


def _with_variables(template: str) -> str:
    return PLACEHOLDER.sub(lambda found: _variable(found["variable"]), template)


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise BadAddress(f"the variable {name} is not set")
    return value


def _header(name: str, template: str, context: Mapping[str, Any] | None, values: list[str]) -> str:
    """In one pass, so that a placeholder within a value stays as it is."""

    def fill(found: re.Match[str]) -> str:
        if variable := found["variable"]:
            what, value = f"the variable {variable}", _variable(variable)
        elif context is None:
            return found[0]
        else:
            what = f"context.{found['path']}"
            value = _as_text(_field(context, found["path"]), f"its header {name} needs {what}")
        if not fits_a_header(value):
            raise BadAddress(f"{what}, for its header {name}, has {BAD_CHARACTER}")
        if value != value.strip():
            raise BadAddress(f"{what}, for its header {name}, begins or ends with a space")
        values.append(value)
        return value

    return PLACEHOLDER.sub(fill, template)


def _field(context: Mapping[str, Any], path: str) -> Any:
    first, *rest = path.split(".")
    value = comparable((context if first == "state" else dict(context)).get(first))
    for key in rest:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _as_text(value: Any, need: str) -> str:
    if value is None or value == "":
        raise BadAddress(f"{need}, which is missing, null or empty")
    if not isinstance(value, str | int | float | Decimal):
        raise BadAddress(f"{need}, which is neither text nor a number")
    return str(value).lower() if isinstance(value, bool) else str(value)
