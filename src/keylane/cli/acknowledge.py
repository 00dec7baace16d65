"""`keylane health --verdict NAME --acknowledge BY`: every run with a verdict, at once."""

from keylane.cli.operator import database
from keylane.cli.output import emit_line, emit_one
from keylane.errors import UsageError
from keylane.messages.verdicts import ACKNOWLEDGEABLE


def acknowledge_all(verdict: str, by: str, dry_run: bool, as_json: bool) -> None:
    from keylane.operations.clearing.acknowledging import acknowledge_listed

    if verdict not in ACKNOWLEDGEABLE:
        raise UsageError(f"Only these can be acknowledged: {', '.join(sorted(ACKNOWLEDGEABLE))}.")
    if not by.strip():
        raise UsageError("--acknowledge needs the name of whoever has seen the verdicts.")
    with database() as db:
        done = acknowledge_listed(db, verdict, by.strip(), dry_run=dry_run)
    if as_json:
        emit_one(done, as_json)
    else:
        emit_line(done.message)
