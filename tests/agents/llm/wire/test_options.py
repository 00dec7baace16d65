"""Model settings, caching, prices, and what is particular to each named provider."""

import asyncio
import json
import sys
import threading

import pytest
from genai_prices import Usage, calc_price
from support.apis import APIS
from support.provider import KEY, says
from support.system import write_files

from keylane.agents.llm.models import connect
from keylane.agents.llm.prices import has_price
from keylane.agents.llm.providers import find_endpoint
from keylane.errors import UsageError
from keylane.messages.conversations import Message, Request, ToolSchema
from keylane.testing import Sandbox

LOOK = ToolSchema("look", "Look.", {"type": "object", "properties": {}})
QUESTION = Message("user", "Where?")
SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


def sent(ask, api, **fields):
    reply = ask(api, APIS[api].replies("Nothing."), **fields)
    assert reply.fault is None
    return ask.sent.body


def at(body, path):
    for key in path.split("."):
        body = body.get(key, {})
    return body if body != {} else None


AWS_THINKING = "additionalModelRequestFields.thinking"


@pytest.mark.parametrize(
    ("api", "model", "limit", "effort", "level"),
    [
        ("box", None, "max_tokens", "reasoning_effort", "low"),
        ("box", "Qwen/Qwen3-8B", "max_tokens", "reasoning_effort", "low"),
        ("box", "gpt-6.1-sol", "max_completion_tokens", "reasoning_effort", "low"),
        ("box", "gpt-4o", "max_tokens", "reasoning_effort", None),
        ("deepseek", None, "max_tokens", "reasoning_effort", "low"),
        ("together", None, "max_tokens", "reasoning_effort", "low"),
        ("openrouter", None, "max_tokens", "reasoning.effort", "low"),
        ("azure", None, "max_output_tokens", "reasoning.effort", "low"),
        ("azure", "our-deployment", "max_output_tokens", "reasoning.effort", "low"),
        ("anthropic", None, "max_tokens", "thinking.budget_tokens", 2048),
        ("anthropic", "claude-opus-5-5", "max_tokens", "output_config.effort", "low"),
        ("bedrock", None, "inferenceConfig.maxTokens", f"{AWS_THINKING}.budget_tokens", 2048),
        (
            "google",
            None,
            "generationConfig.maxOutputTokens",
            "generationConfig.thinkingConfig.thinking_level",
            "LOW",
        ),
    ],
)
def test_max_tokens_and_reasoning_effort_reach_the_provider(ask, api, model, limit, effort, level):
    body = sent(ask, api, model=model, max_tokens=5000, reasoning_effort="low")
    assert (at(body, limit), at(body, effort)) == (5000, level)
    body = sent(ask, api, model=model)
    assert at(body, effort) is None
    assert at(body, limit) is None or api in ("anthropic", "bedrock")  # Claude must be given one


def test_reasoning_can_be_turned_off(ask):
    off = {"reasoning_effort": "off"}
    assert sent(ask, "box", **off)["reasoning_effort"] == "none"
    assert sent(ask, "deepseek", **off)["reasoning_effort"] == "none"
    assert sent(ask, "openrouter", **off)["reasoning"] == {"effort": "none"}
    assert "budget_tokens" not in json.dumps(sent(ask, "anthropic", **off))


@pytest.mark.parametrize("max_tokens", [None, 500, 1024, 1500, 10000, 40000])
@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
def test_claude_thinks_within_max_tokens_and_then_gets_no_temperature(ask, api, max_tokens):
    body = sent(ask, api, max_tokens=max_tokens, reasoning_effort="xhigh", temperature=0.2)
    budget = at(body, "thinking.budget_tokens") or at(body, f"{AWS_THINKING}.budget_tokens")
    limit = body.get("max_tokens") or body["inferenceConfig"]["maxTokens"]
    assert limit == (max_tokens or limit)
    if limit <= 1024:
        # Anthropic's own API takes no temperature at all.
        assert (budget, "temperature" in json.dumps(body)) == (None, api == "bedrock")
    else:
        assert (1024 <= budget < limit, "temperature" in json.dumps(body)) == (True, False)


