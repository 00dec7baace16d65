import base64

from connic.tools import trigger_agent


async def scan(payload: dict, context: dict) -> dict:
    """Have the title page read."""
    page = base64.b64encode(payload["page"].encode()).decode("ascii")
    files = [{"data": page, "mime_type": "text/plain", "name": "page.txt"}]
    result = await trigger_agent(
        "read-page", payload={"message": "What is this?", "files": files}, timeout_seconds=100
    )
    return {"title": result["response"], "status": result["status"]}


def shelve(payload: dict) -> dict:
    """Put a label on a shelf."""
    return {"label": payload["input"]}
