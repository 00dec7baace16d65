"""What waits for a person."""

from fastapi import Request
from starlette.responses import Response

from keylane.messages.api import MAX_TOTAL
from keylane.operations import control, waits
from keylane.operations.signals import listing
from keylane.web.api.dead_letters import letters_page
from keylane.web.pages.shared import CARDS
from keylane.web.rendering import render
from keylane.web.replies import page_of
from keylane.web.routing import Router, Stores, Who

owners_router = Router(include_in_schema=False)  # a named token sees these too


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
    kept: str | None = None,
) -> Response:
    """Each parameter is the cursor of its list."""
    limit = CARDS + 1
    with stores.database() as db:
        counts = waits.count_inbox(db, who.owner, MAX_TOTAL + 1)
        asked = waits.list_approvals(db, owner=who.owner, after=approvals, limit=limit)
        awaited = waits.list_signals(db, owner=who.owner, after=signals, limit=limit)
        lists: dict[str, object] = {
            "approvals": page_of(asked, CARDS, "cursor", counts["approvals"]),
            "signals": page_of(awaited, CARDS, "cursor", counts["signals"]),
        }
        if who.owner is None:
            unknown = waits.list_effects(db, after=effects, limit=limit)
            stopped = control.list_quarantined(db, before=quarantined, limit=limit)
            unread = listing.list_kept(db, after=kept, limit=limit)
            lists |= {
                "kept": page_of(unread, CARDS, "signal_id", listing.count_kept(db)),
                "effects": page_of(unknown, CARDS, "cursor", counts["effects"]),
                "quarantined": page_of(stopped, CARDS, "run_id", counts["quarantined"]),
                "letters": letters_page(db, letters, CARDS),
            }
    return render(request, "inbox", inbox=counts, **lists)
