"""The entry point: gathers the commands, and turns known failures into messages."""

import sys

import typer

from keylane.cli import dead_letters, health, project, run, send
from keylane.errors import KeylaneError

app = typer.Typer(
    help="Run agents and plain functions on Kafka events.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(project.init)
app.command()(project.check)
app.command()(run.dev)
app.command()(run.run)
app.command()(send.send)
app.add_typer(dead_letters.app, name="dead-letters")
app.command()(health.health)


def main() -> None:
    try:
        app()
    except KeylaneError as error:
        print(f"keylane: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
