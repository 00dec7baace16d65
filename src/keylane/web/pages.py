"""The dashboard's pages. They only read: their buttons call the API."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Query, Request
from starlette.responses import RedirectResponse, Response

from keylane.errors import NotFound
from keylane.messages.agents import LaneSummary
from keylane.messages.runs import ListedStatus, RunRef
from keylane.messages.verdicts import NEEDS_PERSON, Verdict, VerdictName
from keylane.operations import agents, audit, control, debugging, runs, sessions, verdicts, waits
from keylane.store.database import Database
from keylane.web.api.dead_letters import LetterFilter, letters_page
from keylane.web.formats import link
from keylane.web.rendering import ASSETS, render
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores, Who

owners_router = Router(include_in_schema=False)  # all that a named token sees
router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

ROWS = 50
CARDS = 20
CARDS_OF_EACH_ALARM = 5  # so that a flood of one kind hides no other
ALARMS: tuple[VerdictName, ...] = ("uncertain_effect", "false_success", "stuck", "uncertain")

Offset = Annotated[int, Query(ge=0, le=2**31)]


def _page(request: Request, db: Database, template: str, **values: object) -> Response:
    return render(request, template, inbox=waits.count_inbox(db), **values)


def _verdicts_of(db: Database, found: Sequence[RunRef | LaneSummary]) -> dict[str, Verdict]:
    judged = verdicts.read_verdicts(db, [(each.agent_name, each.run_id) for each in found])
    return {verdict.run_id: verdict for verdict in judged}


@router.get("/")
def overview(request: Request, db: Database) -> Response:
    alarms = [
        verdict
        for name in ALARMS
        for verdict in verdicts.list_verdicts(
            db, verdicts=[name], acknowledged=False, limit=CARDS_OF_EACH_ALARM
        )
    ]
    listed = agents.list_agents(db)
    return _page(
        request,
        db,
        "overview",
        counts=verdicts.count_verdicts(db),
        lagging=verdicts.verdicts_lag(db),
        alarms=alarms,
        states=verdicts.run_states(db, alarms),
        activity=verdicts.recent_activity(db),
        agents=listed,
        lacking=agents.lacking_workers(listed),
    )


@router.get("/verdicts")
def verdicts_page(
    request: Request,
    db: Database,
    verdict: VerdictName | Literal["acknowledged"] | None = None,
    cursor: str | None = None,
) -> Response:
    limit = CARDS if verdict in NEEDS_PERSON else ROWS
    found = verdicts.list_verdicts(
        db,
        verdicts=None if verdict is None or verdict == "acknowledged" else [verdict],
        acknowledged=None if verdict is None else verdict == "acknowledged",
        before=cursor,
        limit=limit + 1,
    )
    page = page_of(found, limit, verdicts.cursor_of)
    counts, states = verdicts.count_verdicts(db), verdicts.run_states(db, found)
    return _page(request, db, "verdicts", chosen=verdict, page=page, counts=counts, states=states)


@router.get("/verdict")
def verdict_page(request: Request, db: Database, workflow_id: str, run_id: str) -> Response:
    """A run that is known only by its receipts, such as one of Temporal's."""
    if not (found := verdicts.read_verdicts(db, [(workflow_id, run_id)])):
        raise NotFound("There is no verdict for that workflow id and run id.")
    if (workflow_id, run_id) in verdicts.run_states(db, found):
        return RedirectResponse(link("/runs", run_id), 303)
    return _page(request, db, "verdict", verdict=found[0])


@router.get("/runs")
def runs_page(
    request: Request,
    db: Database,
    agent: str = "",
    status: ListedStatus | Literal[""] = "",
    key: str = "",
    cursor: str | None = None,
) -> Response:
    if runs.resolve_ids(db, [key.strip()]) and not (agent or status):
        return RedirectResponse(link("/runs", key.strip()), 303)
    filters: dict[str, Any] = {"agent": agent or None, "status": status or None, "key": key or None}
    found = runs.list_runs(db, **filters, before=cursor, limit=ROWS + 1)
    page, judged = page_of(found, ROWS, "run_id"), _verdicts_of(db, found)
    names = runs.agent_names(db)
    return _page(request, db, "runs", agents=names, filters=filters, page=page, verdicts=judged)


