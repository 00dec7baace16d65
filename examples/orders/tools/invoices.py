from decimal import ROUND_HALF_UP, Decimal

from keylane import tool

TAX_RATE = Decimal("0.19")
CENT = Decimal("0.01")


@tool(read_only=True)
def draw_up(payload: dict) -> dict:
    """The invoice for an order as it now stands. That of a deleted order is void."""
    order = payload["row"]
    net = Decimal(order["total"])
    tax = (net * TAX_RATE).quantize(CENT, ROUND_HALF_UP)
    return {
        "order_id": order["id"],
        "customer": order["customer"],
        "status": "VOID" if payload["op"] == "d" else "OPEN",
        "tax": str(tax),
        "gross": str(net + tax),
        "ordered_at": order["ordered_at"],
    }
