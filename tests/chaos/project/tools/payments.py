"""Undeclared writes for one of a run's several events."""

from tools import destination


async def pay(n: int, context: dict):
    return await destination.call("undeclared", context, n)


async def refund(n: int, context: dict):
    """Pays the refund that message `n` asks for."""
    return f"receipt-{await destination.call('undeclared', context, n)}"


async def handler(context: dict):
    return await destination.call("handler", context)
