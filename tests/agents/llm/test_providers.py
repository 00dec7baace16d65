"""Finding providers in the settings, and speaking each one's own API."""

import asyncio
import json

import pytest
from support.provider import Provider, Response, says

from keylane.agents.llm.client import ModelClient
from keylane.agents.llm.models import connect
from keylane.agents.llm.prices import has_price
from keylane.agents.llm.providers import Endpoint, find_endpoint
from keylane.errors import UsageError
from keylane.messages.conversations import Message, Request, ToolSchema
from keylane.settings import settings_from

LOOK = ToolSchema("look", "Look.", {"type": "object", "properties": {"at": {"type": "string"}}})
QUESTION = Message("user", "Where?")
MODELS = {"openai": "gpt-6.1-sol", "anthropic": "claude-haiku-5-5", "google": "gemini-3.8-flash"}


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def find(monkeypatch, tmp_path):
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE", "GEMINI"):
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    return lambda provider, **variables: find_endpoint(provider, settings_from(variables, tmp_path))


def test_a_providers_name_ignores_letter_case(find):
    assert find("OpenAI", OPENAI_API_KEY="k") == find("openai", OPENAI_API_KEY="k")
    assert has_price("OpenAI/gpt-4o")


def test_an_unconfigured_provider_stops_the_node_naming_each_variable(system):
    agent = "{name: a, description: a, model: anthropic/x, fallback_model: my-box/y}"
    system.write({"agents/a.yaml": agent})
    ended = system.cli(
        "run",
        "--role=worker",
        env={"ANTHROPIC_API_KEY": None, "KEYLANE_HTTP_ADDRESS": "127.0.0.1:0"},
    )
    assert ended.returncode == 2
    assert "The agent a uses anthropic/x, but ANTHROPIC_API_KEY is not set" in ended.stderr
    assert "KEYLANE_PROVIDER_MY_BOX_BASE_URL is not set" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_well_known_providers_need_only_their_key(find, monkeypatch):
    with pytest.raises(UsageError, match="OPENAI_API_KEY is not set"):
        find("openai")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-one\n")
    monkeypatch.setenv("GEMINI_API_KEY", "two")
    assert find("openai") == Endpoint("openai", "openai", None, "sk-one")
    assert find("google") == Endpoint("google", "google", None, "two")
    assert find("openai", KEYLANE_PROVIDER_OPENAI_BASE_URL="http://127.0.0.1:1/v1/") == Endpoint(
        "openai", "compatible", "http://127.0.0.1:1/v1", None
    )


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://a:port/v1", "http://[::1"])
def test_a_bad_address_is_refused(find, url):
    with pytest.raises(UsageError, match="KEYLANE_PROVIDER_BOX_BASE_URL is not an address"):
        find("box", KEYLANE_PROVIDER_BOX_BASE_URL=url)


def test_another_server_is_never_sent_openais_key(provider, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-alone")
    settings = settings_from({"KEYLANE_PROVIDER_BOX_BASE_URL": provider.url}, tmp_path)
    model = provider.script("org/model:1b", [says("here")])
    reply = asyncio.run(connect("box/org/model:1b", settings).request(Request(None, [QUESTION])))
    assert reply.message.text == "here"
    assert "sk-for" not in json.dumps(model.requests[0].headers)


def test_a_password_in_the_address_is_not_stored_with_a_reply(provider):
    url = provider.url.replace("//", "//ana:a-password@")
    provider.script("local", [says("<think>Hm.</think>Here.")])
    asker = ModelClient(Endpoint("box", "compatible", url, None), "local")
    message = asyncio.run(asker.request(Request(None, [QUESTION]))).message
    assert (message.text, "Hm." in message.native) == ("Here.", True)
    assert "a-password" not in message.native


def client(api, provider):
    url = provider.url if api in ("openai", "compatible") else provider.url.removesuffix("/v1")
    return ModelClient(Endpoint(api, api, url, "the-key"), MODELS.get(api, "local"))


def anthropic_reply(request):
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2lnbmVk"},
        {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"at": "a"}},
    ]
    usage = {"input_tokens": 5, "output_tokens": 3}
    head = {"id": "m", "type": "message", "role": "assistant", "model": request.model}
    message = head | {"content": blocks, "stop_reason": "tool_use", "usage": usage}
    if not request.body.get("stream"):
        return Response(message)
    events = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage})
    events.append({"type": "message_stop"})
    stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
    return Response(stream.encode(), headers={"Content-Type": "text/event-stream"})


