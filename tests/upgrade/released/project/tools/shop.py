"""Tools that log each call. The samples were written with this code, so it does not change."""

import asyncio
import json
import os
import time
from pathlib import Path

from keylane import Happened, NotHappened, PermanentError, TransientError, tool


def _calls(context):
    calls = map(json.loads, Path(os.environ["CALLS"]).read_text().splitlines())
    return [call for call in calls if call["operation_id"] == context["operation_id"]]


def write(what: str, context: dict) -> dict:
    """Write something down."""
    event = context["payload"]
    call = {"id": event["id"], "what": what, "operation_id": context["operation_id"]}
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(json.dumps(call) + "\n")
    if event.get("hang") == what and os.environ.get("HANG"):
        time.sleep(3600)
    return {"id": event["id"], "wrote": what}


def handle(payload: dict, context: dict) -> dict:
    return write("handle", context)


def file_away(payload: dict, context: dict) -> dict:
    return write("file away", context)


def look(context: dict):
    return Happened({"reconciled": True}) if _calls(context) else NotHappened()


@tool(reconcile=look)
def reconcilable(payload: dict, context: dict) -> dict:
    return write("handle", context)


@tool(idempotent=True)
def idempotent(payload: dict, context: dict) -> dict:
    return write("handle", context)


@tool(read_only=True)
async def dawdle(payload: dict) -> None:
    await asyncio.sleep(3600)


def large(context: dict) -> str:
    write("large", context)
    return "A line of a long text.\n" * 3000


def refuse_until_retried(context: dict) -> None:
    if "retry_of" not in context:
        raise PermanentError("not this time")


def busy_at_first(context: dict) -> None:
    if not _calls(context):
        write("busy", context)
        raise TransientError("busy")
