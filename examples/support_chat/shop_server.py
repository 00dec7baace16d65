"""The bicycle shop's MCP server, over stdio. It keeps its bookings in memory."""

from typing import Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

STOCK = {"helmet": 12, "inner tube": 40, "chain": 0, "touring bicycle": 2}
REPAIRS_A_DAY = 3

server = MCPServer("shop", log_level="WARNING")
bookings: list[dict[str, str]] = []


@server.tool()
async def check_stock(item: str) -> dict[str, int]:
    """Say how many of an item the shop has, such as a helmet or a chain."""
    found = {name: count for name, count in STOCK.items() if item.lower().rstrip("s") in name}
    if not found:
        raise ToolError(f"The shop does not sell that. It sells: {', '.join(STOCK)}.")
    return found


@server.tool()
async def book_repair(
    customer: str,
    problem: str,
    day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"],
) -> dict[str, str]:
    """Book a customer's bicycle into the workshop, for a day of next week."""
    if sum(booking["day"] == day for booking in bookings) >= REPAIRS_A_DAY:
        raise ToolError(f"The workshop is full on {day}.")
    number = f"R-{len(bookings) + 1}"
    bookings.append({"booking": number, "customer": customer, "problem": problem, "day": day})
    return bookings[-1]


if __name__ == "__main__":
    server.run()
