from keylane import PermanentError, tool

ORDERS = {
    "A-100": {"item": "helmet", "paid": 45, "status": "delivered"},
    "A-101": {"item": "touring bicycle", "paid": 900, "status": "shipped"},
}


@tool(read_only=True)
def find_order(order_id: str) -> dict:
    """Look up an order.

    Args:
        order_id: Its number, such as A-100.
    """
    if order_id not in ORDERS:
        raise PermanentError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool(idempotent=True)
def refund(order_id: str, amount: float, context: dict) -> dict:
    """Pay money back for an order.

    Args:
        order_id: Its number.
        amount: In euros, up to what was paid.
    """
    if not 0 < amount <= find_order(order_id)["paid"]:
        raise PermanentError("The amount must be above 0, and no more than was paid.")
    # A payment service would take the operation id as its idempotency key.
    return {"refunded": amount, "reference": context["operation_id"]}
