"""`keylane check` and `keylane init`: the commands that need no service."""

import contextlib
import shlex
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keylane.cli.output import DirectoryArgument, JsonOption, emit_line, emit_one
from keylane.clock import now
from keylane.errors import UsageError
from keylane.printable import printable
from keylane.project import starter
from keylane.project.problems import InvalidProject, Problem

if TYPE_CHECKING:
    from keylane.project.model import Agent, Project


def check(directory: DirectoryArgument = Path(), as_json: JsonOption = False) -> None:
    """Validate a project. This imports its code, and needs no service."""
    from keylane.project.loader import load_project
    from keylane.project.renames import successors
    from keylane.tracing.variables import objection

    untraced = objection()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the project's modules may print
            project = load_project(directory, objections={"max_cost": _unenforceable})
    except InvalidProject as error:
        if as_json:
            _emit_json("error", error.problems)
        raise
    _check_settings(directory, as_json)
    of_settings = [*filter(None, [untraced]), *_unused_rates(directory, project)]
    agents, connectors = list(project.agents), [each.spec.name for each in project.connectors]
    connectors += (ticks := _next_ticks(project))
    renamed = successors(project.agents)
    if as_json:
        _emit_json("warning", project.warnings)
        for cause in of_settings:
            emit_one({"level": "warning", "file": None, "line": None, "cause": cause}, True)
        names = {"agents": agents, "connectors": connectors, "renamed": renamed}
        coming = {"next_ticks": ticks} if ticks else {}
        emit_one({"level": "ok", "deployment": project.deployment, **names, **coming}, True)
        return
    for warning in (*project.warnings, *of_settings):
        emit_line(f"warning: {warning}")
    for earlier, name in renamed.items():
        emit_line(f"{name} takes over the keys, runs and sessions of {earlier}.")
    for name, times in ticks.items():
        emit_line(f"{name} ticks next at {', '.join(times)}.")
    counts = f"{_count(agents, 'agent')}, {_count(connectors, 'connector')}"
    emit_line(f"The project is valid: {counts}, deployment {project.deployment}.")


def _next_ticks(project: "Project") -> dict[str, list[str]]:
    return {
        each.name: [each.cron.local(at).isoformat() for at in islice(each.cron.after(now()), 3)]
        for each in project.schedules
    }


def _check_settings(directory: Path, as_json: bool) -> None:
    from keylane.agents.llm.providers import bad_rate
    from keylane.streams.login.choice import missing_for_login

    if cause := missing_for_login(directory) or bad_rate(directory):
        if as_json:
            emit_one({"level": "error", "file": None, "line": None, "cause": cause}, True)
        raise UsageError(cause)


def _unused_rates(directory: Path, project: "Project") -> list[str]:
    from keylane.agents.llm.providers import unused_rates
    from keylane.settings import load_settings

    try:
        return unused_rates(load_settings(directory), project)
    except UsageError:  # which stops whatever uses that setting
        return []


def _unenforceable(agent: "Agent") -> str | None:
    if not agent.spec.max_cost:
        return None
    from keylane.agents.llm.cost import unenforceable_limit  # it loads the engine

    return unenforceable_limit(agent)


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make it in.")],
) -> None:
    """Make a small working project: an agent, its tool, a connector and a check."""
    for name in starter.write_starter(directory):
        emit_line(f"Wrote {directory / name}")
    for line in (
        "",
        "Start it, with its own Kafka and PostgreSQL:",
        f"  cd {shlex.quote(str(directory))}",
        "  keylane dev",
        "Then, from that folder in a second terminal:",
        f"  keylane send {starter.AGENT} {shlex.quote(starter.EVENT)} --wait",
        "  keylane health",
    ):
        emit_line(line)


def _emit_json(level: str, problems: Iterable[Problem]) -> None:
    for (file, line), cause in problems:
        record = {"level": level, "file": printable(file), "line": line, "cause": printable(cause)}
        emit_one(record, as_json=True)


def _count(names: list[str], noun: str) -> str:
    return f"{len(names)} {noun}{'' if len(names) == 1 else 's'}"
