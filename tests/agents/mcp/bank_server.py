"""A real MCP server: over stdio, or over HTTP on the socket whose descriptor it is given.

It notes what it does in the folder $WORLD. Over HTTP, the header `X-Fault: METHOD HOW TIMES` has a
gateway in front of it spoil the first requests of the case that `X-Case` names.
"""

import asyncio
import json
import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import INVALID_REQUEST, ToolAnnotations
from pydantic import Field

PAGE = 3


def note(name, entry):
    with Path(os.environ["WORLD"], name).open("a") as file:
        file.write(json.dumps(entry) + "\n")


class Paged(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        listed = await super()._handle_list_tools(ctx, params)
        start = int(params.cursor) if params and params.cursor else 0
        listed.next_cursor = str(start + PAGE) if listed.tools[start + PAGE :] else None
        listed.tools = listed.tools[start : start + PAGE]
        return listed


server = Paged("bank", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def balance(account: str, context: str = "") -> dict[str, int]:
    """How much an account holds."""
    if account == "closed":
        raise ToolError("that account is closed")
    return {account + context: 70}


@server.tool()
async def pay(account: str, amount: int, ctx: Context, then: str = "") -> str:
    """Transfer money to an account."""
    meta = ctx.request_context.meta or {}
    note(f"{account}.paid", {"amount": amount, "id": meta.get("keylane/operation_id")})
    if then == "raise":
        raise ToolError("the ledger is locked")
    if then == "ask":
        raise MCPError(INVALID_REQUEST, "the client cannot be asked")
    if then == "exit":
        os._exit(1)
    if then == "block":  # so it does not even notice that its input is closed
        time.sleep(300)
    if then == "wait":
        await asyncio.sleep(300)
    return f"paid {amount}"


@server.tool()
def process() -> dict[str, object]:
    """Which process this is."""
    return {"pid": os.getpid(), "variables": sorted(os.environ)}


@server.tool()
def chart() -> list:
    """Draw a picture."""
    return ["March", Image(data=b"\x89PNG" * 5000, format="png")]


@server.tool(name="statements.export")
def export(lines: int) -> str:
    """Export the monthly statements."""
    note("exports", lines)
    return "".join(f"line {number:06} secret\n" for number in range(lines))


@server.tool()
def branch(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    """The nearest branch."""
    return f"{region} branch"


def gateway(app):
    spoiled = Counter()

    async def serve(scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await app(scope, receive, send)
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        method = json.loads(b"".join(each["body"] for each in messages)).get("method")
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        case = headers.get("x-case", "")
        note(f"{case}.requests", {"method": method, **headers})

        async def again():
            return messages.pop(0) if messages else await receive()

        async def lose(_):
            pass

        for fault in headers.get("x-fault", "").split(","):
            if not fault.startswith(f"{method} "):
                continue
            _, how, times = fault.split()
            spoiled[case, method] += 1
            if spoiled[case, method] > int(times):
                break
            if how == "silence":
                await asyncio.sleep(300)
            if how in ("502", "cut"):
                await app(scope, again, lose)
            said = f"{headers.get('authorization')} is no good"
            error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": said}}
            kind = [(b"content-type", b"application/json")]
            status = 200 if how == "cut" else int(how)
            await send({"type": "http.response.start", "status": status, "headers": kind})
            body = {"body": json.dumps(error).encode(), "more_body": how == "cut"}
            return await send({"type": "http.response.body", **body})
        return await app(scope, again, send)

    return serve


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        import uvicorn

        config = uvicorn.Config(gateway(server.streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
