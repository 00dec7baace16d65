"""A scripted model, behind an OpenAI-compatible server on loopback, so the real client is used."""

import json
import math
import secrets
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

CHARACTERS_PER_TOKEN = 4

Messages = list[dict[str, Any]]
# Text, or the tools to call: their arguments, by name.
Reply = str | dict[str, dict[str, Any]]
Model = str | Callable[[Messages], Reply]


def serve(model: Model) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                reply = model(request["messages"]) if callable(model) else model
                status, body = 200, _completion(request["messages"], reply)
            except Exception as error:
                status, body = 400, {"error": {"message": f"the test's model raised {error!r}"}}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


def stop(server: ThreadingHTTPServer) -> None:
    """From a thread of its own: a garbage collection may call this on the server's."""

    def close() -> None:
        server.shutdown()
        server.server_close()

    threading.Thread(target=close, daemon=True).start()


def _completion(messages: Messages, reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply}
    if not isinstance(reply, str):
        message["content"] = None
        message["tool_calls"] = [
            {
                "id": f"call_{secrets.token_hex(8)}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for name, arguments in reply.items()
        ]
    finish = "stop" if isinstance(reply, str) else "tool_calls"
    asked, written = _tokens(messages), _tokens(reply)
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 1,
        "model": "scripted",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": written,
            "total_tokens": asked + written,
        },
    }


def _tokens(value: object) -> int:
    return math.ceil(len(json.dumps(value, ensure_ascii=False)) / CHARACTERS_PER_TOKEN)
