"""Dead letters."""

from fastapi import Request
from starlette.responses import Response

from keylane.web.api.dead_letters import LetterFilter, letters_page
from keylane.web.pages.shared import CARDS
from keylane.web.rendering import render
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/inbox/dead-letters")
def dead_letters_part(
    request: Request, stores: Stores, cursor: str | None = None, brief: bool = False
) -> Response:
    """Fetched apart from its page, which must not wait on Kafka."""
    letters = stores.letters()
    page = letters_page(letters, LetterFilter(cursor=cursor, limit=CARDS))
    count = sum(not letter.replayed for letter in letters)
    return render(request, "dead_letters", page=page, count=count, brief=brief)
