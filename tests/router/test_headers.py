"""Headers, event ids of several parts and NaN, in a payload and in the sandbox."""

import json
import math
import pprint

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.system import write_files

from keylane.errors import UsageError
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.lanes.keys import DotPath, event_id_digest
from keylane.lanes.payloads import BadEvent
from keylane.messages.events import Origin
from keylane.project.conditions import Condition
from keylane.router.decoding import AS_IT_IS, Decoded, Record, payload_of
from keylane.testing import Sandbox

ORIGIN = Origin("orders", 0, 7, 1000, b"k")
MARKED = {"tenant": "only-in-a-header"}


def payload(event=b"{}", headers=(), decoded=AS_IT_IS):
    return payload_of(Record(event, ORIGIN, list(headers)), decoded, 1000)


def test_headers_are_text_by_name_and_the_last_of_a_name_counts():
    headers = [("a", b"1"), ("A", "é".encode()), ("a", b"2"), ("null", None), ("raw", b"\xff")]
    headers += [("empty", b""), ("keylane-envelope", b"{}"), ("keylane-reason", b"x")]
    made = payload(headers=[*headers, ("keylane-event-id", b"7")])
    assert json.loads(made.text) == made.value
    assert made.value["_kafka"]["headers"] == {
        "a": "2",
        "A": "é",
        "null": None,
        "raw": "base64:/w==",
        "empty": "",
        "keylane-event-id": "7",
    }
    assert payload().value["_kafka"]["headers"] == {}


@pytest.mark.parametrize("name", ["ce_type", "ce-type", "X-Request-ID", "a.b", "a.b.c", "0"])
def test_any_name_is_reached_by_a_path_and_by_a_condition(name):
    made = payload(headers=[("a", b"other"), (name, b"placed")])
    assert made.key_at(DotPath(f"_kafka.headers.{name}")) == "placed"
    assert DotPath(f"payload._kafka.headers.{name}").find({"payload": made.value}) == "placed"
    assert Condition(f"input._kafka.headers['{name}'] == 'placed'").holds(input=made.value)
    if name[0].isalpha() and "-" not in name:
        assert Condition(f"input._kafka.headers.{name} == 'placed'").holds(input=made.value)


@pytest.mark.parametrize(
    "name",
    ["authorization", "Proxy-Authorization", "Cookie", "x-api-key", "accessToken", "client_secret"],
)
def test_a_credential_is_hidden_and_is_no_key_or_id(name):
    made = payload(headers=[(name, b"hunter2"), ("forwarded", b"Bearer hunter2")])
    assert b"hunter2" not in made.text
    assert made.value["_kafka"]["headers"] == {name: "[secret]", "forwarded": "[secret]"}
    path = DotPath(f"_kafka.headers.{name}")
    assert (made.key_at(path), made.id_at([path])) == (None, b"")


@pytest.mark.parametrize("name", ["Idempotency-Key", "partition_key", "page-token", "author"])
def test_what_only_sounds_like_a_credential_is_kept(name):
    assert payload(headers=[(name, b"7")]).key_at(DotPath(f"_kafka.headers.{name}")) == "7"


def test_an_id_of_several_parts_needs_them_all():
    def id_of(event, *paths):
        return payload(json.dumps(event).encode()).id_at([*map(DotPath, paths or "ab")])

    pairs = [("1", "2"), ("2", "1"), ("1", "23"), ("12", "3"), ('1","2', "3"), (0, False)]
    assert len({id_of({"a": a, "b": b}) for a, b in pairs} - {b""}) == len(pairs)
    assert id_of({"a": 1, "b": 2.0}) == id_of({"a": "1", "b": "2"})
    for partial in ({}, {"a": "/shop"}, {"a": "/shop", "b": None}, {"a": "/shop", "b": ""}):
        assert id_of(partial) == b""
    assert id_of({"a": "/shop", "b": None}, "a", "b.id") == b""

    change = "lsn", "before.id", "after.id"
    insert, delete = {"before": None, "after": {"id": 1}}, {"before": {"id": 1}, "after": None}
    assert len({id_of({"lsn": 7} | each, *change) for each in (insert, delete)} - {b""}) == 2
    assert id_of({"lsn": 7, "before": None, "after": {"no": 1}}, *change) == b""
    assert id_of({"lsn": 7, "before": None, "after": None}, *change) == b""
    assert id_of(delete, "after.id") == id_of(delete, "after.id", "after.version") == b""
    assert (
        event_id_digest(id_of({"a": 42}, "a")) == "86691780acf89e125c37b355eefc171f"
    )  # as 0.1.0 has stored it


