"""Tools that do their worst for an event whose fate is `poison`, and are ordinary for any other."""

import asyncio
import ctypes
import re
import resource
import sys
import threading
import time

from tools import destination

from keylane import progress, tool

COMPANY_SECONDS = 2


def _is_poison(context):
    return context["payload"].get("fate") == "poison"


def _await_company():
    """On a worker, until another run's undeclared write is in flight, if one comes soon enough."""
    deadline = time.monotonic() + COMPANY_SECONDS
    while destination.KIND == "service" and not destination.writing and time.monotonic() < deadline:
        time.sleep(0.002)


def _read(context):
    return asyncio.run(destination.call("read_only", context))


def _crash(name, context):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _await_company()
    destination.strike(name, context["payload"])
    ctypes.string_at(0)


@tool(read_only=True)
async def exits(context: dict, payload: dict | None = None):
    async def leave():
        destination.strike("exits", context["payload"])
        sys.exit(3)

    if _is_poison(context):
        await asyncio.to_thread(_await_company)
        await asyncio.create_task(leave())
    return await destination.call("read_only", context)


async def gathers(context: dict, payload: dict | None = None):
    async def raises():
        await asyncio.sleep(0.01)
        destination.strike("gathers", context["payload"])
        raise ValueError("the line dropped")

    others = [raises()] if _is_poison(context) else []
    return (await asyncio.gather(destination.call("undeclared", context), *others))[0]


@tool(read_only=True)
async def reports(context: dict, payload: dict | None = None):
    if _is_poison(context):
        await asyncio.to_thread(_await_company)
        destination.strike("reports", context["payload"])
        progress("n", 10**5000)
    return await destination.call("read_only", context)


@tool(read_only=True, timeout=0.2)
def hangs(context: dict, payload: dict | None = None):
    destination.strike("hangs", context["payload"])
    threading.Event().wait()


@tool(read_only=True)
def segfaults(context: dict, payload: dict | None = None):
    if _is_poison(context):
        _crash("segfaults", context)
    return _read(context)


@tool(read_only=True)
def backtracks(context: dict, payload: dict | None = None):
    if _is_poison(context):
        _await_company()
        destination.strike("backtracks", context["payload"])
        re.match(r"(a+)+$", "a" * 64 + "!")
    return _read(context)


@tool(read_only=True)
def isolated(context: dict, payload: dict | None = None):
    if _is_poison(context):
        _crash("isolated", context)
    return _read(context)
