from tools import destination


async def fulfil(run, payload):
    await run.call(destination.read_only)
    await run.call(destination.idempotent)
    if payload["n"] % 4 == 0:
        await run.sleep(0.1)
    await run.call(destination.reconciled)
    return await run.call(destination.undeclared)
