"""The tools that start another agent. Their signatures and docstrings are what a model sees."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from keylane.errors import StepFailed
from keylane.project.tools import Tool, tool

Answer = dict[str, Any]
Payload = dict[str, Any] | list[Any] | str
CALL_IS_OVER = "the call that asked for another agent is over, or its run is ending"

# Takes a tool's name and arguments to the run that makes the present call.
listener: ContextVar[Callable[[str, dict[str, Any]], Awaitable[Answer]] | None] = ContextVar(
    "trigger_listener", default=None
)


@tool(idempotent=True)
async def trigger_agent(
    agent_name: str, payload: Payload, wait_for_response: bool = True, timeout_seconds: float = 60
) -> Answer:
    """Run another agent, and get its response.

    The answer has `run_id`, `response` and `status`: completed, failed, cancelled,
    awaiting_approval or timeout. After the last two the agent goes on, so do not start it again.

    Args:
        agent_name: The agent to run.
        payload: Its input: an object, a list or text.
        wait_for_response: If false, the answer comes at once, and has only `run_id`.
        timeout_seconds: How long to wait for the response.
    """
    return await _ask(
        "trigger_agent",
        agent_name=agent_name,
        payload=payload,
        wait_for_response=wait_for_response,
        timeout_seconds=timeout_seconds,
    )


@tool(idempotent=True)
async def trigger_agent_at(
    agent_name: str,
    payload: Payload,
    delay: dict[str, float] | None = None,
    unix_timestamp: float | None = None,
) -> Answer:
    """Schedule a run of an agent, at most 30 days ahead. Give either delay or unix_timestamp.

    Args:
        agent_name: The agent to run.
        payload: Its input: an object, a list or text.
        delay: Days, hours, minutes and seconds from now, under d, h, m and s: {"h": 2, "m": 30}.
        unix_timestamp: When to run it, in seconds since 1970.
    """
    return await _ask(
        "trigger_agent_at",
        agent_name=agent_name,
        payload=payload,
        delay=delay,
        unix_timestamp=unix_timestamp,
    )


async def _ask(name: str, **arguments: Any) -> Answer:
    if not (ask := listener.get()):
        raise StepFailed(
            f"{name} works only within a run's tool, middleware or hook. In a workflow, use "
            "run.agent or run.start. Start a thread that calls it with asyncio.to_thread, or "
            "through contextvars.copy_context().run"
        )
    return await ask(name, arguments)


TRIGGERS = {it.__name__: Tool.own(it.__name__, it) for it in (trigger_agent, trigger_agent_at)}
