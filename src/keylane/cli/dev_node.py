"""The child of `keylane dev`: loads one version of the project, and runs every role when told."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from keylane.errors import KeylaneError, Unreachable
from keylane.local.node_process import Answer
from keylane.project.model import Project
from keylane.scrubbing import remember
from keylane.settings import Settings, settings_from
from keylane.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from keylane.node import Node


@contextmanager
def running_node(descriptor: int) -> Iterator["Node"]:
    """Answers three requests in turn: to load, to check, and to start."""
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    remember(os.environ)
    try:
        directory, snapshot = parent.recv()
        worker = Supervisor(directory, int(os.environ["PYTHONHASHSEED"]), snapshot)
        # Slow imports are made now, while Kafka starts or the last version still runs.
        from keylane.node import Node

        project = worker.load()
        parent.send(Answer([str(warning) for warning in project.warnings]))
        variables, replacing = parent.recv()
        settings = settings_from(variables, directory)
        if replacing:
            worker.prepare(settings)
            _check_names(settings, project)
        parent.send(Answer())
        parent.recv()
        with Node(settings, worker=worker) as node:
            node.wait_ready()
            parent.send(Answer(node.address))
            yield node
    except KeylaneError as error:
        parent.send(Answer(failure=str(error), exit_status=error.exit_status))
        raise


def _check_names(settings: Settings, project: Project) -> None:
    """Raise what a node would refuse at its start, and change nothing."""
    from keylane.store.database import connect
    from keylane.store.renames import read_names
    from keylane.store.sql import SQL

    with suppress(Unreachable), connect(settings) as db:  # the node waits, and checks for itself
        read_names(db).after(project, [agents for (agents,) in db.execute(SQL["deployed_names"])])
