"""Tokens, prices, `max_cost` and a run's conversation. Most replies here cost $0.01002."""

import json

import pytest
import yaml
from support.chats import PLAIN_TEXT, Chats, Held
from support.provider import Provider, calls, fails, overflows, says
from support.receipts import validate
from support.system import write_files
from support.waiting import wait_until
from typer.testing import CliRunner

from keylane.cli.main import app
from keylane.errors import UsageError
from keylane.testing import Sandbox

LARGE, SMALL = "openai/gpt-4o", "openai/gpt-4o-mini"
CENT = {"prompt_tokens": 4000}
FILES = {
    "tools/shop.py": """
        from keylane import PermanentError, tool

        @tool(read_only=True)
        def stock(sku: str) -> dict:
            if sku == "none":
                raise PermanentError("no such article")
            return {"left": "x" * 70_000 if sku == "long" else 7}

        def refund(order: str) -> str:
            return "refunded"
    """,
    "workflows/texts.py": """
        import asyncio
        from keylane import StepFailed

        async def stubborn(run, payload):
            said = []
            for number in range(4):
                try:
                    said.append(await run.generate(f"Text {number}"))
                except StepFailed as error:
                    said.append(str(error))
            if payload.get("waits"):
                await run.signal("go")
            return said

        async def pair(run, payload):
            return await asyncio.gather(run.generate("One"), run.generate("Two"))
    """,
}
TOOLS = ["shop.stock", "shop.refund"]


def cached(reply, tokens):
    reply.body["usage"]["prompt_tokens_details"] = {"cached_tokens": tokens}
    return reply


def a_cent(_):
    return says("Done.", **CENT)


def write_project(folder, agents):
    for name, fields in agents.items():
        usual = {"name": name, "description": name, "retry_options": {"initial_delay": 0.01}}
        write_files(folder, {f"agents/{name}.yaml": yaml.safe_dump(usual | fields)})
        if "type" not in fields:
            write_files(folder, {f"middleware/{name}.py": PLAIN_TEXT})
    write_files(folder, FILES)
    return folder


@pytest.fixture
def provider(monkeypatch):
    with Provider() as provider:
        for name in ("OPENAI", "SCRIPTED"):
            monkeypatch.setenv(f"KEYLANE_PROVIDER_{name}_BASE_URL", provider.url)
        yield provider


@pytest.fixture
def sandbox_of(provider, tmp_path):
    return lambda **agents: Sandbox(write_project(tmp_path, agents))


def workflow(name, **fields):
    return {"type": "workflow", "workflow": f"texts.{name}", "model": LARGE, **fields}


def lines(run, *fields):
    return [tuple(line[field] for field in fields) for line in run.show()["conversation"]]


def test_cost_reaches_every_reader_and_its_limit_holds_across_a_crash(services, tmp_path):
    with Chats(services, tmp_path) as chats:
        chats.env |= {"KEYLANE_PROVIDER_OPENAI_BASE_URL": chats.provider.url}
        chats.env |= {"KEYLANE_LEASE_SECONDS": "3"}
        shop = {"model": LARGE, "tools": TOOLS, "max_cost": 0.015}
        write_project(chats.directory, {"shop": shop})
        second = calls(("refund", {"order": "A-1"}), **CENT)
        first = cached(calls(("stock", {"sku": "a"}), **CENT), 2000)
        model = chats.script("gpt-4o", [first, held := Held(second), second])
        node = chats.start()
        run = chats.ask("shop", text="Refund \x1b[2Jme")
        held.asked()
        node.kill()
        held.release()
        node = chats.start()
        result = run.result()

        validate("results", result)
        assert result["error"] == "the run has cost $0.01754, more than its max_cost of $0.015"
        assert (result["status"], len(model.requests), run.show()["effects"]) == ("failed", 3, [])
        used = {"input_tokens": 8000, "output_tokens": 4, "total_tokens": 8004}
        used |= {"cached_tokens": 2000, "cost": 0.01754}
        assert result["token_usage"] == used | {"by_model": {LARGE: used | {"requests": 2}}}
        shown = json.loads(chats.cli("runs", "show", run.run_id, "--json").stdout)
        assert shown["token_usage"] == result["token_usage"]
        assert [(line["role"], line["status"]) for line in shown["conversation"]] == [
            *(("user", "completed"), ("assistant", "completed"), ("tool", "completed")),
            *(("assistant", "failed"), ("tool", "not_made")),
        ]
        text = chats.cli("runs", "show", run.run_id).stdout
        assert f"assistant, {LARGE}, 4000 in (2000 cached), 2 out, $0.00752, " in text
        assert '  {"sku":"a"}\n  -> {"left":7}\n' in text
        assert "\x1b" not in text
        cost = "keylane_cost_dollars_total"
        assert wait_until(lambda: node.metrics().value(cost, agent="shop", model=LARGE)) == 0.01002