@pytest.mark.parametrize(
    ("api", "model", "marks"),
    [
        ("anthropic", None, 3),  # the tools, the system prompt and the conversation
        ("bedrock", None, 3),
        ("openrouter", None, 3),
        ("bedrock", "meta.llama3-3-70b-instruct-v1:0", 0),
        ("openrouter", "meta-llama/llama-3.3-70b-instruct", 0),
        ("box", "claude-sonnet-4-5", 0),
    ],
)
def test_caching_is_asked_for_where_it_must_be(ask, api, model, marks):
    body = json.dumps(sent(ask, api, model=model, tools=[LOOK]))
    assert body.count("cache_control") + body.count("cachePoint") == marks


@pytest.mark.parametrize("api", APIS)
def test_cached_tokens_are_counted_and_only_named_providers_have_prices(ask, api):
    used = ask(api, APIS[api].replies("Nothing.")).usage
    assert (used.input_tokens, used.output_tokens, used.cached_tokens) == (1000, 100, 600)
    assert has_price(APIS[api].name) == (api not in ("box", "mistral"))
    if api in ("box", "mistral"):
        assert used.cost is None
        return
    counts = Usage(input_tokens=1000, cache_read_tokens=600, output_tokens=100)
    expected = calc_price(counts, APIS[api].model, provider_id=api).total_price
    assert used.cost == pytest.approx(float(expected))


def test_a_price_is_never_guessed(ask):
    assert ask("box", APIS["box"].replies("Free?"), model="gpt-4o").usage.cost is None
    assert ask("together", says("Free?"), model="ours/tuned").usage.cost is None
    uncounted = says("Free?")
    del uncounted.body["usage"]
    assert ask("deepseek", uncounted).usage.cost is None


def test_openrouters_own_bill_is_the_cost(ask):
    reply = says("Nothing.")
    reply.body["usage"]["cost"] = 0.25
    assert ask("openrouter", reply).usage.cost == 0.25


def test_an_azure_deployment_is_priced_as_the_model_that_it_serves(ask):
    def mini(request):
        reply = APIS["azure"].replies("Nothing.")(request)
        reply.body["model"] = "gpt-4o-mini"
        return reply

    honest = ask("azure", mini, model="gpt-4o-mini").usage.cost
    assert ask("azure", mini, model="gpt-4o").usage.cost == honest > 0


def test_deepseek_is_sent_no_json_schema_mode(ask):
    assert "response_format" not in sent(ask, "deepseek", output_schema=SCHEMA)
    assert sent(ask, "box", output_schema=SCHEMA)["response_format"]["type"] == "json_schema"


DETAILS = [{"type": "reasoning.encrypted", "data": "c2lnbmVk", "id": "r", "format": "unknown"}]


@pytest.mark.parametrize(
    ("api", "field", "value", "expected"),
    [
        ("deepseek", "reasoning_content", "Hm.", "Hm."),
        ("openrouter", "reasoning_details", DETAILS, "c2lnbmVk"),
    ],
)
def test_reasoning_goes_back_in_its_providers_field(ask, api, field, value, expected):
    def thinks(request):
        reply = APIS[api].replies("", ("call_1", "look", {}))(request)
        reply.body["choices"][0]["message"][field] = value
        return reply

    first = ask(api, thinks, QUESTION, tools=[LOOK]).message
    result = Message("tool", "in the drawer", call_id="call_1", tool="look")
    ask(api, says("There."), QUESTION, first, result, tools=[LOOK])
    assert expected in json.dumps(ask.sent.messages[1][field])


def test_deepseek_gets_the_field_that_it_requires_on_another_models_calls(ask):
    first = ask("box", APIS["box"].replies("", ("call_1", "look", {}))).message
    result = Message("tool", "in the drawer", call_id="call_1", tool="look")
    ask("deepseek", says("There."), QUESTION, first, result, tools=[LOOK])
    assert "reasoning_content" in ask.sent.messages[1]


