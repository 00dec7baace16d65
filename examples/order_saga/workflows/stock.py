from typing import Literal

from pydantic import BaseModel, PositiveInt

from keylane import Run


class Change(BaseModel):
    action: Literal["receive", "hold", "release", "take"]
    sku: str
    quantity: PositiveInt
    line: str = ""


async def change(run: Run, asked: Change) -> dict[str, int]:
    """A product has one run at a time, so two orders never get the same last item."""
    free, held = run.state.get("free", 0), run.state.setdefault("held", {})
    match asked.action:
        case "receive":
            free += asked.quantity
        case "hold" if asked.quantity > free:
            raise ValueError(f"{asked.sku} has {free} free, and {asked.quantity} were ordered")
        case "hold":
            held[asked.line] = asked.quantity
            free -= asked.quantity
        case "release":
            free += held.pop(asked.line, 0)
        case "take":
            del held[asked.line]
    run.state["free"] = free
    return {"free": free}
