"""A project's `tools/script.py`: tools that do what each event's `do` says, and log every call.

`do` has one entry per attempt: "ok", "gate" (wait until the test opens it), "raise", "transient",
"permanent", "stop", "exit", or a number of seconds to block for. With `blocking`, an async tool
blocks its loop at the gate too.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

from keylane import (
    Happened,
    NotHappened,
    PermanentError,
    StopProcessing,
    TransientError,
    progress,
    tool,
)


def _world():
    return Path(os.environ["WORLD"])


def log(what, payload, context=None, **more):
    entry = {"what": what, "id": payload["id"], "at": time.monotonic(), "pid": os.getpid(), **more}
    entry["node"] = os.environ.get("KEYLANE_HTTP_ADDRESS")
    entry["operation_id"] = (context or {}).get("operation_id")
    with (_world() / f"{payload['id']}.log").open("a") as file:
        file.write(json.dumps(entry) + "\n")


def _begin(payload, context):
    log("start", payload, context, token=context.get("token"))
    attempt = (_world() / f"{payload['id']}.log").read_text().count('"start"')
    script = payload.get("do", ["ok"])
    return script[min(attempt, len(script)) - 1]


def _is_shut(payload, action):
    return action == "gate" and not (_world() / f"{payload['id']}.open").exists()


def _end(payload, context, action):
    log("end", payload, context)
    match action:
        case "raise":
            raise ValueError("the line dropped")
        case "transient":
            raise TransientError("busy", retry_after=payload.get("retry_after"))
        case "permanent":
            raise PermanentError("no such account")
        case "stop":
            raise StopProcessing("stopped by the tool")
        case "exit":
            sys.exit(3)
        case "unstorable":
            return object()
    return payload.get("returns", "done")


def _sync(payload, context):
    action = _begin(payload, context)
    while _is_shut(payload, action):
        time.sleep(0.02)
    if isinstance(action, int | float):
        time.sleep(action)
    return _end(payload, context, action)


async def _async(payload, context):
    action = _begin(payload, context)
    while _is_shut(payload, action):
        if payload.get("blocking"):
            time.sleep(0.02)  # the mistake that must not cost the lease
        else:
            await asyncio.sleep(0.02)
    if isinstance(action, int | float):
        time.sleep(action)
    return _end(payload, context, action)


def _look(payload, context):
    log("reconcile", payload, context)
    answers = {"happened": Happened("found"), "not": NotHappened()}
    return answers.get(payload.get("destination"))


def _arrived(result, context):
    return context["payload"]["arrives"]


def plain(payload, context):
    return _sync(payload, context)


async def plain_async(payload, context):
    return await _async(payload, context)


@tool(read_only=True)
def reading(payload, context):
    return _sync(payload, context)


@tool(idempotent=True, settle=0)
def idempotent(payload, context):
    return _sync(payload, context)


@tool(reconcile=_look, settle=0.3)
def reconciled(payload, context):
    return _sync(payload, context)


@tool(verify=_arrived)
def verified(payload, context):
    return _sync(payload, context)


@tool(timeout=0.5)
async def hasty(payload, context):
    return await _async(payload, context)


@tool(timeout=0.5)
def hasty_sync(payload, context):
    return _sync(payload, context)


@tool(idempotent=True, timeout=0.5, settle=0.7)
async def hasty_idempotent(payload, context):
    return await _async(payload, context)


@tool(read_only=True)
def reporting(payload, context):
    """Reports progress in a tight loop until its gate opens: new values, or always the same."""
    log("start", payload, context)
    count = 0
    while _is_shut(payload, "gate"):
        count += 1
        progress("rows", payload.get("value", count))
        time.sleep(0.001)
    return count
