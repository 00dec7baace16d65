"""Erasing a person: the preview with its button, and the history."""

from typing import Annotated

from fastapi import Query, Request
from starlette.responses import Response

from keylane.operations.erasure import erasing, finding
from keylane.operations.runs import agent_names
from keylane.store.database import Database
from keylane.web.pages.shared import CARDS, operator_page
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/erase")
def erase_page(
    request: Request,
    db: Database,
    stores: Stores,
    key: str = "",
    agent: str = "",
    run: str = "",
    session: str = "",
    cursor: Annotated[int | None, Query(ge=1, le=2**62)] = None,
) -> Response:
    """A `run` or a `session` stands for the person whom it names."""
    if run or session:
        person = finding.person_of_run(db, run) if run else finding.person_of_session(db, session)
        key, agent = person.value or "", person.agent
    agents = [agent] if agent else []
    found = erasing.list_erasures(db, cursor, CARDS + 1)
    return operator_page(
        request,
        db,
        "erase",
        key=key,
        agent=agent,
        agents=sorted({*agent_names(db), *agents}),
        nameless=bool(run or session) and not key.strip(),
        preview=erasing.preview(stores.settings, db, key, agents) if key.strip() else None,
        page=page_of(found, CARDS, "erasure_id", erasing.count_erasures(db)),
        not_keylanes=erasing.NOT_KEYLANES,
    )
