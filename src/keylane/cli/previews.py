"""`--dry-run`: what an action on runs would take and leave."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from keylane.cli.operator import database, once_arrived
from keylane.cli.output import emit_line, emit_one, warn

if TYPE_CHECKING:
    from keylane.operations.finding.filters import RunFilter

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only count the runs that it would take and leave.")
]


def emit_preview(action: Any, wanted: "RunFilter", as_json: bool) -> None:
    from keylane.operations.bulk.previews import dry_run

    with database() as db:
        counted = dry_run(db, wanted, action)
    if as_json:
        emit_one(counted, as_json)
    else:
        emit_line(counted.message)


def preview_named(action: Any, run_ids: list[str], as_json: bool) -> None:
    from keylane.operations.finding.filters import RunFilter
    from keylane.operations.runs import no_such_run, resolve_ids

    with database() as db:
        real = resolve_ids(db, [once_arrived(db, run_id) for run_id in run_ids])
    unknown = [run_id for run_id in run_ids if run_id not in real]
    for run_id in unknown:
        warn(str(no_such_run(run_id)))
    emit_preview(action, RunFilter(ids=list(real.values())), as_json)
    if unknown:
        raise typer.Exit(1)
