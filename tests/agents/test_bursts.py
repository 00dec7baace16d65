"""What each kind of agent gets of a burst, in a sandbox."""

import base64
import json

import pytest
from support.system import write_files

from keylane.project.loader import load_project
from keylane.testing import Sandbox

RULE = "concurrency: {key: chat, on_conflict: collect, debounce: 2}"
TEXTS = ["hi", "my parcel", "is late", "number 5"]
TOOLS = """
    from dataclasses import dataclass
    from decimal import Decimal
    from typing import TypedDict
    from pydantic import BaseModel, Field, SecretStr
    from keylane import tool

    class Message(BaseModel, extra="forbid"):
        chat: int
        text: str
        price: Decimal = Decimal(0)

    class Messages(Message):
        events: list[Message] = Field(alias="_events")

    @dataclass
    class Data:
        chat: int
        text: str
        _events: list[Message]

    class Keyed(TypedDict):
        chat: int
        text: str
        _events: list[Message]

    class Login(BaseModel):
        password: SecretStr

    def said(messages):
        return [f"{each.text} {each.price}" for each in messages]

    @tool(read_only=True)
    def echo(payload): return payload
    @tool(read_only=True)
    def model(payload: Messages): return said(payload.events)
    @tool(read_only=True)
    def data(payload: Data): return said(payload._events)
    @tool(read_only=True)
    def keyed(payload: Keyed): return said(payload["_events"])
    @tool(read_only=True)
    def newest(payload: Message): return payload.text
    @tool(read_only=True)
    def login(payload: Login): return "in"
    @tool(read_only=True)
    def whole(context: dict): return context["payload"]
"""
FLOWS = """
    from tools.t import Messages, said

    async def typed(run, payload: Messages):
        return said(payload.events)

    async def asks(run, payload):
        await run.approval("Go?")
        return [each["text"] for each in payload["_events"]]
"""


def agent(name, *lines):
    return {f"agents/{name}.yaml": "\n".join([f"name: {name}", "description: d", *lines])}


def tool(name, *lines):
    return agent("a", "type: tool", f"tool_name: t.{name}", *(lines or [RULE]))


def llm(*lines):
    return agent("a", "model: a/b", RULE, *lines)


@pytest.fixture
def requests():
    return []


@pytest.fixture
def sandbox(tmp_path, requests):
    def model(messages):
        requests.append(messages)
        return "ok"

    def make(files, model=model):
        write_files(tmp_path, {"tools/t.py": TOOLS, "workflows/w.py": FLOWS} | files)
        return Sandbox(tmp_path, model=model)

    return make


def messages(texts=TEXTS):
    return [{"chat": 1, "text": text} for text in texts]


def answer(sandbox, events=None, **options):
    runs = sandbox.burst("a", events or messages(), **options)
    assert {run.answer.id for run in runs} == {runs[0].id}
    return runs[0]


@pytest.mark.parametrize(
    "files",
    [
        *map(tool, ["model", "data", "keyed"]),
        agent("a", "type: workflow", "workflow: w.typed", RULE),
    ],
)
def test_a_type_gets_every_event_with_its_digits_and_without_its_origin(sandbox, files):
    box = sandbox(files)
    real = box.payload_of
    box.payload_of = lambda *given: real(*given).replace(b"1.5", b"1.50000000000000000001")
    run = answer(box, [{"chat": 1, "text": "a", "price": 1.5}, {"chat": 1, "text": "b"}])
    assert run.output == ["a 1.50000000000000000001", "b 0"], run.error


def test_a_type_with_no_room_for_the_events_gets_the_newest_and_check_warns(sandbox, tmp_path):
    assert answer(sandbox(tool("newest"))).output == "number 5"
    [warning] = load_project(tmp_path).warnings
    assert "has no _events" in str(warning)
    sandbox(tool("model"))
    assert not load_project(tmp_path).warnings


def test_under_another_rule_a_field_of_that_name_is_the_events_own(sandbox, requests):
    event = {"chat": 1, "text": "a", "_events": [{"text": "a"}]}
    assert "_events: Extra inputs" in sandbox(tool("newest", "")).run("a", event).error
    sandbox(agent("a", "model: a/b")).run("a", event)
    assert json.loads(requests[0][-1]["content"]) == event


def test_the_secrets_of_every_event_are_masked(sandbox):
    events = [{"chat": 1, "password": word} for word in ("first-secret", "second-secret")]
    run = answer(sandbox(tool("login")), events)
    assert run.output == "in"
    assert "-secret" not in str(run.show())


def test_a_run_that_was_queued_before_the_rule_came_has_its_event_listed(sandbox, tmp_path):
    flow = "type: workflow", "workflow: w.asks"
    box = sandbox(agent("a", *flow, "concurrency: {key: chat}"))
    first, second = box.burst("a", messages("xy"))
    assert (first.status, second.status) == ("waiting", "queued")
    write_files(tmp_path, agent("a", *flow, RULE))
    box.deploy(tmp_path)
    first.cancel(force=True)
    assert second.approve().output == ["y"]
    assert second.retry().approve().output == ["y"]


def test_a_model_gets_each_event_once_and_its_session_keeps_them(sandbox, requests):
    box = sandbox(llm("session: {key: input.chat}", "system_prompt: 'Given: {payload}'"))
    assert answer(box, headers={"x-team": "blue"}).output == "ok"
    answer(box, messages(["thanks"]))
    [(system, asked), (_, *later)] = requests
    assert json.loads(asked["content"]) == {"_events": messages()}
    assert system["content"] == f"Given: {asked['content']}"
    thanks = '{"_events":[{"chat":1,"text":"thanks"}]}'
    assert [each["content"] for each in later] == [asked["content"], "ok", thanks]


