from tools import destination

from keylane import tool


@tool(rate_limit="4/2 seconds")
async def undeclared(context: dict):
    return await destination.call("undeclared", context)
