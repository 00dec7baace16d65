"""The inbox, which is all that a named token sees of the dashboard."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from keylane.errors import NotFound
from keylane.operations import control, waits
from keylane.web.api.dead_letters import LetterFilter, letters_page
from keylane.web.context import OPERATOR_ONLY, Stores, Who
from keylane.web.rendering import ASSETS, render
from keylane.web.replies import page_of

owners_router = APIRouter(include_in_schema=False)
router = APIRouter(include_in_schema=False, dependencies=OPERATOR_ONLY)

CARDS = 20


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
            runs = control.list_quarantined(db, before=quarantined, limit=limit)
            lists |= {
                "inbox": waits.count_inbox(db),
                "effects": page_of(unknown, CARDS, "resume_token"),
                "quarantined": page_of(runs, CARDS, "run_id"),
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