def google_reply(request):
    part = {"functionCall": {"name": "look", "args": {"at": "a"}}, "thoughtSignature": "c2lnbmVk"}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 3, "totalTokenCount": 8}
    return Response({"candidates": [candidate], "usageMetadata": usage})


def openai_reply(request):
    call = {"id": "fc_1", "call_id": "call_1", "name": "look", "arguments": '{"at":"a"}'}
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2lnbmVk"},
        {"type": "function_call", **call},
    ]
    usage = {"input_tokens": 5, "output_tokens": 3, "total_tokens": 8}
    head = {"id": "r", "object": "response", "created_at": 1, "model": request.model}
    return Response(head | {"status": "completed", "output": output, "usage": usage})


@pytest.mark.parametrize(
    ("api", "reply"),
    [("anthropic", anthropic_reply), ("google", google_reply), ("openai", openai_reply)],
)
def test_a_tool_call_goes_back_with_its_signed_reasoning(provider, api, reply):
    model, asker = provider.script(MODELS[api], reply), client(api, provider)

    async def converse():
        first = await asker.request(Request("Be brief.", [QUESTION], [LOOK]))
        assert first.fault is None
        [call] = first.message.calls
        result = Message("tool", "in the drawer", call_id=call.id, tool=call.name)
        await asker.request(Request("Be brief.", [QUESTION, first.message, result], [LOOK]))
        return call, first.usage

    call, usage = asyncio.run(converse())
    assert (call.name, json.loads(call.arguments), usage.total_tokens) == ("look", {"at": "a"}, 8)
    for expected in ("c2lnbmVk", "in the drawer", "Be brief."):
        assert expected in json.dumps(model.requests[1].body)


OVERFLOWS = [
    ("openai", {"error": {"message": "Too long.", "code": "context_length_exceeded"}}),
    (
        "anthropic",
        {
            "type": "error",
            "error": {
                "type": "invalid_request_error",
                "message": "prompt is too long: 208310 tokens > 200000 maximum",
            },
        },
    ),
    (
        "google",
        {
            "error": {
                "code": 400,
                "status": "INVALID_ARGUMENT",
                "message": "The input token count (9) exceeds the maximum number of tokens "
                "allowed (8).",
            }
        },
    ),
    (  # vLLM
        "compatible",
        {"object": "error", "message": "This model's maximum context length is 8.", "code": 400},
    ),
    (  # llama.cpp
        "compatible",
        {
            "error": {
                "code": 400,
                "type": "exceed_context_size_error",
                "message": "request (9 tokens) exceeds the available context size (8 tokens)",
            }
        },
    ),
]


@pytest.mark.parametrize(("api", "body"), OVERFLOWS)
def test_each_providers_errors_are_told_apart_and_its_sdk_never_retries(provider, api, body):
    def error(status, **headers):
        return Response({"error": {"code": status, "message": "No, the-key."}}, status, headers)

    script = [Response(body, 400), error(400), error(429, **{"Retry-After": 7}), error(503)]
    model, asker = provider.script(MODELS.get(api, "local"), script), client(api, provider)

    async def faults():
        return [(await asker.request(Request(None, [QUESTION]))).fault for _ in script]

    found = asyncio.run(faults())
    assert [fault.kind for fault in found] == ["overflow", "permanent", "transient", "transient"]
    assert (found[1].error, found[2].retry_after) == ("HTTP 400: No, [key].", 7)
    assert len(model.requests) == len(script)
