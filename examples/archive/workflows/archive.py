from tools.storage import copy_file, read_back, write_to_device

from keylane import Rejected, Run


async def archive(run: Run, payload: dict) -> dict:
    path, device = payload["path"], payload["device"]
    title = await run.generate(f"Give this recording a short title: {path}")
    copy = await run.call(copy_file, source=path, library=payload["library"])
    try:
        await run.approval(f"Write {title!r} to {device}?", owner="owner", timeout=86400)
    except Rejected:
        return {"title": title, "copy": copy["path"], "slot": None}
    slot = await run.call(write_to_device, source=copy["path"], device=device, title=title)
    if await run.call(read_back, slot=slot) != copy["sha256"]:
        raise ValueError(f"{slot} differs from {copy['path']}")
    return {"title": title, "copy": copy["path"], "slot": slot}
