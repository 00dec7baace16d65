"""A client's address and token, and its requests as httpx takes them."""

from typing import Any

import httpx2

from keylane.client.attempts import Request
from keylane.errors import UsageError

CONNECT_SECONDS = 5


def http_options(url: str | None, token: str | None, options: dict[str, Any]) -> dict[str, Any]:
    if url is None or token is None:
        from keylane.settings import load_settings

        settings = load_settings()
        url = settings.http_address if url is None else url
        if token is None and settings.api_token:
            token = settings.api_token.get_secret_value()
    if not (token := (token or "").strip()) or not token.isprintable():
        raise UsageError(
            "The client has no token. Give it one as `token`, set KEYLANE_API_TOKEN, or start "
            "`keylane dev` in this folder."
        )
    headers = httpx2.Headers(options.get("headers"))
    headers.update({b"authorization": f"Bearer {token}".encode()})
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
    # Each waiting call holds a connection, so a cap would keep later calls from being sent.
    return {"limits": limits} | options | {"base_url": _base_url(url), "headers": headers}


def _base_url(url: str) -> httpx2.URL:
    address = url.strip().rstrip("/").removesuffix("/api/v1")
    if "://" not in address:  # as KEYLANE_HTTP_ADDRESS has it
        address = f"http://{'localhost' if address.startswith(':') else ''}{address}"
    try:
        parsed = httpx2.URL(f"{address}/api/v1")
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.userinfo:
        raise UsageError("The client's address must be such as http://127.0.0.1:8470.")
    return parsed


def request_options(request: Request) -> dict[str, Any]:
    return {
        "method": request.method,
        "url": request.path,
        "content": request.body,
        "params": request.query,
        "headers": {"content-type": "application/json", **request.headers},
        "timeout": httpx2.Timeout(request.timeout, connect=CONNECT_SECONDS, pool=None),
    }