def test_no_events_headers_reach_a_model_through_a_tool(sandbox):
    def model(messages):
        return messages[-1]["content"] if messages[-1]["role"] == "tool" else {"whole": {}}

    output = answer(sandbox(llm("tools: [t.whole]"), model), headers={"x-team": "blue"}).output
    assert "my parcel" in output
    assert "blue" not in output


def with_file(text):
    data = base64.b64encode(text.encode()).decode()
    return {"chat": 1, "files": [{"name": "a.txt", "mime_type": "text/plain", "data": data}]}


def test_a_model_gets_the_files_of_every_event_once(sandbox, requests):
    answer(sandbox(llm()), [with_file("first page"), with_file("second page")])
    asked = json.dumps(requests[0])
    assert (asked.count("first page"), asked.count("second page")) == (1, 1)
    assert asked.index("first page") < asked.index("second page")
    assert with_file("first page")["files"][0]["data"] not in asked


def test_a_sequence_hands_the_events_to_its_first_member(sandbox, requests):
    files = agent("a", "type: sequential", "agents: [b, c]", RULE)
    answer(sandbox(files | agent("b", "model: a/b") | agent("c", "model: a/b")))
    asked = [json.loads(each[-1]["content"]) for each in requests]
    assert asked == [{"_events": messages()}, {"message": "ok"}]


BLOCKING = "guardrails: {input: [{type: pii, mode: block}]}"
REDACTING = "guardrails: {input: [{type: pii, mode: redact}]}"
MAIL = "ana@example.com"


@pytest.mark.parametrize(
    "event",
    [{"text": MAIL}, with_file(MAIL), {"_events": [{"_kafka": {"key": MAIL}}]}],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_guardrail_checks_every_event(sandbox, requests, event, place):
    events = messages(["hi"])
    events.insert(place, event | {"chat": 1})
    assert answer(sandbox(llm(BLOCKING)), events).output == "This request was blocked."
    assert requests == []


def test_a_guardrail_passes_over_where_each_event_was_read(sandbox):
    assert answer(sandbox(llm(BLOCKING)), key=MAIL, headers={"from": MAIL}).output == "ok"


def test_a_guardrail_redacts_every_event(sandbox, requests):
    events = [with_file(f"from {MAIL}"), *messages(["ben@example.com", "eva@example.com"])]
    answer(sandbox(llm(REDACTING)), events)
    assert "example.com" not in json.dumps(requests)
    assert json.dumps(requests).count("[EMAIL_REDACTED]") == 3

    payload = answer(sandbox(tool("echo", RULE, REDACTING)), events, key=MAIL).output
    assert payload == payload["_events"][-1] | {"_events": payload["_events"]}
    assert [each.get("text") for each in payload["_events"]] == [None, *["[EMAIL_REDACTED]"] * 2]
    assert [each["_kafka"]["key"] for each in payload["_events"]] == [MAIL] * 3


@pytest.mark.parametrize(
    ("rule", "answers", "outputs"),
    [
        ("on_conflict: queue", [0, 1, 2], ["x", "y", "z"]),
        ("on_conflict: drop", [0, 1, 2], ["x", None, None]),
        ("on_conflict: coalesce", [0, 1, 2], ["x", None, "z"]),
        ("on_conflict: coalesce, debounce: 2", [0, 1, 2], [None, None, "z"]),
        ("on_conflict: coalesce, restart: true", [2, 1, 2], [None, None, "z"]),
        ("on_conflict: collect", [0, 1, 1], ["x", "yz", None]),
        ("on_conflict: collect, debounce: 2", [0, 0, 0], ["xyz", None, None]),
        ("on_conflict: collect, debounce: 2, max_events: 2", [0, 0, 2], ["xy", None, "z"]),
        ("on_conflict: collect, restart: true", [1, 1, 1], [None, "xyz", None]),
    ],
)
def test_a_burst_follows_the_rule(sandbox, rule, answers, outputs):
    runs = sandbox(tool("echo", f"concurrency: {{key: chat, {rule}}}")).burst("a", messages("xyz"))
    assert [runs.index(run.answer) for run in runs] == answers
    seen = [run.output and run.output.get("_events", [run.output]) for run in runs]
    assert [each and "".join(event["text"] for event in each) for each in seen] == outputs


def test_a_burst_waits_for_its_debounce_and_keeps_tenants_apart(sandbox):
    events = [{"chat": 1, "shop": shop} for shop in "aab"]
    runs = sandbox(tool("echo", RULE, "tenant: {key: shop}")).burst("a", events)
    assert [runs.index(run.answer) for run in runs] == [0, 0, 2]
    assert runs[0].elapsed >= 2


def test_a_crash_loses_none_of_the_events(sandbox):
    box = sandbox(tool("model"))
    seen = []
    box.project.agents["a"].tool.function.__globals__["said"] = lambda it: seen.append(len(it))
    assert box.crash_test("a", *messages("z"), earlier=messages("xy")).crashes
    assert set(seen) == {3}
    with pytest.raises(TypeError, match="earlier needs"):
        sandbox(tool("echo", "")).crash_test("a", {}, earlier=[{}])
