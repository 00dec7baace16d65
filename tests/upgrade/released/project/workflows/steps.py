"""A workflow that takes the steps that its event lists."""

from tools.shop import busy_at_first, large, refuse_until_retried, write

from keylane import Run

CENTURY = 100 * 365 * 86400


async def follow(run: Run, payload: dict) -> dict:
    outcomes = []
    for step in payload["steps"]:
        match step.split():
            case ["large"]:
                outcomes.append(len(await run.call(large)))
            case ["refuse"]:
                await run.call(refuse_until_retried)
            case ["busy"]:
                await run.call(busy_at_first)
            case ["generate"]:
                outcomes.append(await run.generate("Say something."))
            case ["approval"]:
                outcomes.append((await run.approval("Go on?", timeout=CENTURY))["by"])
            case ["signal", name]:
                outcomes.append(await run.signal(name, timeout=CENTURY))
            case ["sleep", seconds]:
                await run.sleep(int(seconds))
            case ["file", name]:
                await run.file(name)
            case _:
                outcomes.append((await run.call(write, what=step))["wrote"])
    return {"id": payload["id"], "outcomes": outcomes}