def test_each_request_goes_to_its_model_and_an_unpriced_one_leaves_no_total(provider, sandbox_of):
    provider.script("gpt-4o", [says("Cut", finish="length", **CENT), fails(500)])
    provider.script("gpt-4o-mini", a_cent)
    provider.script("own", a_cent)
    sandbox = sandbox_of(
        priced={"model": LARGE, "fallback_model": SMALL},
        mixed={"model": LARGE, "fallback_model": "scripted/own"},
    )
    priced, mixed = sandbox.run("priced").token_usage, sandbox.run("mixed").token_usage
    costs = [{name: it["cost"] for name, it in run["by_model"].items()} for run in (priced, mixed)]
    assert costs == [{LARGE: 0.01002, SMALL: 0.0006012}, {LARGE: 0, "scripted/own": None}]
    assert (priced["cost"], mixed["cost"]) == (0.0106212, None)


def test_a_cost_that_only_reaches_the_limit_passes(provider, sandbox_of):
    provider.script("gpt-4o", [calls(("stock", {"sku": "a"}), **CENT)] * 2 + [a_cent])
    run = sandbox_of(shop={"model": LARGE, "tools": TOOLS, "max_cost": 0.03006}).run("shop")
    assert (run.output, run.token_usage["cost"]) == ("Done.", 0.03006)


def test_a_workflow_that_catches_the_error_gets_no_more_requests(provider, sandbox_of, tmp_path):
    model = provider.script("gpt-4o", a_cent)
    fields = workflow("stubborn", max_tokens=77)
    sandbox = sandbox_of(texts=fields | {"max_cost": 0.015})
    run = sandbox.run("texts", {"waits": True})
    sandbox.deploy(write_project(tmp_path, {"texts": fields | {"max_cost": 5}}))
    error = "the run has cost $0.02004, more than its max_cost of $0.015"
    assert run.signal("go").output == ["Done.", error, error, error]
    assert len(model.requests) == 2
    body = model.requests[0].body
    assert body.get("max_tokens", body.get("max_completion_tokens")) == 77


def test_generate_sends_the_agents_reasoning_effort(provider, sandbox_of):
    model = provider.script("gpt-5", a_cent)
    sandbox_of(texts=workflow("pair", model="openai/gpt-5", reasoning_effort="low")).run("texts")
    assert [request.body["reasoning_effort"] for request in model.requests] == ["low", "low"]


def test_a_lowered_limit_leaves_the_stored_steps_as_they_were(provider, sandbox_of, tmp_path):
    provider.script("gpt-4o", a_cent)
    sandbox = sandbox_of(texts=workflow("stubborn"))
    run = sandbox.run("texts", {"waits": True})
    sandbox.deploy(write_project(tmp_path, {"texts": workflow("stubborn", max_cost=0.001)}))
    assert run.signal("go").output == ["Done."] * 4


def test_requests_side_by_side_share_the_limit(provider, sandbox_of):
    provider.script("gpt-4o", a_cent)
    run = sandbox_of(texts=workflow("pair", max_cost=0.015)).run("texts")
    assert run.error == "the run has cost $0.02004, more than its max_cost of $0.015"


@pytest.mark.parametrize(
    ("outer", "inner", "own", "requests", "error"),
    [
        (0.025, None, None, 3, "the run has cost $0.03006"),
        (None, 0.015, None, 3, "the member inner has cost $0.02004"),
        (None, None, 0.005, 2, "the member second has cost $0.01002"),
        (None, None, 0.015, 3, "the member second has cost $0.02004"),
        (0.05, 0.025, 0.025, 4, None),
    ],
)
def test_a_sequence_and_its_members_each_have_a_limit(
    provider, sandbox_of, outer, inner, own, requests, error
):
    provider.script("gpt-4o", a_cent)
    run = sandbox_of(
        outer={"type": "sequential", "agents": ["first", "inner", "first"], "max_cost": outer},
        inner={"type": "sequential", "agents": ["second", "second"], "max_cost": inner},
        first={"model": LARGE},
        second={"model": LARGE, "max_cost": own},
    ).run("outer")
    assert (len(provider.requests), run.error and run.error.split(",")[0]) == (requests, error)


