from contextlib import suppress
from datetime import datetime

from tools import together

from keylane import WaitTimeout


async def payee(run, payload):
    """It waits for payments without end, so one that goes astray strands it."""
    key, taken = payload["key"], []
    await run.call(together.look, key=key, n=payload["n"])
    for _ in range(payload["takes"]):
        taken.append((await run.signal("paid"))["n"])
        await run.call(together.write, key=key, n=taken[-1])
    with suppress(WaitTimeout):
        taken.append((await run.signal("tip", timeout=0.3))["n"])
    return taken


async def tick(run, payload):
    second = int(datetime.fromisoformat(payload["triggered_at"]).timestamp())
    await run.call(together.write, key="tick", n=second)
    return second


async def tally(run, payload):
    """The workflow counts, and a tool logs. It answers with the state that it found."""
    found = {"count": run.state.get("count", 0), "log": list(run.state.get("log", []))}
    run.state["count"] = found["count"] + 1
    await run.call(together.log, key=payload["key"], n=payload["n"])
    if payload["n"] % 2:
        await run.sleep(0.1)
    if payload.get("fate") == "fail":
        raise RuntimeError("told to fail")
    return found
