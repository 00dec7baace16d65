"""What a route asks for to be given the backend and its caller."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request

from keylane.web.backend import Backend
from keylane.web.tokens import Caller


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _body(request: Request) -> bytes | None:
    return await request.body() or None


Stores = Annotated[Backend, Depends(_backend)]
Who = Annotated[Caller, Depends(_caller)]
RawBody = Annotated[bytes | None, Depends(_body)]


async def _require_operator(caller: Who) -> None:
    if caller.owner is not None:
        raise HTTPException(403, f"This token sees and decides only the waits of {caller.owner}.")


OPERATOR_ONLY = [Depends(_require_operator)]
