"""The outside world: one file, to which every call appends a line as it begins and as it ends.

The line `done` is the effect itself. Nothing here removes a repeat, so every repeat shows.
"""

import asyncio
import mmap
import os
import random
import time
from pathlib import Path

from keylane import Happened, NotHappened, PermanentError, TransientError, tool

RECORD = Path(os.environ["CHAOS_DESTINATION"])
_file = os.open(RECORD, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


async def _call(step, context):
    event = context["payload"]
    ids = context["operation_id"], context["run_id"], context["agent_name"], event["key"]
    call = f"{os.getpid()} {time.monotonic_ns()} {' '.join(ids)} {event['n']} {step}"
    os.write(_file, f"begin {call} 0\n".encode())
    outcome = "refused"
    try:
        await asyncio.sleep(event["ms"] / 1000)
        if event.get("fate") == "fail":
            raise PermanentError("told to fail")
        if random.random() < 0.002:
            raise TransientError("busy")
        outcome = "done"
        return event["n"]
    finally:
        os.write(_file, f"{outcome} {call} {time.monotonic_ns()}\n".encode())


def _find(context: dict):
    needle, calls = context["operation_id"].encode(), {}
    with RECORD.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as record:
        at = record.find(needle)
        while at >= 0:
            what, pid, began = record[record.rfind(b"\n", 0, at) + 1 : at].split()
            calls[int(pid), began] = what
            at = record.find(needle, at + 1)
    if b"done" in calls.values():
        return Happened(context["payload"]["n"])
    unfinished = [pid for (pid, _), what in calls.items() if what == b"begin"]
    return None if any(Path(f"/proc/{pid}").exists() for pid in unfinished) else NotHappened()


@tool(read_only=True)
async def read_only(context: dict, payload: dict | None = None):
    return await _call("read_only", context)


@tool(idempotent=True)
async def idempotent(context: dict, payload: dict | None = None):
    return await _call("idempotent", context)


@tool(reconcile=_find)
async def reconciled(context: dict, payload: dict | None = None):
    return await _call("reconciled", context)


async def undeclared(context: dict, payload: dict | None = None):
    return await _call("undeclared", context)
