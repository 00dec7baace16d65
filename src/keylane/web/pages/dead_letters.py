"""Dead letters: their list, and each one whole."""

from base64 import b64decode

from fastapi import Request
from starlette.responses import Response

from keylane.messages.api import MAX_TOTAL
from keylane.messages.dead_letters import Content
from keylane.operations.letters import index, whole
from keylane.operations.letters.marks import cursor_of
from keylane.operations.letters.outcomes import counted, describe
from keylane.operations.letters.shelves import database_if_any
from keylane.store.database import Database
from keylane.web.api.dead_letters import letters_page
from keylane.web.formats import clip
from keylane.web.pages.shared import CARDS, operator_page
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

MAX_SHOWN = 2**21  # characters. The page links to all the bytes


@router.get("/dead-letters")
def dead_letters_page(
    request: Request,
    db: Database,
    agent: str = "",
    settled: bool = False,
    cursor: str | None = None,
) -> Response:
    """Its buttons act on the letters that it has counted, and on no later one."""
    only, newest = agent.strip() or None, index.newest_letter(db)
    page = letters_page(db, cursor, CARDS, only, settled)
    count = page.total if page.total_exact and not settled else index.count_letters(db, only)
    many = f"over {counted(MAX_TOTAL)}" if count > MAX_TOTAL else counted(count)
    return operator_page(
        request,
        db,
        "dead_letters",
        page=page,
        agent=only,
        settled=settled,
        open_letters=many if count and newest else None,
        through=newest and cursor_of(newest),
    )


@router.get("/dead-letters/{letter_id}")
def dead_letter_page(request: Request, stores: Stores, letter_id: str) -> Response:
    with database_if_any(stores.settings) as own:
        letter = whole.show_letter(stores.settings, own, letter_id, kept_up=True)
    with stores.database() as db:
        return operator_page(
            request, db, "dead_letter", letter=letter, shown=_shown, describe=describe
        )


def _shown(content: Content) -> str:
    """Bytes that are no text read best in hexadecimal."""
    text = content.data if content.encoding == "utf-8" else b64decode(content.data).hex(" ")
    return clip(text, MAX_SHOWN)
