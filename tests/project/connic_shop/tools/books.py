import logging

from connic import StopProcessing, ToolFile
from connic.tools import trigger_agent_at

from tools._catalogue import BOOKS, PICTURE

logger = logging.getLogger(__name__)


def find_book(book_id: str, context) -> dict:
    """Look up a book.

    Args:
        book_id: Its number, such as B-1.
    """
    logger.info("looking up %s", book_id)
    context["lookups"] = context.get("lookups", 0) + 1
    return BOOKS[book_id]


async def cover(book_id):
    """Show a book's cover."""
    return ["The front:", ToolFile(mime_type="image/png", name=f"{book_id}.png", data=PICTURE)]


def close_desk() -> str:
    """End the conversation, and tell nobody."""
    raise StopProcessing("The desk is closed.", publish_outbound=False)


async def remind(days_late: int) -> dict:
    """Work out a fee in a moment."""
    return await trigger_agent_at("late-fee", payload={"days": days_late}, delay={"s": 1})
