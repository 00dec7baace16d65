"""The dashboard's pages. They only read: their buttons call the API."""

from operator import itemgetter
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from starlette.responses import RedirectResponse, Response

from keylane.errors import NotFound
from keylane.messages.verdicts import NEEDS_PERSON, VerdictName
from keylane.operations import agents, audit, runs, sessions, verdicts
from keylane.operations.waits import count_inbox
from keylane.web.context import OPERATOR_ONLY, Stores
from keylane.web.formats import link
from keylane.web.rendering import render
from keylane.web.replies import page_of

router = APIRouter(include_in_schema=False, dependencies=OPERATOR_ONLY)

ROWS = 50
CARDS = 20
CARDS_OF_EACH_ALARM = 5  # so that a flood of one kind hides no other
ALARMS: tuple[VerdictName, ...] = ("uncertain_effect", "false_success", "stuck", "uncertain")

Offset = Annotated[int, Query(ge=0, le=2**31)]


@router.get("/")
def overview(request: Request, stores: Stores) -> Response:
    with stores.database() as db:
        alarms = [
            verdict
            for name in ALARMS
            for verdict in verdicts.list_verdicts(
                db, verdicts=[name], acknowledged=False, limit=CARDS_OF_EACH_ALARM
            )
        ]
        return render(
            request,
            "overview",
            inbox=count_inbox(db),
            counts=verdicts.count_verdicts(db),
            lagging=verdicts.verdicts_lag(db),
            alarm_names=ALARMS,
            alarms=alarms,
            standings=verdicts.standings(db, alarms),
            activity=verdicts.recent_activity(db),
            agents=agents.list_agents(db),
        )


@router.get("/verdicts")
def verdicts_page(
    request: Request,
    stores: Stores,
    verdict: VerdictName | Literal["acknowledged"] | None = None,
    cursor: str | None = None,
) -> Response:
    as_cards = verdict in NEEDS_PERSON
    limit = CARDS if as_cards else ROWS
    with stores.database() as db:
        found = verdicts.list_verdicts(
            db,
            verdicts=None if verdict is None or verdict == "acknowledged" else [verdict],
            acknowledged=None if verdict is None else verdict == "acknowledged",
            before=cursor,
            limit=limit + 1,
        )
        return render(
            request,
            "verdicts",
            inbox=count_inbox(db),
            counts=verdicts.count_verdicts(db),
            chosen=verdict,
            as_cards=as_cards,
            page=page_of(found, limit, verdicts.cursor_of),
            standings=verdicts.standings(db, found),
        )


@router.get("/verdict")
def verdict_page(request: Request, stores: Stores, workflow_id: str, run_id: str) -> Response:
    """A run that only its receipts tell of, such as one of Temporal's."""
    with stores.database() as db:
        if not (found := verdicts.read_verdicts(db, [(workflow_id, run_id)])):
            raise NotFound("There is no verdict for that workflow id and run id.")
        if (workflow_id, run_id) in verdicts.standings(db, found):
            return RedirectResponse(link("/runs", run_id), 303)
        return render(request, "verdict", inbox=count_inbox(db), verdict=found[0])


@router.get("/runs")
def runs_page(
    request: Request,
    stores: Stores,
    agent: str = "",
    status: runs.ListedStatus | Literal[""] = "",
    key: str = "",
    cursor: str | None = None,
) -> Response:
    with stores.database() as db:
        if runs.resolve_ids(db, [key.strip()]) and not (agent or status):
            return RedirectResponse(link("/runs", key.strip()), 303)
        found = runs.list_runs(
            db,
            agent=agent or None,
            status=status or None,
            key=key or None,
            before=cursor,
            limit=ROWS + 1,
        )
        judged = verdicts.read_verdicts(db, map(itemgetter("agent_name", "run_id"), found))
        return render(
            request,
            "runs",
            inbox=count_inbox(db),
            agent_names=runs.agent_names(db),
            filters={"agent": agent or None, "status": status or None, "key": key or None},
            page=page_of(found, ROWS, itemgetter("run_id")),
            verdicts={verdict.run_id: verdict for verdict in judged},
        )


@router.get("/runs/{run_id}")
def run_page(request: Request, stores: Stores, run_id: str) -> Response:
    with stores.database() as db:
        run = audit.show_run(db, run_id)
        judged = verdicts.read_verdicts(db, [(run["agent_name"], run["run_id"])])
        return render(
            request,
            "run",
            inbox=count_inbox(db),
            run=run,
            standing=verdicts.standing(db, run["run_id"]),
            verdict=judged[0] if judged else None,
        )


@router.get("/lanes")
def lanes_page(
    request: Request, stores: Stores, agent: str | None = None, cursor: Offset = 0
) -> Response:
    with stores.database() as db:
        found = agents.list_lanes(db, agent=agent, offset=cursor, limit=ROWS + 1)
        judged = verdicts.read_verdicts(db, map(itemgetter("agent_name", "run_id"), found))
        return render(
            request,
            "lanes",
            inbox=count_inbox(db),
            agent=agent,
            page=page_of(found, ROWS, lambda _: cursor + ROWS),
            verdicts={verdict.run_id: verdict for verdict in judged},
        )


@router.get("/sessions")
def sessions_page(
    request: Request, stores: Stores, agent: str | None = None, cursor: str | None = None
) -> Response:
    with stores.database() as db:
        found = sessions.list_sessions(db, agent, cursor, ROWS + 1)
        page = page_of(found, ROWS, itemgetter("session_id"))
        return render(request, "sessions", inbox=count_inbox(db), agent=agent, page=page)


@router.get("/sessions/{session_id}")
def session_page(request: Request, stores: Stores, session_id: str) -> Response:
    with stores.database() as db:
        session = sessions.show_session(db, session_id)
        return render(request, "session", inbox=count_inbox(db), session=session)


@router.get("/deployments")
def deployments_page(request: Request, stores: Stores, cursor: Offset = 0) -> Response:
    with stores.database() as db:
        found = agents.list_deployments(db, offset=cursor, limit=ROWS + 1)
        page = page_of(found, ROWS, lambda _: cursor + ROWS)
        return render(request, "deployments", inbox=count_inbox(db), page=page)


@router.get("/api/docs")
def api_page(request: Request) -> Response:
    return render(request, "api", specification=request.app.openapi())
