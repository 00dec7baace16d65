"""Each child answers with its run's id, which its parent cannot make up."""

import asyncio

from tools import together

KEYS = "abc"  # that the children of all families share
DELAY = 2


async def parent(run, payload):
    """Its first line has its fate."""
    n, fate = payload["serial"] * len(KEYS), payload.get("fate")
    own = {"key": KEYS[payload["serial"] % len(KEYS)], "n": n}
    delayed = await run.start("delayed", own, delay=DELAY)
    lines = [{"key": key, "n": n + place} for place, key in enumerate(KEYS)]
    lines[0]["fate"] = fate
    answers = await asyncio.gather(*(run.agent("line", line) for line in lines))
    triggered = await run.call(together.relay, **own)
    await run.call(together.look, key=payload["key"], n=payload["n"])
    return {"run": run.id, "awaited": [*answers, triggered], "delayed": delayed}


async def line(run, payload):
    own = {"key": payload["key"], "n": payload["n"]}
    await run.call(together.write, **own)
    part = await run.agent("part", payload)
    await run.call(together.look, **own)
    if payload.get("fate") == "retry" and "retry_of" not in run.context:
        raise RuntimeError("told to fail")
    return {"run": run.id, "awaited": [part]}


async def leaf(run, payload):
    await run.call(together.write, key=payload["key"], n=payload["n"])
    if payload.get("fate") in ("cancel", "cancel-late"):
        await run.sleep(3600)
    return {"run": run.id, "awaited": []}
