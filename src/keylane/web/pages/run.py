"""One run."""

from fastapi import Request
from starlette.responses import Response

from keylane.operations import audit, debugging, runs, verdicts, waits
from keylane.operations.queries import now
from keylane.store.database import Database
from keylane.web.formats import parsed
from keylane.web.pages.shared import operator_page, verdicts_of
from keylane.web.routing import OPERATOR_ONLY, Router
from keylane.web.timeline import timeline

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

MOST = 200  # of each of its lists
# What only a replay needs of a history line. The run's JSON has it.
BOOKKEEPING = {"anew", "bare", "counted_until", "counts", "handed", "keep", "unseen", "wraps"}


@router.get("/runs/{run_id}")
def run_page(request: Request, db: Database, run_id: str) -> Response:
    stored = runs.find(db, run_id)
    run = audit.detail_of(db, stored)
    return operator_page(
        request,
        db,
        "run",
        run=run,
        state=verdicts.run_state(db, run.run_id),
        verdict=verdicts_of(db, [run]).get(run.run_id),
        signals=waits.signals_of(db, run.run_id),
        inherited_doubts=waits.inherited_doubts(db, run),
        timeline=timeline(stored.record, stored.journal, now(db), MOST),
        most=MOST,
        bookkeeping=BOOKKEEPING,
        parsed=parsed,
        log=debugging.logged(stored.record.event, stored.journal),
    )
