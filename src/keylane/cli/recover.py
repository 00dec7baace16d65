"""`keylane recover`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from keylane.cli.operator import user
from keylane.cli.output import DirectoryArgument, JsonOption, emit_one, warn

RestoredOption = Annotated[
    bool | None,
    typer.Option(
        "--restored/--not-restored",
        help="Whether PostgreSQL may have forgotten calls that were made. By default it may, "
        "unless all that is found is a lost topic.",
        show_default=False,
    ),
]
RemovedOption = Annotated[
    list[str] | None,
    typer.Option(
        "--removed",
        metavar="AGENT",
        help="An agent that this project has removed, or taken off a connector. Repeatable.",
        show_default=False,
    ),
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only report what each store knows.")]


def recover(
    directory: DirectoryArgument = Path(),
    restored: RestoredOption = None,
    removed: RemovedOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Bring Kafka and PostgreSQL together again after a restore or a loss. Stop all nodes first."""
    from keylane.logs import configure_logs
    from keylane.project.loader import load_project
    from keylane.recovery import procedure
    from keylane.settings import load_settings

    settings = load_settings(directory)
    configure_logs(logging.WARNING)
    if dry_run:
        emit_one(procedure.inspect(settings, restored), as_json)
    else:
        project = load_project(directory)
        report = procedure.recover(settings, project, restored, removed or (), user())
        emit_one(report, as_json)
        if stale := report.get("stale_state_count"):
            warn(
                f"The state of {stale} key(s) is older than their results: the restore has lost "
                "what their latest runs changed. See `keylane state list` before workers start."
            )
