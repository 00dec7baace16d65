"""The child of `keylane dev`: loads one version of the project, and runs every role when told."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from keylane.cli.output import warn
from keylane.errors import KeylaneError, Unreachable
from keylane.local.node_process import Answer
from keylane.project.loader import load_project
from keylane.project.model import Project
from keylane.project.sources import Snapshot
from keylane.scrubbing import remember
from keylane.settings import Settings, settings_from

if TYPE_CHECKING:
    from keylane.node import Node

SLOW_IMPORT_SECONDS = 5


@contextmanager
def running_node(descriptor: int) -> Iterator["Node"]:
    """Answers three requests in turn: to load, to check, and to start."""
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    remember(os.environ)
    try:
        directory, snapshot = parent.recv()
        with _naming_a_slow_import(directory, snapshot):
            project = load_project(directory, snapshot)
        parent.send(Answer([str(warning) for warning in project.warnings]))
        # Slow imports are made now, while Kafka starts or the last version still runs.
        import_module("keylane.worker.service")
        from keylane.node import Node

        variables, replacing = parent.recv()
        settings = settings_from(variables, directory)
        if replacing:
            _check(settings, project)
        parent.send(Answer())
        parent.recv()
        with Node(settings, project=project) as node:
            node.wait_ready()
            parent.send(Answer(node.address))
            yield node
    except KeylaneError as error:
        parent.send(Answer(failure=str(error), exit_status=error.exit_status))
        raise


def _check(settings: Settings, project: Project) -> None:
    """Raise what a node would refuse at its start, and change nothing."""
    from keylane.agents.browser.installation import require_browser
    from keylane.agents.llm.models import Providers
    from keylane.store.database import connect
    from keylane.store.renames import read_names
    from keylane.store.sql import SQL

    require_browser(settings, project)
    Providers(settings, project)
    with suppress(Unreachable), connect(settings) as db:  # the node waits, and checks for itself
        read_names(db).after(project, [agents for (agents,) in db.execute(SQL["deployed_names"])])


@contextmanager
def _naming_a_slow_import(directory: Path, snapshot: Snapshot) -> Iterator[None]:
    """It may be a large library rather than a hang, so it is left to go on."""
    loading, files = threading.get_ident(), {str(directory / f): f for f in snapshot.sources}

    def report() -> None:
        for frame, line in traceback.walk_stack(sys._current_frames()[loading]):
            if file := files.get(frame.f_code.co_filename):
                warn(f"{file}:{line}: still importing after {SLOW_IMPORT_SECONDS} s")
                return

    timer = threading.Timer(SLOW_IMPORT_SECONDS, report)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