texts = st.sampled_from(["NaN", "-Infinity", '"NaN', "\\", '\\"', "a"]) | st.text(max_size=3)
with_nan = st.recursive(
    texts | st.sampled_from([math.nan, math.inf, -math.inf, 1.5, None]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@given(with_nan)
def test_nan_and_infinity_are_null_but_never_within_text(value):
    event = json.dumps({"v": value})
    made = payload(event.encode())
    assert made.value["v"] == json.loads(event, parse_constant=lambda _: None)["v"]
    assert json.loads(made.text, parse_constant=pytest.fail) == made.value


@pytest.mark.parametrize("event", [b"-NaN", b"[NaNa]", b"{NaN: 1}", b'["NaN', b"[1NaN]"])
def test_what_is_wrong_besides_nan_is_still_refused(event):
    with pytest.raises(BadEvent, match="not JSON"):
        payload(event)


@pytest.mark.parametrize(
    ("value", "reason"),
    [(b'"%b"' % (b"x" * 1000), "the limit is 1,000"), (b"[" * 101 + b"]" * 101, "nested")],
    ids=["size", "depth"],
)
def test_the_limits_hold_for_the_decoded_value(value, reason):
    with pytest.raises(BadEvent, match=f"once decoded.*{reason}"):
        payload(b"small", decoded=Decoded(value))


def test_a_decoded_key_keeps_its_digits():
    made = payload(decoded=Decoded(key=b'{"id":0.12345678901234567890123}'))
    assert made.key_at(DotPath("_kafka.key.id")) == "0.12345678901234567890123"


awkward = st.text("{}\"'\\:, a", max_size=6) | st.sampled_from(["headers", '"headers": {'])


@given(st.dictionaries(awkward, awkward | st.none(), max_size=3), awkward, st.booleans())
def test_a_printed_payload_loses_its_headers_and_nothing_else(headers, text, first):
    origin = {"key": {"headers": {"a": text}}, "topic": text}
    whole = {"headers": headers} | origin if first else origin | {"headers": headers}

    def events(kafka):
        return [{"headers": {"own": text}, "_kafka": kafka}, {"in": {"_kafka": kafka}}]

    for show in (repr, json.dumps, lambda value: json.dumps(value, indent=1)):
        assert HiddenHeaders().removed(show(events(whole))) == show(events(origin))
        own = whole | {"headers": headers | MARKED}
        assert hidden_of(own["headers"]).removed(show(events(own))) == show(events(origin))


def hidden_of(headers, **fields):
    return HiddenHeaders(json.dumps(fields | {"_kafka": {"headers": headers}}).encode())


PRINTERS = [
    lambda event: f"id='1' kafka={event['kafka']}",
    lambda event: "\n".join(f"{name}: {value}" for name, value in event.items()),
    lambda event: str(list(event.items())),
    lambda event: json.dumps(event, sort_keys=True, indent=2),
    lambda event: msgspec.json.encode(event).decode(),
]
QUOTERS = [str, json.dumps, lambda text: json.dumps({"error": f"bad {[text, 1]}"})]
odd = st.text("{}\"'\\:, \n\tnux0é日😀<", max_size=8) | st.sampled_from(["it's }\" {", "headers"])
odd_headers = st.dictionaries(odd, odd | st.none(), max_size=3)


@given(odd_headers, odd, st.sampled_from(PRINTERS), st.sampled_from(QUOTERS))
def test_the_runs_own_headers_are_found_however_they_are_printed(others, end, show, quote):
    headers = others | {"x-tenant": f"acme{end}"}

    def text(headers):
        return quote(show({"id": "1", "kafka": {"headers": headers, "key": "k"}, "z": "}"}))

    # Python chooses a text's quotes by those that are in it.
    plain = str.maketrans("", "", "\\\"'")
    assert hidden_of(headers).removed(text(headers)).translate(plain) == text({}).translate(plain)


@given(
    odd_headers, odd, st.sampled_from([yaml.safe_dump, pprint.pformat]), st.sampled_from(QUOTERS)
)
def test_they_are_found_in_yaml_and_in_wrapped_lines(others, end, show, quote):
    headers = others | {"x-tenant": "acme " * 30 + end}
    left = hidden_of(headers).removed(quote(show({"a": "first", "headers": headers, "z": "last"})))
    assert ("acme" in left, "first" in left, "last" in left) == (False, True, True)


@pytest.mark.parametrize("value", ["acme", "7", "it's }\" {", "日本", "a!", None])
def test_yaml_stays_yaml(value):
    text = yaml.safe_dump({"headers": {"a": "b", "x-tenant": value}, "key": "k"})
    left = hidden_of({"x-tenant": value, "a": "b"}).removed(text)
    assert yaml.safe_load(left) == {"headers": {}, "key": "k"}


def test_an_upstream_event_loses_its_headers_too_and_so_does_one_that_is_cut_short():
    upstream = {"_kafka": {"headers": {"a": "it's }\" {", "tenant": "acme"}}, "n": 1}
    assert "acme" not in hidden_of({}, was=[upstream]).removed(yaml.safe_dump(upstream))
    unknown = HiddenHeaders().removed
    assert unknown(json.dumps([str(upstream)])) == """["{'_kafka': {}, 'n': 1}"]"""
    assert unknown(f"{json.dumps(upstream)[:-12]}\nIs it?") == '{"_kafka": {\nIs it?'


def test_what_is_not_all_the_headers_stays():
    hidden = hidden_of({"x-tenant": "acme", "unit": "kg"})
    for text in (
        "x-tenant: acme, unit: kg",
        '{"headers": {"x-tenant": "acme"}}',
        '{"headers": {"x-tenant": "other", "unit": "kg"}}',
        "Its headers say x-tenant acme, unit kg",
    ):
        assert hidden.removed(text) == text


@pytest.mark.parametrize("part", ["headers ", "\\", '\\"', "'_kafka': {'a", "headers: {a "])
def test_a_long_text_is_read_once(part):
    text = "headers '_kafka': {\"" + part * 100_000
    assert hidden_of({"a": "headers " * 20_000 + "b"}).removed(text) == text


PROJECT = {
    "tools/t.py": '''
        import json

        from pydantic import BaseModel, ConfigDict, Field

        class Origin(BaseModel):
            model_config = ConfigDict(extra="forbid")
            topic: str
            partition: int
            offset: int
            timestamp: int
            key: str | None

        class WithHeaders(Origin):
            headers: dict[str, str | None]

        class Closed(BaseModel):
            origin: Origin = Field(alias="_kafka")

        class Flat(BaseModel):
            origin: dict[str, str | int | None] = Field(alias="_kafka")

        class Declared(BaseModel):
            origin: WithHeaders | None = Field(alias="_kafka")

        class Open(BaseModel):
            origin: dict = Field(alias="_kafka")

        class Extra(BaseModel, extra="allow"):
            text: str = ""

        def extra(payload: Extra): return payload.model_extra["_kafka"]
        def closed(payload: Closed): return payload.model_dump()["origin"]
        def flat(payload: Flat): return payload.origin
        def declared(payload: Declared): return payload.model_dump()["origin"]
        def open_(payload: Open): return payload.origin
        def echo(payload): return payload
        def wrap(payload): return {"event": payload}

        def look(context):
            """The event."""
            return context["payload"]

        def quote(context):
            """Fails."""
            raise ValueError(f"bad {context['payload'] | {'was': str(context['payload'])}}")

        def nest(context):
            """The event, as JSON in JSON."""
            return {"body": json.dumps({"body": json.dumps(context["payload"])})}
    ''',
    "workflows/w.py": """
        import json

        import yaml
        from tools.t import Extra, Open

        async def typed(run, payload: Open):
            await run.generate(f"{payload} {payload.model_dump_json()} of its _kafka")

        async def loose(run, payload: Extra):
            await run.generate(f"{payload} {yaml.safe_dump(payload.model_dump())}")

        async def ask(run, payload):
            await run.generate(f"Judge {payload} and {json.dumps(payload, indent=2)}")
            return payload

        async def pick(run, payload):
            return await run.generate(payload["_kafka"]["headers"]["tenant"])
    """,
    "middleware/told.py": """
        def before(content, context):
            context["event"] = context["payload"]
    """,
}
LLM = {"model": "openai/m", "system_prompt": "Help with {payload} {event}"}
JUDGED = {"input": [{"type": "moderation", "config": {"model": "openai/m"}}]}
JUDGED["output"] = [{"type": "relevance", "config": {"model": "openai/m"}}]
AGENTS = {
    **{
        name.strip("_"): {"type": "tool", "tool_name": f"t.{name}"}
        for name in ("closed", "flat", "declared", "open_", "extra", "echo", "wrap")
    },
    "plain": LLM,
    "told": LLM,
    "looks": LLM | {"tools": ["t.look"], "session": {"key": "input._kafka.key"}},
    "quotes": LLM | {"tools": ["t.quote", "t.nest"]},
    "typed": {"type": "workflow", "workflow": "w.typed", "model": "openai/m"},
    "loose": {"type": "workflow", "workflow": "w.loose", "model": "openai/m"},
    "judged": {"type": "tool", "tool_name": "t.wrap", "guardrails": JUDGED},
    "chain": {"type": "sequential", "agents": ["wrap", "judged", "plain"]},
    "ask": {"type": "workflow", "workflow": "w.ask", "model": "openai/m"},
    "pick": {"type": "workflow", "workflow": "w.pick", "model": "openai/m"},
}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    def model(messages):
        sandbox.requests.append(json.dumps(messages))
        if "You are a guardrail" in str(messages[0]):
            return '{"violation": false}'
        if messages[-1]["content"] == '{"text":"quote"}':
            return {"quote": {}, "nest": {}}
        return {"look": {}} if messages[-1]["content"] == '{"text":"look"}' else "done"

    folder = tmp_path_factory.mktemp("headers")
    write_files(folder, PROJECT)
    for name, spec in AGENTS.items():
        agent = {"name": name, "description": name} | spec
        write_files(folder, {f"agents/{name}.yaml": json.dumps(agent)})
    with Sandbox(folder, model=model) as sandbox:
        sandbox.requests = []
        yield sandbox


def test_the_sandbox_gives_an_event_a_key_and_headers(sandbox):
    headers = {"a": "é", "b": b"\xff", "authorization": "Basic abc"}
    seen = sandbox.run("echo", {"v": math.nan}, key={"id": 7}, headers=headers).output
    assert (seen["v"], seen["_kafka"]["key"]) == (None, {"id": 7})
    assert seen["_kafka"]["headers"] == {"a": "é", "b": "base64:/w==", "authorization": "[secret]"}
    assert sandbox.crash_test("declared", key=b"k", headers=MARKED).passed
    for bad in ({"keylane-envelope": "x"}, {"": "x"}, {"n": 1}, {"big": "x" * 70_000}):
        with pytest.raises(UsageError, match="header"):
            sandbox.run("echo", headers=bad)


@pytest.mark.parametrize(
    ("agent", "headers"),
    [("closed", None), ("flat", None), ("declared", MARKED), ("open", MARKED), ("extra", MARKED)],
)
def test_a_type_gets_the_headers_only_if_it_has_room_for_them(sandbox, agent, headers):
    origin = sandbox.run(agent, key="k", headers=MARKED).output
    assert (origin["key"], origin.get("headers")) == ("k", headers)


@pytest.mark.parametrize(
    "agent", ["plain", "told", "looks", "judged", "chain", "ask", "quotes", "typed", "loose"]
)
def test_no_model_is_shown_the_headers(sandbox, agent):
    sandbox.requests.clear()
    for text in {"looks": ("look", "again"), "quotes": ("quote",)}.get(agent, ("hello",)):
        run = sandbox.run(agent, {"text": text}, key="k", headers=MARKED)
        assert run.status == "completed", run.error
    assert MARKED["tenant"] not in str(sandbox.requests)
    assert ("_kafka" in sandbox.requests[-1]) == (agent != "plain")


def test_code_can_show_a_model_a_header(sandbox):
    assert sandbox.run("pick", headers=MARKED).output == "done"
    assert MARKED["tenant"] in sandbox.requests[-1]


def test_a_replay_has_the_same_prompt_and_the_same_extra_fields(sandbox):
    assert sandbox.crash_test("loose", headers=MARKED).passed