@router.get("/runs/{run_id}")
def run_page(request: Request, db: Database, run_id: str) -> Response:
    stored = runs.find(db, run_id)
    run = audit.detail_of(db, stored)
    return _page(
        request,
        db,
        "run",
        run=run,
        state=verdicts.run_state(db, run.run_id),
        verdict=_verdicts_of(db, [run]).get(run.run_id),
        inherited_doubts=waits.inherited_doubts(db, run),
        log=debugging.logged(stored.record.event, stored.journal),
    )


@router.get("/lanes")
def lanes_page(
    request: Request, db: Database, agent: str | None = None, cursor: Offset = 0
) -> Response:
    found = agents.list_lanes(db, agent=agent, offset=cursor, limit=ROWS + 1)
    page = page_of(found, ROWS, lambda _: cursor + ROWS)
    return _page(request, db, "lanes", agent=agent, page=page, verdicts=_verdicts_of(db, found))


@router.get("/sessions")
def sessions_page(
    request: Request, db: Database, agent: str | None = None, cursor: str | None = None
) -> Response:
    found = sessions.list_sessions(db, agent, cursor, ROWS + 1)
    return _page(request, db, "sessions", agent=agent, page=page_of(found, ROWS, "session_id"))


@router.get("/sessions/{session_id}")
def session_page(request: Request, db: Database, stores: Stores, session_id: str) -> Response:
    session = sessions.show_session(db, stores.artifacts, session_id)
    return _page(request, db, "session", session=session)


@router.get("/deployments")
def deployments_page(request: Request, db: Database, cursor: Offset = 0) -> Response:
    found = agents.list_deployments(db, offset=cursor, limit=ROWS + 1)
    page = page_of(found, ROWS, lambda _: cursor + ROWS)
    return _page(request, db, "deployments", page=page, none_alive=agents.none_alive(db))


@router.get("/api/docs")
def api_page(request: Request) -> Response:
    return render(request, "api", specification=request.app.openapi())


@owners_router.get("/inbox")
def inbox_page(
    request: Request,
    stores: Stores,
    who: Who,
    approvals: str | None = None,
    signals: str | None = None,
    effects: str | None = None,
    quarantined: str | None = None,
    letters: str | None = None,
) -> Response:
    """Each parameter is the cursor of its list."""
    limit = CARDS + 1
    with stores.database() as db:
        asked = waits.list_approvals(db, owner=who.owner, after=approvals, limit=limit)
        awaited = waits.list_signals(db, owner=who.owner, after=signals, limit=limit)
        lists: dict[str, object] = {
            "approvals": page_of(asked, CARDS, "resume_token"),
            "signals": page_of(awaited, CARDS, "resume_token"),
        }
        if who.owner is None:
            unknown = waits.list_effects(db, after=effects, limit=limit)
            stopped = control.list_quarantined(db, before=quarantined, limit=limit)
            lists |= {
                "inbox": waits.count_inbox(db),
                "effects": page_of(unknown, CARDS, "resume_token"),
                "quarantined": page_of(stopped, CARDS, "run_id"),
            }
    return render(request, "inbox", letters=letters, **lists)


@router.get("/inbox/dead-letters")
def dead_letters_part(
    request: Request, stores: Stores, cursor: str | None = None, brief: bool = False
) -> Response:
    """Fetched apart from its page, which must not wait on Kafka."""
    letters = stores.letters()
    page = letters_page(letters, LetterFilter(cursor=cursor, limit=CARDS))
    count = sum(not letter.replayed for letter in letters)
    return render(request, "dead_letters", page=page, count=count, brief=brief)


@owners_router.get("/static/{name}")
async def asset(name: str) -> Response:
    if name not in ASSETS:
        raise NotFound("There is no such file.")
    text, media_type = ASSETS[name]
    return Response(text, media_type=media_type)
