"""The overview."""

from fastapi import Request
from starlette.responses import Response

from keylane.messages.verdicts import VerdictName
from keylane.operations import agents, verdicts
from keylane.operations.finding.counts import list_failures
from keylane.operations.schedules.listing import overdue_names
from keylane.store.database import Database
from keylane.web.pages.shared import operator_page
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

CARDS_OF_EACH_ALARM = 5  # so that a flood of one kind hides no other
FAILURE_GROUPS = 10
ALARMS: tuple[VerdictName, ...] = ("uncertain_effect", "false_success", "stuck", "uncertain")


@router.get("/")
def overview(request: Request, db: Database, stores: Stores) -> Response:
    alarms = [
        verdict
        for name in ALARMS
        for verdict in verdicts.list_verdicts(
            db, verdicts=[name], acknowledged=False, limit=CARDS_OF_EACH_ALARM
        )
    ]
    listed = agents.list_agents(db)
    return operator_page(
        request,
        db,
        "overview",
        counts=verdicts.count_verdicts(db),
        lagging=verdicts.verdicts_lag(db),
        alarms=alarms,
        failures=list_failures(db, limit=FAILURE_GROUPS),
        states=verdicts.run_states(db, alarms),
        activity=verdicts.recent_activity(db),
        agents=listed,
        warnings=stores.connectors.warnings(),
        overdue=overdue_names(db),
        kafka_trouble=stores.connectors.trouble,
        lacking=agents.lacking_workers(listed),
    )