def test_a_summary_counts(provider, sandbox_of):
    provider.script("gpt-4o-mini", [calls(("stock", {"sku": "a"})), overflows()])
    provider.script("gpt-4o", a_cent)
    compression = {"model": LARGE, "keep_recent_messages": 1}
    fields = {"model": SMALL, "tools": TOOLS, "context_compression": compression}
    run = sandbox_of(shop=fields | {"max_cost": 0.01}).run("shop")
    assert run.error == "the run has cost $0.0100227, more than its max_cost of $0.01"
    assert [request.model for request in provider.requests] == [*["gpt-4o-mini"] * 2, "gpt-4o"]


def test_a_turn_is_kept_though_its_sessions_summary_passes_the_limit(provider, sandbox_of):
    model = provider.script("gpt-4o-mini", lambda _: says("Hello."))
    provider.script("gpt-4o", [a_cent, says("A summary.")])
    compression = {"model": LARGE, "session_history": {"interval": 2, "keep_recent_runs": 1}}
    fields = {"model": SMALL, "session": True, "context_compression": compression}
    sandbox = sandbox_of(chat=fields | {"max_cost": 0.01})
    runs = [sandbox.run("chat", {"text": text}) for text in ("one", "two", "three")]
    assert [run.status for run in runs] == ["completed", "failed", "completed"]
    assert model.requests[2].texts[::2] == ["one", "two", "three"]


@pytest.mark.parametrize("mode", ["block", "warn"])
def test_a_judge_that_passes_the_limit_fails_the_run(provider, sandbox_of, mode):
    provider.script("gpt-4o-mini", lambda _: says("Hello."))
    provider.script("gpt-4o", a_cent)
    rule = {"type": "moderation", "mode": mode, "config": {"model": LARGE}}
    fields = {"model": SMALL, "guardrails": {"output": [rule]}, "max_cost": 0.01}
    run = sandbox_of(chat=fields).run("chat")
    assert run.error == "the run has cost $0.0100227, more than its max_cost of $0.01"
    assert lines(run, "role", "status")[-1] == ("judge", "failed")


def test_a_reply_with_no_count_of_its_tokens_is_not_free(provider, sandbox_of):
    del (reply := says("Done.")).body["usage"]
    provider.script("gpt-4o", lambda _: reply)
    sandbox = sandbox_of(free={"model": LARGE}, held={"model": LARGE, "max_cost": 1})
    assert sandbox.run("free").token_usage["cost"] is None
    assert sandbox.run("held").error.startswith("the run cannot be held to its max_cost of $1.00")


def test_a_sandboxs_own_model_has_a_cost_and_a_crash_changes_no_outcome(tmp_path):
    write_project(tmp_path, {"shop": {"model": LARGE, "tools": TOOLS, "max_cost": 0.0005}})
    sandbox = Sandbox(tmp_path, model=lambda _: {"stock": {"sku": "a"}})
    run = sandbox.run("shop")
    assert "more than its max_cost of $0.0005" in run.error
    assert run.token_usage["by_model"][LARGE]["requests"] > 1
    assert sandbox.crash_test("shop").passed


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "scripted/own"},
        {"model": LARGE, "fallback_model": "scripted/own"},
        {"model": LARGE, "context_compression": {"model": "scripted/own"}},
        {"type": "sequential", "agents": ["own"]},
        {
            "model": LARGE,
            "guardrails": {"input": [{"type": "moderation", "config": {"model": "scripted/own"}}]},
        },
    ],
)
def test_a_limit_over_a_model_with_no_price_is_refused(sandbox_of, tmp_path, fields):
    sandbox = sandbox_of(held=fields | {"max_cost": 1}, own={"model": "scripted/own"})
    cause = "max_cost cannot be enforced, because no price is known for scripted/own;"
    with pytest.raises(UsageError, match=cause):
        sandbox.run("held")  # as a worker does when it starts
    problem = json.loads(CliRunner().invoke(app, ["check", str(tmp_path), "--json"]).stdout)
    written = (tmp_path / problem["file"]).read_text().splitlines()[problem["line"] - 1]
    assert (problem["level"], written) == ("error", "max_cost: 1")
    assert problem["cause"].startswith(cause)


