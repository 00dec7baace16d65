from tools.orders import find_order

from keylane import tool


@tool(idempotent=True)
def open_claim(order_id: str, fault: str, context: dict) -> dict:
    """Open a warranty claim.

    Args:
        order_id: The order's number.
        fault: What is wrong, in the customer's words.
    """
    item = find_order(order_id)["item"]
    return {"claim": f"W-{context['operation_id'][:6]}", "item": item, "fault": fault}
