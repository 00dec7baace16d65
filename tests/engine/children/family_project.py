"""Agents that do what their payloads say, for the tests of child runs."""

import yaml

WORKFLOWS = """
import asyncio
from decimal import Decimal

from pydantic import BaseModel
from tools import steps

from keylane import StepFailed


class Line(BaseModel):
    sku: str
    price: Decimal


async def _do(run, what, *terms):
    match what:
        case "agent":
            return await run.agent(*terms)
        case "start":
            return await run.start(*terms)
        case "write":
            return await run.call(steps.write, *terms)
        case "fail_until":
            return await run.call(steps.fail_until, *terms)
        case "hold":
            return await run.call(steps.hold, *terms)
        case "file":
            return await run.call(steps.make_file, *terms)
        case "signal":
            return await run.signal(*terms)
        case "approval":
            return bool(await run.approval(*terms))
        case "sleep":
            return await run.sleep(*terms)
        case "context":
            return run.context.get(*terms)
        case "big":
            return "x" * terms[0]
        case "length":
            return len(await _do(run, *terms))
        case "repr":
            return repr(await _do(run, *terms))
        case "all":
            return await asyncio.gather(*(_do(run, *each) for each in terms))
        case "within":
            try:
                return await asyncio.wait_for(_do(run, *terms[1:]), terms[0])
            except TimeoutError:
                return "too late"
        case "keep":
            got = await _do(run, *terms)
            try:
                await run.signal("never")
            finally:
                await run.call(steps.write, f"undo{got}".replace(" ", ""))
        case "try":
            try:
                return await _do(run, *terms)
            except StepFailed as error:
                return f"caught: {error}"
        case "undoing":
            done = []
            try:
                for each in terms[1:]:
                    done.append(await _do(run, *each))
            except BaseException:
                await _do(run, *terms[0])
                raise
            return done
    raise ValueError(what)


async def obey(run, payload):
    return [await _do(run, *each) for each in payload.get("do", [])]


async def count(run, payload):
    await obey(run, payload)
    return [each["n"] for each in payload["_events"]]


async def first(run, payload):
    return await obey(run, payload["_events"][0])


async def price(run, line: Line):
    return line


async def descend(run, payload):
    return await run.agent("descend", payload)
"""

TOOLS = """
import asyncio
import os
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from keylane import PermanentError, tool


def _folder():
    return Path(os.environ["WORLD"])


@tool
def write(name: str):
    with (_folder() / "writes").open("a") as writes:
        writes.write(f"{name}\\n")
    return name


@tool(read_only=True)
def fail_until(name: str):
    if not (_folder() / name).exists():
        raise PermanentError(f"{name} is missing")


@tool(read_only=True)
async def hold(name: str):
    (_folder() / f"{name}.held").touch()
    while not (_folder() / name).exists():
        await asyncio.sleep(0.02)


@tool(read_only=True)
def make_file(name: str):
    (path := _folder() / name).write_text("content")
    return path


@tool(read_only=True)
def quote(payload: dict):
    @dataclass
    class Local:
        size: int

    return {"price": Decimal("1.50")} if payload else Local(1)


@tool(read_only=True)
def double(payload: dict):
    return payload["n"] * 2
"""

AGENTS = {
    "parent": {"workflow": "family.obey", "tenant": {"key": "tenant"}, "max_concurrent_runs": 1},
    "child": {"workflow": "family.obey"},
    "dropper": {"workflow": "family.obey", "concurrency": {"key": "key", "on_conflict": "drop"}},
    "newest": {"workflow": "family.obey", "concurrency": {"key": "key", "on_conflict": "coalesce"}},
    "batcher": {
        "workflow": "family.count",
        "concurrency": {"key": "key", "on_conflict": "collect"},
    },
    "restarter": {
        "workflow": "family.count",
        "concurrency": {"key": "key", "on_conflict": "collect", "restart": True},
    },
    "slow": {"workflow": "family.obey", "max_concurrent_runs": 1},
    "hasty": {"workflow": "family.obey", "timeout": 5},
    "pricer": {"workflow": "family.price"},
    "descend": {"workflow": "family.descend"},
    "quoter": {"type": "tool", "tool_name": "steps.quote"},
    "restless": {
        "workflow": "family.first",
        "concurrency": {"key": "key", "on_conflict": "collect", "restart": True},
    },
    "doubler": {"type": "tool", "tool_name": "steps.double"},
}


def files():
    common = {"type": "workflow", "max_concurrent_runs": 20, "concurrency": {"key": "key"}}
    agents = {
        f"agents/{name}.yaml": yaml.safe_dump({"name": name, "description": name} | common | own)
        for name, own in AGENTS.items()
    }
    return agents | {"workflows/family.py": WORKFLOWS, "tools/steps.py": TOOLS}


def do(*steps, **fields):
    return {"do": steps, **fields}


def child(*steps, agent="child", **fields):
    return ["agent", agent, do(*steps, **fields)]


def writes(folder):
    path = folder / "writes"
    return path.read_text().split() if path.exists() else []
