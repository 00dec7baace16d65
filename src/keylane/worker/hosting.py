"""What each process that runs a project's code does around it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from keylane.calls.executor import CallExecutor
from keylane.engine.lifespan import Lifespan
from keylane.journal.logs import listen_to
from keylane.processes.parent import Parent
from keylane.project.loader import load_project
from keylane.project.model import Project
from keylane.scrubbing import remember
from keylane.settings import Settings
from keylane.tracing import current as tracing


def load(parent: Parent) -> Project:
    tracing.start(quiet=True)  # before the project's code can change the variables
    project = load_project(parent.launch.directory, parent.launch.snapshot)
    listen_to(project.directory)
    return project


def settings_of(message: tuple[Any, ...]) -> Settings:
    settings: Settings = message[1]
    remember(settings.variables)
    return settings


@asynccontextmanager
async def lifespan_of(
    project: Project, executor: CallExecutor, stopped: asyncio.Future[Any], stop: Callable[[], Any]
) -> AsyncIterator[None]:
    """Raises `LifespanFailed`. If it ends by itself, `stop` is called first."""
    if not (function := project.code.lifespan):
        async with _traced(executor):
            yield
        return
    lifespan = Lifespan(function, executor)
    try:
        await lifespan.wait_entered(stopped)
        lifespan.on_end(stop)  # no run may start on what it has closed
        async with _traced(executor):
            yield
        lifespan.check()
    finally:
        await lifespan.exit()


@asynccontextmanager
async def _traced(executor: CallExecutor) -> AsyncIterator[None]:
    """By now the project has set up its own tracing, if it has any."""
    if not (tracer := tracing.tracer):
        yield
        return
    tracer.serve_project()
    executor.enter_span = tracer.enter
    try:
        yield
    finally:
        await asyncio.to_thread(tracer.flush)
