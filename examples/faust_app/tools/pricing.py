from keylane import tool

UNIT_PRICE_CENTS = 250


@tool(read_only=True)
def quote(payload: dict) -> dict:
    """Price an order."""
    return {"order_id": payload["order_id"], "cents": payload["quantity"] * UNIT_PRICE_CENTS}
