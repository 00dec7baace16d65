import asyncio

from tools import destination, payments


async def pay_each(run, payload):
    try:
        for event in payload["_events"]:
            if event["pays"]:
                await run.call(payments.pay, n=event["n"])
        await run.call(destination.read_only)
        await run.sleep(0.2)
    except asyncio.CancelledError:
        await run.call(payments.handler)
        raise
    return payload["n"]


async def pay_newest(run, payload):
    """Its write has the same arguments for every event."""
    try:
        await run.call(destination.reconciled)
        return await run.call(destination.read_only)
    except asyncio.CancelledError:
        await run.call(payments.handler)
        raise
