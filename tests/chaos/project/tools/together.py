"""Calls that name their own key and `n`, since a tick or a signal is not their run's event."""

from tools import destination

from keylane import tool
from keylane.tools import trigger_agent

MS = 30
LOGGED = 10


async def _call(step, context, key, n):
    event = {"key": key, "n": n, "ms": MS, "sent": 0}
    return await destination.call(step, {**context, "payload": event})


async def write(key: str, n: int, context: dict):
    """Writes the entry `n` of that key."""
    return await _call("undeclared", context, key, n)


@tool(read_only=True)
async def look(key: str, n: int, context: dict):
    return await _call("read_only", context, key, n)


@tool(read_only=True)
async def log(key: str, n: int, context: dict):
    context["state"]["log"] = [*context["state"].get("log", []), n][-LOGGED:]
    return await _call("read_only", context, key, n)


@tool(idempotent=True)
async def relay(key: str, n: int):
    answer = await trigger_agent("triggered", {"key": key, "n": n}, timeout_seconds=3600)
    return answer["response"]
