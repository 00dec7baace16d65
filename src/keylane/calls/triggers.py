"""How `trigger_agent` gets from users' code, on whatever loop, to its run on the worker's."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from keylane.journal.values import encode_unmasked
from keylane.project.builtin.triggers import Answer

# Given the tool's name and its arguments as JSON. It raises only `StepFailed`.
OnTrigger = Callable[[str, bytes], Coroutine[Any, Any, Answer]]


async def ask_run(
    loop: asyncio.AbstractEventLoop, on_trigger: OnTrigger, name: str, arguments: dict[str, Any]
) -> Answer:
    work = on_trigger(name, encode_unmasked(arguments, f"the call to {name}"))
    # With the call's own context, the engine's log lines would count as the tool's.
    asked = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop)
    return await asyncio.wrap_future(asked)
