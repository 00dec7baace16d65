"""The outside world: one file, to which every call appends a line as it begins and as it ends.

The line `done` is the effect itself. Nothing here removes a repeat, so every repeat shows.
In a second file each of a node's processes says that it starts, that it exits, when a poison
strikes in it, and which events a call of a flow-control agent was given.
"""

import asyncio
import atexit
import mmap
import os
import random
import re
import sys
import time
from pathlib import Path

from keylane import Happened, NotHappened, PermanentError, TransientError, tool

PIDS = 10**7
RECORD = Path(os.environ["CHAOS_DESTINATION"])
_file = os.open(RECORD, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
_module = re.search(r"keylane\.worker\.(\w+)", " ".join(sys.orig_argv))
KIND = _module and _module[1]  # of this process
writing = set()  # the undeclared calls in flight that take long enough to be cut off


def _unique(pid):
    """With its start time in front, since the system may give a pid out again within a seed."""
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return int(started) * PIDS + pid


ME = _unique(os.getpid())


def note(what, *more):
    with Path(os.environ["CHAOS_PROCESSES"]).open("a") as file:
        file.write(" ".join(map(str, (what, ME, time.monotonic_ns(), *more))) + "\n")


def strike(poison, event):
    note("strike", poison, event["key"], event["n"])


if KIND and "CHAOS_NODE" in os.environ:
    note("start", KIND, _unique(os.getppid()), os.environ["CHAOS_NODE"])
    atexit.register(note, "exit")


async def call(step, context, n=None):
    """`n` names one of a run's several events."""
    event = context["payload"]
    ids = context["operation_id"], context["run_id"], context["agent_name"], event["key"]
    if "sent" in event:
        note("handed", *ids[1:], event["n"], *(each["n"] for each in event.get("_events", [event])))
    if n is not None:
        event = event | {"n": n}
    line = f"{ME} {time.monotonic_ns()} {' '.join(ids)} {event['n']} {step}"
    os.write(_file, f"begin {line} 0\n".encode())
    outcome = "refused"
    if step == "undeclared" and event["ms"] >= 10:
        writing.add(line)
    try:
        await asyncio.sleep((step == "read_only" and event.get("thinks")) or event["ms"] / 1000)
        if event.get("fate") == "fail":
            raise PermanentError("told to fail")
        if random.random() < 0.002:
            raise TransientError("busy")
        outcome = "done"
        return event["n"]
    finally:
        writing.discard(line)
        os.write(_file, f"{outcome} {line} {time.monotonic_ns()}\n".encode())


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
    unfinished = [pid % PIDS for (pid, _), what in calls.items() if what == b"begin"]
    return None if any(Path(f"/proc/{pid}").exists() for pid in unfinished) else NotHappened()


@tool(read_only=True)
async def read_only(context: dict, payload: dict | None = None):
    return await call("read_only", context)


@tool(idempotent=True)
async def idempotent(context: dict, payload: dict | None = None):
    return await call("idempotent", context)


@tool(reconcile=_find)
async def reconciled(context: dict, payload: dict | None = None):
    return await call("reconciled", context)


async def undeclared(context: dict, payload: dict | None = None):
    return await call("undeclared", context)
