"""The entry point: gathers the commands, and turns known failures into messages."""

import gc
import sys

import typer

from keylane.cli import (
    agents,
    connectors,
    dead_letters,
    erase,
    health,
    project,
    recover,
    run,
    runs,
    search,
    send,
    sessions,
    waits,
)
from keylane.cli.state import commands as state
from keylane.errors import KeylaneError
from keylane.garbage import THRESHOLDS
from keylane.scrubbing import ScrubbedStream

app = typer.Typer(
    help="Run agents and plain functions on Kafka events.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.demo)
app.command()(project.init)
app.command()(project.check)
app.command()(run.dev)
app.command()(run.run)
app.command()(send.send)
app.command()(search.search)
app.add_typer(runs.app, name="runs")
app.add_typer(agents.app, name="agents")
app.command()(agents.lanes)
app.add_typer(connectors.app, name="connectors")
app.add_typer(agents.deployments, name="deployments")
app.add_typer(waits.approvals, name="approvals")
app.command()(waits.signal)
app.add_typer(waits.signals, name="signals")
app.add_typer(waits.effects, name="effects")
app.add_typer(sessions.app, name="sessions")
app.add_typer(state.app, name="state")
app.add_typer(dead_letters.app, name="dead-letters")
app.command()(erase.erase)
app.command()(health.health)
app.command()(recover.recover)


def main() -> None:
    sys.stderr = ScrubbedStream(sys.stderr)  # also for the traceback of a crash
    gc.set_threshold(*THRESHOLDS)  # a command spends most of its time on imports
    try:
        app()
    except KeylaneError as error:
        print(f"keylane: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # or Python looks through it all once more as it exits