def test_openrouter_is_sent_a_name_with_no_vendor_as_it_is(ask):
    assert sent(ask, "openrouter", model="auto")["model"] == "auto"


@pytest.mark.parametrize(
    "path", ["", "/", "/openai", "/openai/v1/", "/openai/deployments/a/responses?api-version=1"]
)
def test_azure_is_found_from_any_address_of_the_resource(ask, monkeypatch, path):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"https://openai.example{path}")
    assert find_endpoint("azure", ask.settings).base_url == "https://openai.example/openai/v1"


@pytest.mark.parametrize("name", ["azure", "bedrock", "anthropic"])
def test_a_base_url_makes_any_name_a_chat_completions_server_without_its_key(
    ask, monkeypatch, name
):
    monkeypatch.setenv(f"KEYLANE_PROVIDER_{name.upper()}_BASE_URL", ask.provider.url)
    script = ask.provider.script("ours", [says("Here.")])
    reply = asyncio.run(connect(f"{name}/ours", ask.settings).request(Request(None, [QUESTION])))
    assert (reply.message.text, script.requests[0].path) == ("Here.", "/v1/chat/completions")
    assert KEY not in json.dumps(script.requests[0].headers)


@pytest.mark.parametrize(
    ("api", "unset", "message"),
    [
        ("azure", ["AZURE_OPENAI_ENDPOINT"], "AZURE_OPENAI_ENDPOINT is not set"),
        ("azure", ["AZURE_OPENAI_API_KEY"], "AZURE_OPENAI_API_KEY is not set"),
        ("bedrock", ["AWS_REGION"], "AWS_REGION is not set"),
        ("bedrock", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "no AWS credentials"),
    ],
)
def test_what_is_missing_is_named_at_the_start(ask, monkeypatch, api, unset, message):
    for name in unset:
        monkeypatch.delenv(name)
    with pytest.raises(UsageError, match=message):
        connect(APIS[api].name, ask.settings)


def test_bedrock_names_its_extra(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UsageError, match=r"pip install 'keylane\[bedrock\]'"):
        connect(APIS["bedrock"].name, ask.settings)


def test_bedrock_signs_with_the_credentials_or_sends_its_key(ask, monkeypatch):
    sent(ask, "bedrock")
    assert "Credential=scripted-id/" in ask.sent.headers["authorization"]
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    sent(ask, "bedrock", model="amazon.nova-lite-v1:0")
    assert ask.sent.headers["authorization"] == f"Bearer {KEY}"


def test_bedrock_does_not_take_the_artifact_stores_address_for_its_own(ask, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
    monkeypatch.setenv("AWS_ENDPOINT_URL", ask.provider.url)
    client = connect(APIS["bedrock"].name, ask.settings)  # it is asked nothing
    assert client._model.base_url == "https://bedrock-runtime.eu-central-1.amazonaws.com"


def test_bedrock_takes_more_requests_at_once_than_the_default_of_threads(ask):
    api, together = APIS["bedrock"], threading.Barrier(45, timeout=60)

    def once_all_have_asked(request):
        together.wait()
        return api.replies("Here.")(request)

    async def ask_all():
        client, request = connect(api.name, ask.settings), Request(None, [QUESTION])
        return await asyncio.gather(*(client.request(request) for _ in range(45)))

    ask.provider.script(api.model, once_all_have_asked)
    assert {reply.message.text for reply in asyncio.run(ask_all())} == {"Here."}


@pytest.mark.parametrize("api", ["openrouter", "azure", "bedrock"])
def test_a_sandboxs_model_is_shown_plain_messages_whatever_the_provider(ask, tmp_path, api):
    agent = f"{{name: a, description: a, model: '{APIS[api].name}', system_prompt: Be brief.}}"
    write_files(tmp_path, {"agents/a.yaml": agent})
    sandbox = Sandbox(tmp_path, model=lambda messages: " ".join(m["content"] for m in messages))
    assert sandbox.run("a", {"n": 1}).output == 'Be brief. {"n":1}'
