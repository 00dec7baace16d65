"""One run."""

from fastapi import Request
from starlette.responses import Response

from keylane.messages.runs import ChildStatus, RunRef
from keylane.operations import audit, debugging, runs, verdicts, waits
from keylane.operations.queries import now
from keylane.operations.signals.listing import kept_in_lane
from keylane.store.database import Database
from keylane.web.api.runs import children_page
from keylane.web.formats import parsed
from keylane.web.pages.shared import ROWS, operator_page, verdicts_of
from keylane.web.routing import OPERATOR_ONLY, Router
from keylane.web.timeline import timeline

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

MOST = 200  # of each of its lists
# What only a replay needs of a history line. The run's JSON has it.
BOOKKEEPING = {
    "anew",
    "bare",
    "counted_until",
    "counts",
    "handed",
    "keep",
    "rests",
    "unseen",
    "wraps",
}


@router.get("/runs/{run_id}")
def run_page(
    request: Request,
    db: Database,
    run_id: str,
    children: ChildStatus | None = None,
    cursor: str | None = None,
) -> Response:
    stored = runs.find(db, run_id)
    run = audit.detail_of(db, stored)
    page = children_page(db, run.run_id, run.children, children, cursor, ROWS)
    answering = [RunRef(it.answered_by or it.run_id, it.agent_name) for it in page.items]
    return operator_page(
        request,
        db,
        "run",
        run=run,
        state=verdicts.run_state(db, run.run_id),
        verdict=verdicts_of(db, [run]).get(run.run_id),
        signals=waits.signals_of(db, run.run_id),
        kept_signals=kept_in_lane(db, stored.record.event.lane, MOST),
        inherited_doubts=waits.inherited_doubts(db, run),
        timeline=timeline(stored.record, stored.journal, now(db), MOST),
        children=page,
        children_status=children,
        children_verdicts=verdicts_of(db, answering) if answering else {},
        most=MOST,
        bookkeeping=BOOKKEEPING,
        parsed=parsed,
        log=debugging.logged(stored.record.event, stored.journal),
    )
