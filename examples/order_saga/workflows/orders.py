import asyncio

from pydantic import BaseModel, PositiveInt
from tools.warehouse import ship

from keylane import Run

PAYMENT_SECONDS = 86400


class Line(BaseModel):
    sku: str
    quantity: PositiveInt


class Order(BaseModel):
    id: str
    cents: PositiveInt
    lines: list[Line]


async def fulfil(run: Run, order: Order) -> dict[str, str]:
    try:
        await change_stock(run, order, "hold")
        payment = await run.signal("paid", owner="payments", timeout=PAYMENT_SECONDS)
        if payment["cents"] != order.cents:
            raise ValueError(f"{payment['cents']} cents were paid, and {order.cents} are due")
        parcel = await run.call(ship, order.id, payment["payment_id"], order.cents)
    except (Exception, asyncio.CancelledError):
        await change_stock(run, order, "release")
        raise
    await asyncio.gather(*(run.start("stock", change) for change in changes(order, "take")))
    return {"order": order.id, "parcel": parcel}


def changes(order: Order, action: str) -> list[dict[str, object]]:
    return [
        {"action": action, "line": f"{order.id}/{number}", **line.model_dump()}
        for number, line in enumerate(order.lines)
    ]


async def change_stock(run: Run, order: Order, action: str) -> None:
    """All the children end before a failure is raised, so no hold comes after its release."""
    children = [run.agent("stock", change) for change in changes(order, action)]
    for outcome in await asyncio.gather(*children, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