def test_the_conversation_pairs_each_call_with_what_became_of_it(provider, sandbox_of):
    wanted = [("stock", {"sku": sku}) for sku in ("none", "long", "a")]
    wanted += [("fly", {}), ("refund", {"order": "A-1"})]
    provider.script("own", [fails(503, retry_after=40), calls(*wanted), says("Sorry.")])
    approval = {"tools": ["shop.refund"], "on_rejection": "continue"}
    sandbox = sandbox_of(shop={"model": "scripted/own", "tools": TOOLS, "approval": approval})
    run = sandbox.run("shop", {"text": "Help"})
    assert lines(run, "name", "status")[-1] == ("shop.refund", "waiting")
    assert lines(run.reject(), "role", "status", "arguments", "content") == [
        ("user", "completed", None, "Help"),
        ("assistant", "failed", None, None),
        ("assistant", "completed", None, None),
        ("tool", "failed", {"sku": "none"}, None),
        ("tool", "completed", {"sku": "long"}, None),
        ("tool", "completed", {"sku": "a"}, {"left": 7}),
        ("tool", "not_made", {}, None),
        ("tool", "rejected", {"order": "A-1"}, None),
        ("assistant", "completed", None, "Sorry."),
    ]
    shown = run.show()
    _, failed, retried, broken, large, _, unknown, *_ = shown["conversation"]
    assert "503" in failed["error"] and "no such article" in broken["error"]
    assert unknown["error"].startswith("There is no tool named fly")
    assert large["artifact"] == shown["artifacts"][0]["sha256"]
    step = shown["steps"][retried["step"]]
    waited = (step["ended_at"] - step["started_at"]).total_seconds()
    assert 0 < retried["usage"]["seconds"] < 40 <= waited


def test_the_conversation_has_what_hooks_made_of_a_call(provider, sandbox_of, tmp_path):
    hooks = """
        from keylane import AbortTool

        def before(name, params, context):
            if name == "refund":
                raise AbortTool("not today")
            return {"sku": "b"}

        def after(name, params, result, context):
            return "plenty"
    """
    write_files(tmp_path, {"hooks/shop.py": hooks})
    provider.script("own", [calls(("stock", {"sku": "a"}), ("refund", {"order": "1"})), a_cent])
    run = sandbox_of(shop={"model": "scripted/own", "tools": TOOLS}).run("shop")
    assert lines(run, "name", "status", "arguments", "content")[2:4] == [
        ("shop.stock", "completed", {"sku": "b"}, "plenty"),
        ("refund", "aborted", {"order": "1"}, "not today"),
    ]


def test_the_conversation_shows_guardrails_and_not_what_they_removed(provider, sandbox_of):
    provider.script("own", [says("It is in the vault.")])
    secret = {"type": "regex", "config": {"patterns": ["vault"], "rejection_message": "No."}}
    guardrails = {"input": [{"type": "pii", "mode": "redact"}], "output": [secret]}
    sandbox = sandbox_of(chat={"model": "scripted/own", "guardrails": guardrails})
    run = sandbox.run("chat", {"text": "I am ana@example.com"})
    assert lines(run, "role", "name", "status") == [
        ("guardrail", "input pii", "redacted"),
        ("guardrail", "input (after middleware)", "redacted"),
        ("user", None, "completed"),
        ("assistant", None, "completed"),
        ("guardrail", "output regex", "blocked"),
    ]
    assert "ana@example.com" not in str(run.show()["conversation"])


def test_the_conversation_masks_secrets(provider, sandbox_of, tmp_path):
    secret = 'hunter"2-hunter'
    tool = """
        import pydantic

        def sign_in(password: pydantic.SecretStr) -> str:
            return f"welcome, {password.get_secret_value()}"
    """
    write_files(tmp_path, {"tools/doors.py": tool})
    provider.script("own", [calls(("sign_in", {"password": secret})), says(f"I used {secret}")])
    sandbox = sandbox_of(door={"model": "scripted/own", "tools": ["doors.sign_in"]})
    shown = sandbox.run("door", {"text": f"Use {secret}"}).show()
    assert (len(shown["conversation"]), shown["payload"]["text"]) == (4, "Use **********")
    assert "hunter" not in str(shown["conversation"])
