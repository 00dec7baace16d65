"""What several pages need."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query, Request
from starlette.responses import Response

from keylane.messages.agents import LaneSummary
from keylane.messages.runs import RunRef
from keylane.messages.verdicts import Verdict
from keylane.operations import verdicts, waits
from keylane.store.database import Database
from keylane.web.rendering import render

ROWS = 50
CARDS = 20

Offset = Annotated[int, Query(ge=0, le=2**31)]


def operator_page(request: Request, db: Database, template: str, **values: object) -> Response:
    return render(request, template, inbox=waits.count_inbox(db), **values)


def verdicts_of(db: Database, found: Sequence[RunRef | LaneSummary]) -> dict[str, Verdict]:
    judged = verdicts.read_verdicts(db, [(each.agent_name, each.run_id) for each in found])
    return {verdict.run_id: verdict for verdict in judged}
