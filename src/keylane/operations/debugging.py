"""What a run's code logged, and the tracebacks of its failures."""

from collections.abc import Sequence

import msgspec

from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.messages.audit import LoggedLine, TracebackDetail
from keylane.messages.commands import Event
from keylane.operations.runs import find
from keylane.store.database import Database


def tracebacks(rows: Sequence[e.Row]) -> list[TracebackDetail]:
    """Oldest first. Of attempts that failed alike, the last."""
    found: dict[tuple[object, ...], TracebackDetail] = {}
    for row in rows:
        raised = row.tracebacks if isinstance(row, e.Checkpoint) else ()
        if isinstance(row, e.Note):
            raised = msgspec.convert(row.detail.get("tracebacks", ()), tuple[e.Traceback, ...])
        for each in raised:
            same = each.step, each.source, each.text
            found.pop(same, None)
            found[same] = TracebackDetail(to_datetime(each.at), *same)
    return list(found.values())


def logged(event: Event, rows: Sequence[e.Row]) -> list[LoggedLine]:
    lines, names = [], dict[int | None, str]()
    for row in (each for each in rows if isinstance(each, e.Checkpoint)):
        for entry in row.entries:  # as they were then: a migration numbers the steps anew
            steps = [step.asked for step in entry.steps] if type(entry) is e.Rewritten else [entry]
            names |= {it.step: it.name or it.kind for it in steps if isinstance(it, e.Asked)}
        for line in row.log:
            where = event.run_id, event.agent, line.step, names.get(line.step)
            lines.append(
                LoggedLine(to_datetime(line.at), line.level, *where, line.logger, line.text)
            )
    return lines


def run_log(db: Database, run_id: str) -> list[LoggedLine]:
    run = find(db, run_id)
    return logged(run.record.event, run.journal)
