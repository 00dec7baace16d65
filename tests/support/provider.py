"""A scripted model provider: an OpenAI-compatible server on loopback.

with Provider() as provider:
    model = provider.script("helper", [calls(("stock", {"sku": "a"})), says("Seven.")])
    system.start(env=provider.env)      # with an agent whose model is `scripted/helper`
    ...
    assert model.requests[1].roles == ["user", "assistant", "tool"]

A script's item is a reply, or a function from the request to one, which may block. Like real
providers, this one refuses a conversation whose tool calls and results do not pair up.
"""

import contextlib
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

KEY = "scripted-provider-key"
_ids = itertools.count(1)


@dataclass
class Response:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def says(text, *, finish="stop", prompt_tokens=10, tool_calls=None):
    message = {"role": "assistant", "content": text}
    if tool_calls:
        message["tool_calls"] = tool_calls
    choice = {"index": 0, "message": message, "finish_reason": finish}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 2}
    usage["total_tokens"] = prompt_tokens + 2
    head = {"id": "reply", "object": "chat.completion", "created": 1, "model": "scripted"}
    return Response(head | {"choices": [choice], "usage": usage})


def calls(*wanted, prompt_tokens=10):
    """Each is (name, arguments). Arguments that are text are sent as they are."""
    tool_calls = [
        {
            "id": f"call_{next(_ids)}",
            "type": "function",
            "function": {"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)},
        }
        for name, a in wanted
    ]
    return says(None, finish="tool_calls", prompt_tokens=prompt_tokens, tool_calls=tool_calls)


def fails(status, message="it went wrong", *, code=None, retry_after=None):
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Response({"error": error}, status, headers)


def overflows():
    message = "This model's maximum context length is 8192 tokens."
    return fails(400, message, code="context_length_exceeded")


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def model(self):
        in_path = re.search("/models?/([^/:]+)", self.path)  # as Gemini and Bedrock have it
        return self.body.get("model") or (in_path and unquote(in_path[1]))

    @property
    def system(self):
        return next((m["content"] for m in self.body["messages"] if m["role"] == "system"), None)

    @property
    def messages(self):
        """Without the system prompt."""
        return [message for message in self.body["messages"] if message["role"] != "system"]

    @property
    def roles(self):
        return [message["role"] for message in self.messages]

    @property
    def texts(self):
        return [message.get("content") for message in self.messages]

    @property
    def tools(self):
        return {tool["function"]["name"]: tool["function"] for tool in self.body.get("tools", ())}


def unsound(messages):
    """Why a provider would refuse this conversation, if it would."""
    unanswered = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return "a tool message answers no call"
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            break
        if not (message.get("content") or message.get("tool_calls")):
            return "a message is empty"
        for call in message.get("tool_calls", ()):
            unanswered.append(call["id"])
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return "a tool call's arguments are not JSON"
    return "a tool call has no result" if unanswered else None


class Script:
    def __init__(self, replies):
        self.requests = []
        self._replies = itertools.repeat(replies) if callable(replies) else iter(replies)

    def answer(self, request):
        self.requests.append(request)
        if "chat/completions" in request.path and (why := unsound(request.body["messages"])):
            return fails(400, why)
        reply = next(self._replies, None) or fails(400, "the script has ended")
        return reply(request) if callable(reply) else reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 2048


class Provider:
    def __init__(self):
        self.requests = []  # to every model, in order
        self._scripts = {}
        provider = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with contextlib.suppress(ConnectionError):  # tests kill the client
                    super().handle()

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                headers = {name.lower(): value for name, value in self.headers.items()}
                response = provider._answer(Request(self.path, headers, body, time.monotonic()))
                data = response.body
                data = data if isinstance(data, bytes) else json.dumps(data).encode()
                self.send_response(response.status)
                usual = {"Content-Type": "application/json", "Content-Length": len(data)}
                for name, value in (usual | response.headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self.env = {
            "KEYLANE_PROVIDER_SCRIPTED_BASE_URL": self.url,
            "KEYLANE_PROVIDER_SCRIPTED_API_KEY": KEY,
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def script(self, model, replies):
        """Give `scripted/<model>` its replies: a list, or one function for every request."""
        script = self._scripts[model] = Script(replies)
        return script

    def _answer(self, request):
        self.requests.append(request)
        script = self._scripts.get(request.model)
        return script.answer(request) if script else fails(404, "no script for that model")
