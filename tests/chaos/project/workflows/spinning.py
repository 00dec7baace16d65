from tools import destination


async def spins(run, payload):
    if payload.get("fate") == "poison":
        destination.strike("spins", payload)
        while True:
            pass
    return await run.call(destination.read_only)
