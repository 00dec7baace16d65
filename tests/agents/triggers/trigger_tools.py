"""A project's `tools/asking.py`. Each tool makes the triggers that its payload lists."""

import asyncio
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import SecretStr

from keylane import TransientError, tool
from keylane.tools import trigger_agent, trigger_agent_at


def _is_first(what, context):
    mark = Path(os.environ["WORLD"], f"{context['payload']['id']}.{what}")
    return not (mark.exists() or mark.touch())


def _one(arguments):
    is_later = {"delay", "unix_timestamp"} & arguments.keys()
    return (trigger_agent_at if is_later else trigger_agent)(**arguments)


async def _all(payload, context):
    asks, then = payload["asks"], payload.get("then")
    again = then and not _is_first("tried", context)
    if payload.get("unsteady"):
        asks = [each | {"payload": {"nonce": str(uuid.uuid4())}} for each in asks]
    if payload.get("secret"):
        asks = [each | {"payload": {"key": SecretStr("hush")}} for each in asks]
    order = -1 if again else 1
    answers = (await asyncio.gather(*map(_one, asks[::order])))[::order]
    if then and not again:
        if then == "hang":
            _is_first("hanging", context)
            await asyncio.sleep(600)
        raise TransientError("not now") if then == "stumble" else ValueError("broken")
    return answers


@tool(idempotent=True)
async def in_a_task(payload: dict, context: dict) -> list:
    return await _all(payload, context)


@tool(idempotent=True)
def in_a_thread(payload: dict, context: dict) -> list:
    return asyncio.run(_all(payload, context))


@tool(read_only=True)
async def reading(payload: dict, context: dict) -> list:
    return await _all(payload, context)


def in_a_pool(payload: dict, context: dict) -> list:
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: asyncio.run(_all(payload, context))).result()


@tool(idempotent=True)
async def impatient(payload: dict, context: dict) -> str:
    try:
        await asyncio.wait_for(_all(payload, context), 0.3)
    except TimeoutError:
        return "gave up"
    return "answered"


@tool(idempotent=True)
def echo(payload: dict) -> dict:
    """The child. It waits for a file, if it is told of one."""
    while (gate := payload.get("gate")) and not Path(os.environ["WORLD"], gate).exists():
        time.sleep(0.02)
    return payload


@tool(read_only=True)
def fail_once(payload: dict, context: dict) -> str:
    if not context.get("retry_of"):
        raise ValueError("broken")
    return "mended"
