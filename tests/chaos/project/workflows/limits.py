from tools import destination, limited


async def ask(run, payload):
    """Each call shows the earliest time at which the next step can have asked for its turn."""
    await run.call(destination.read_only)
    await run.call(limited.undeclared)
    return int(await run.generate(f"{payload['agent']} {payload['key']} {payload['n']}"))
