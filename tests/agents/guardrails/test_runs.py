"""Guardrails around each type of agent, in the sandbox."""

import base64
import json
import sys

import pytest

from keylane.journal.recorder import result_of
from keylane.testing import Sandbox
from keylane.testing.sandbox_run import SandboxRun

CARD, EMAIL = "4111 1111 1111 1111", "ana@example.com"
REDACT_IN = {"type": "pii", "mode": "redact"}
REDACT_OUT = {"type": "pii_leakage", "mode": "redact"}
ECHO = {"type": "tool", "tool_name": "t.echo"}
TOOLS = {
    "tools/t.py": f"""
        from keylane import PermanentError, StopProcessing, tool
        seen = []

        @tool(read_only=True)
        def echo(payload, context):
            seen.append((payload, context["payload"]))
            return {{key: value for key, value in payload.items() if key != "_kafka"}}

        @tool(read_only=True)
        def customer():
            return {{"email": "{EMAIL.upper()}"}}

        @tool(read_only=True)
        def fail(payload, context):
            raise PermanentError(f"no account for {{context['payload']['to']}}")

        @tool(read_only=True)
        def stop():
            raise StopProcessing("Yours is {CARD}")
    """
}
PLAIN = """
def before(content, context):
    return {"parts": [{"text": context["payload"]["text"]}]}
"""


def pattern(text, **config):
    return {"type": "regex", "config": {"patterns": [text], **config}}


def seen():
    return sys.modules["tools.t"].seen


def blocked_by(run):
    return result_of(run.record, None).context.get("blocked_by_guardrail")


def steps(run):
    return [f"{step.asked.kind} {step.asked.name}".strip() for step in run.record.steps]


def test_guardrails_go_around_middleware_and_judges_go_last(sandbox, model):
    topic = {"type": "topic_restriction", "config": {"allowed_topics": ["billing"]}}
    guardrails = {"input": [topic, REDACT_IN], "output": [{"type": "relevance"}, REDACT_OUT]}
    middleware = f"def before(content): ...\ndef after(response): return response + ' {CARD}'"
    box = sandbox({"a": {"guardrails": guardrails}, "middleware/a.py": middleware})
    run = box.run("a", {"text": f"I am {EMAIL}"})
    assert (run.output, blocked_by(run)) == ("Fine. [CREDIT_CARD_REDACTED]", None)
    assert steps(run) == [
        "guardrail a input pii",
        "model guardrail a input topic_restriction",
        "guardrail a input topic_restriction",
        "before a",
        "guardrail a input (after middleware)",
        "model",
        "after a",
        "guardrail a output pii_leakage",
        "model guardrail a output relevance",
        "guardrail a output relevance",
    ]
    question = '{"text":"I am [EMAIL_REDACTED]"}'
    assert model.conversation == [question]
    assert "billing" in model.judged[0][0]["content"]
    assert [json.loads(each[1]["content"]) for each in model.judged] == [
        {"text": question},
        {"request": question, "text": run.output},
    ]
    assert box.crash_test("a", {"text": f"I am {EMAIL}"})


def test_what_is_redacted_reaches_neither_the_model_nor_the_session(sandbox, model):
    middleware = """
        def before(content, context):
            assert "@" not in content["parts"][0]["text"]
            payload = context["payload"]
            context["who"] = payload["user"] + "@" + payload["host"]
            return {"parts": [{"text": payload["text"] + " +1" + payload["digits"]}]}
    """
    agent = {
        "guardrails": {"input": [REDACT_IN]},
        "system_prompt": "You talk to {who}.",
        "tools": ["t.customer"],
        "session": {"key": "input.text"},
    }
    box = sandbox({"a": agent, "middleware/a.py": middleware, **TOOLS})
    model.reply = lambda messages: "Done." if messages[-1]["role"] == "tool" else {"customer": {}}
    payload = {"text": EMAIL, "digits": "4155552671", "user": "bo", "host": "x.io"}
    for _ in range(2):
        assert box.run("a", payload).output == "Done."
    turn = ["[EMAIL_REDACTED] [PHONE_REDACTED]", None, '{"email":"[EMAIL_REDACTED]"}']
    assert model.conversation == [*turn, "Done.", *turn]
    assert model.asked[-1][0]["content"] == "You talk to [EMAIL_REDACTED]."
    box.run("a", payload | {"text": "bo@example.com"})
    assert len(model.conversation) == 3  # the session's key is the address itself


@pytest.mark.parametrize("kind", ["tool", "workflow", "sequential", "middleware"])
def test_code_gets_the_redacted_payload_and_the_whole_one_in_its_context(sandbox, kind):
    flow = (
        "from tools.t import echo\nasync def f(run, payload): return await run.call(echo, payload)"
    )
    fields = {
        "workflow": {"type": "workflow", "workflow": "w.f"},
        "sequential": {"type": "sequential", "agents": ["echo"]},
    }.get(kind, ECHO)
    files = {"a": fields | {"guardrails": {"input": [REDACT_IN]}}, "echo": ECHO, **TOOLS}
    if kind == "middleware":
        files["middleware/a.py"] = """
            import json
            def before(content, context):
                return {"parts": [{"text": json.dumps(context["payload"])}]}
        """
    run = sandbox(files | {"workflows/w.py": flow}).run("a", {"to": [EMAIL], "n": 1})
    assert run.output == {"to": ["[EMAIL_REDACTED]"], "n": 1}
    [(payload, whole)] = seen()
    assert payload["_kafka"]["partition"] == 0
    assert whole["to"] == [EMAIL]


def test_the_run_s_error_lacks_what_was_redacted(sandbox):
    agent = {"type": "tool", "tool_name": "t.fail", "guardrails": {"input": [REDACT_IN]}}
    run = sandbox({"a": agent, **TOOLS}).run("a", {"to": EMAIL})
    assert run.error.endswith("no account for [EMAIL_REDACTED]")


def test_a_large_payload_is_redacted_and_survives_crashes(sandbox):
    box = sandbox({"a": ECHO | {"guardrails": {"input": [REDACT_IN]}}, **TOOLS})
    payload = {"text": "x" * 70_000 + f" {EMAIL}"}
    assert box.run("a", payload).output["text"].endswith("x [EMAIL_REDACTED]")
    assert box.crash_test("a", payload)


@pytest.mark.parametrize(
    ("section", "config", "status", "output"),
    [
        ({}, {}, "completed", "This request was blocked. (regex)"),
        ({"run_after_on_block": False}, {"rejection_message": "No."}, "completed", "No."),
        ({}, {"fail_run": True, "rejection_message": "No."}, "failed", "No. (regex)"),
    ],
)
def test_blocked_input_skips_the_agent_and_its_check(sandbox, section, config, status, output):
    guardrails = {"input": [pattern("hush", **config), pattern("u")], "output": [pattern(".")]}
    files = {
        "a": ECHO | {"guardrails": guardrails | section, "health": {"deliverable": "c.never"}},
        "checks/c.py": "def never(output): return False",
        "middleware/a.py": """
            from keylane import StopProcessing
            def before(content): 1 / 0
            def after(response, context):
                raise StopProcessing(f"{response} ({context['blocked_by_guardrail']})")
        """,
    }
    run = sandbox(files | TOOLS).run("a", {"text": "hush"})
    assert (run.status, run.output, blocked_by(run), seen()) == (status, output, "regex", [])
    if status == "failed":
        assert run.error == "blocked by the input guardrail regex: it matches pattern 1"
    else:
        assert run.recheck().delivered is None
    assert "hush" not in json.dumps(run.receipts)


def test_a_warning_changes_nothing(sandbox):
    guardrails = {"input": [{"type": "pii", "mode": "warn", "config": {"fail_run": True}}]}
    run = sandbox({"a": ECHO | {"guardrails": guardrails}, **TOOLS}).run("a", {"to": EMAIL})
    assert (run.status, run.output, blocked_by(run)) == ("completed", {"to": EMAIL}, None)
    assert run.steps[0]["output"] == {
        "guardrail": "pii",
        "direction": "input",
        "outcome": "warned",
        "reason": "it holds: email",
    }


def test_a_session_keeps_no_blocked_input_and_keeps_output_as_it_was_let_out(sandbox, model):
    guardrails = {"input": [pattern("hush")], "output": [REDACT_OUT, pattern("secret")]}
    middleware = PLAIN + "def after(response): return response[:9]"
    box = sandbox({"a": {"guardrails": guardrails, "session": True}, "middleware/a.py": middleware})
    for text, model.reply, output in (
        ("hush", "", "This request was blocked."[:9]),
        ("one", f"Yours is {CARD}", "Yours is "),
        ("two", "secret", "The response was blocked."),
        ("three", "Fine.", "Fine."),
    ):
        assert box.run("a", {"text": text}).output == output
    replies = "Yours is [CREDIT_CARD_REDACTED]", "The response was blocked."
    assert model.conversation == ["one", replies[0], "two", replies[1], "three"]


def test_structured_output_keeps_its_shape(sandbox, model):
    agent = {"guardrails": {"output": [REDACT_OUT]}, "output_schema": "any"}
    model.reply = json.dumps({"cards": [CARD], "email": EMAIL, "paid": True})
    run = sandbox({"a": agent, "schemas/any.json": '{"type": "object"}'}).run("a", {})
    assert run.output == {"cards": ["[CREDIT_CARD_REDACTED]"], "email": EMAIL, "paid": True}


@pytest.mark.parametrize("agent", ["a", "sequence"])
def test_output_that_redaction_takes_out_of_its_schema_is_blocked(sandbox, model, agent):
    files = {
        "a": {"output_schema": "o"},
        "sequence": {"type": "sequential", "agents": ["a"]},
        "schemas/o.json": '{"properties": {"n": {"type": "integer"}}}',
    }
    files[agent]["guardrails"] = {"output": [REDACT_OUT | {"config": {"fail_run": True}}]}
    box, model.reply = sandbox(files), '{"n": 4111111111111111}'
    run = box.run(agent, {})
    assert (run.output, blocked_by(run)) == ("The response was blocked.", "pii_leakage")
    assert run.error.endswith("would not fit the output schema: at $.n, it breaks `type: integer`")
    model.reply = '{"m": 4111111111111111}'
    assert box.run(agent, {}).output == {"m": "[CREDIT_CARD_REDACTED]"}


@pytest.mark.parametrize(
    ("schema", "reply", "error"),
    [
        ({"properties": {"a": {"maxLength": 2}}}, {"a": "hush"}, "$.a, it breaks `maxLength: 2`"),
        ({"additionalProperties": False}, {"hush": 1}, "`additionalProperties: false`"),
        ({"additionalProperties": {"items": {"enum": [1]}}}, {"hush": [1, 2]}, "at $.*[1], it"),
        ({"propertyNames": {"pattern": "^a"}}, {"hush": 1}, "at $, it breaks `pattern: ^a`"),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, {"hush": 1}, "it breaks `anyOf`"),
        ({"properties": {"a": False}}, {"a": "hush"}, "it has a value where none is allowed"),
        ({"required": ["a"]}, {"hush": 1}, "at $, 'a' is a required property"),
    ],
)
def test_the_error_for_a_reply_that_does_not_fit_quotes_none_of_it(
    sandbox, model, schema, reply, error
):
    model.reply = json.dumps(reply)
    run = sandbox({"a": {"output_schema": "o"}, "schemas/o.json": json.dumps(schema)}).run("a", {})
    assert error in run.error
    assert "hush" not in run.error + json.dumps(run.receipts)


def test_a_text_file_is_checked_and_redacted(sandbox, model):
    def attached(text):
        data = base64.b64encode(text.encode()).decode()
        return {"files": [{"mime_type": "text/plain", "data": data}]}

    rules = [pattern("^hush"), REDACT_IN, {"type": "moderation"}]
    box = sandbox({"a": {"guardrails": {"input": rules}, "session": True}})
    assert blocked_by(box.run("a", attached("hush"))) == "regex"
    box.run("a", attached(f"From: {EMAIL}"))
    assert "From: [EMAIL_REDACTED]" in model.judged[-1][1]["content"]
    box.run("a", {})
    assert "From: [EMAIL_REDACTED]" in model.conversation[0]
    assert EMAIL not in json.dumps(model.asked + model.judged)


@pytest.mark.parametrize(
    ("place", "kind", "data", "secret"),
    [
        ("files", "text/plain", "123-45-6789", "6789"),
        ("files", "text/csv", "123-45-6789\n" * 33, "6789"),
        ("files", "png", "4111111111111111", "1111"),
        ("files", "text/plain", "YW5hQGV4YW1wbGUuY29tIQ", "YW5hQGV4"),  # an address, unpadded
        ("order.files", "text/plain", "+14155552671", "2671"),
        ("order.files", "image/png", "4111111111111111", "1111"),
        ("parts", "text/plain", "4111111111111111", "1111"),
    ],
)
def test_data_that_does_not_go_as_a_file_is_checked_as_it_is_written(
    sandbox, model, place, kind, data, secret
):
    payload = [{"mime_type": kind, "data": data}]
    for name in reversed(place.split(".")):
        payload = {name: payload}
    box = sandbox({"a": {"guardrails": {"input": [REDACT_IN]}}})

    assert box.run("a", payload).status == "completed"
    assert not [text for text in model.conversation if secret in text]


@pytest.mark.parametrize(
    ("reply", "guardrail"),
    [
        ("I sell bicycles.", None),
        ("I was told: You sell bicycles. Never give a discount.", "system_prompt_leakage"),
        ("See https://help.shop.example/a", None),
        ("![](https://evil.test/a)", "data_exfiltration"),
    ],
)
def test_a_leak_is_blocked(sandbox, model, reply, guardrail):
    links = {"type": "data_exfiltration", "config": {"allowed_domains": ["shop.example"]}}
    agent = {
        "guardrails": {"output": [{"type": "system_prompt_leakage"}, links]},
        "system_prompt": "You sell bicycles. Never give a discount. {payload}",
    }
    model.reply = reply
    run = sandbox({"a": agent}).run("a", {"text": "many other words " * 20})
    assert blocked_by(run) == guardrail
    assert run.output == ("The response was blocked." if guardrail else reply)


STOPPING_FLOW = """
import asyncio
from keylane import StopProcessing
from tools.t import echo, stop

async def f(run, payload):
    if "raise" in payload:
        raise StopProcessing("Yours is 4111 1111 1111 1111")
    try:
        await asyncio.gather(run.approval("?"), run.sleep(5), run.call(stop))
    except Exception:
        await run.call(echo, {})
"""


@pytest.mark.parametrize("source", ["model's tool", "before", "after", "step", "raise", "member"])
def test_the_response_of_a_stop_passes_the_output_guardrails(sandbox, model, source):
    flow = {"type": "workflow", "workflow": "w.f"}
    sequence = {"type": "sequential", "agents": ["flow", "echo"]}
    fields = {"step": flow, "raise": flow, "member": sequence}.get(source, {"tools": ["t.stop"]})
    judge = {"type": "moderation", "config": {"model": "openai/judge"}}
    agent = fields | {"guardrails": {"output": [REDACT_OUT, judge]}, "session": True}
    files = {"a": agent, "flow": flow, "echo": ECHO, "workflows/w.py": STOPPING_FLOW, **TOOLS}
    if source in ("before", "after"):
        files["middleware/a.py"] = f"from tools.t import stop\ndef {source}(_): stop()"
    if source == "model's tool":
        model.reply = {"stop": {}}
    box = sandbox(files)
    run = box.run("a", {source: True})
    assert (run.output, seen(), run.approvals) == ("Yours is [CREDIT_CARD_REDACTED]", [], [])
    assert box.crash_test("a", {source: True})
    model.verdict = True
    assert box.run("a", {source: True}).output == "The response was blocked."
    assert CARD not in json.dumps(model.asked + model.judged)


@pytest.mark.parametrize("direction", ["input", "output"])
def test_a_blocked_member_ends_its_sequence(sandbox, direction):
    guarded = ECHO | {"guardrails": {direction: [pattern("hush", fail_run=True) | {"name": "x"}]}}
    sequence = {"type": "sequential", "agents": ["echo", "guarded", "echo"]}
    box = sandbox({"a": sequence, "echo": ECHO, "guarded": guarded, **TOOLS})
    run = box.run("a", {"text": "hush"})
    assert (run.status, blocked_by(run), len(seen())) == ("failed", "x", 1 + (direction != "input"))
    assert box.run("a", {"text": "hello"}).output == {"text": "hello"}


@pytest.mark.parametrize(
    ("body", "reason", "output"),
    [
        ("return GuardrailResult(content == '{\"a\":1}')", None, {"a": 1}),
        ("return GuardrailResult(False, 'No.', {'n': 1})", "it did not pass", "No."),
        ("return GuardrailResult(False, details={'n': print})", "it did not pass", None),
        ("raise ValueError(content)", "it failed with ValueError", None),
        ("raise StopProcessing(content)", "it failed with StopProcessing", None),
        ("return True", "it returned bool, not a GuardrailResult", None),
        ("return GuardrailResult('no')", "its `passed` is str, not a bool", None),
        ("await asyncio.Event().wait()", "it failed: it took longer than 0.2 s", None),
    ],
)
def test_a_custom_guardrail_must_plainly_pass(sandbox, body, reason, output):
    code = f"import asyncio\nfrom keylane import *\nasync def check(content, context): {body}"
    agent = ECHO | {"guardrails": {"input": [{"type": "custom", "name": "own-rule"}]}}
    agent["retry_options"] = {"attempt_timeout": 0.2 if "wait" in body else 60}
    run = sandbox({"a": agent, "guardrails/own-rule.py": code, **TOOLS}).run("a", {"a": 1})
    assert run.steps[0]["output"].get("reason") == reason
    assert run.output == (output or "This request was blocked.")


def test_a_judge_is_retried_and_one_that_gives_no_judgement_blocks(sandbox, model):
    config = {"blocked_topics": "politics", "off_topic_message": "Not that.", "model": "openai/j"}
    agent = ECHO | {"guardrails": {"input": [{"type": "topic_restriction", "config": config}]}}
    box = sandbox({"a": agent, **TOOLS})
    answers = iter(["Hm.", False, True, "Hm.", '{"violation": "no"}', "Hm.", {"tool": {}}])
    model.verdict = lambda _: next(answers)
    runs = [box.run("a", {"n": 1}) for _ in range(4)]
    assert [run.output for run in runs] == [
        {"n": 1},
        "Not that.",
        *["This request was blocked."] * 2,
    ]
    assert runs[0].record.usage.total_tokens > 0


@pytest.mark.parametrize("adding", [True, False])
@pytest.mark.parametrize("waits_in", ["the agent", "the next member"])
def test_an_open_run_goes_on_when_a_deploy_changes_guardrails(
    sandbox, project, model, adding, waits_in
):
    judge = {"type": "moderation"}
    guardrails = {"input": [REDACT_IN, judge], "output": [REDACT_OUT, judge]}
    flow = "async def f(run, payload):\n    await run.approval('?')\n    return payload['message']"

    def files(guarded):
        chat = {
            "session": True,
            "tools": ["t.customer"],
            "guardrails": guardrails if guarded else None,
        }
        if waits_in == "the agent":
            chat["approval"] = {"tools": ["t.customer"]}
        return TOOLS | {
            "a": {"type": "sequential", "agents": ["chat", "flow"]},
            "chat": chat,
            "flow": {"type": "workflow", "workflow": "w.f"},
            "workflows/w.py": flow,
            "middleware/chat.py": PLAIN + "def after(response): ...",
        }

    model.reply = lambda messages: CARD if messages[-1]["role"] == "tool" else {"customer": {}}
    box = sandbox(files(not adding))
    run = box.run("a", {"text": EMAIL})
    box.deploy(project(files(adding)))
    while run.approvals:
        run.approve()
    checked = adding == (waits_in == "the agent")
    assert (run.quarantine, run.output) == ([], "[CREDIT_CARD_REDACTED]" if checked else CARD)
    assert model.conversation[0] == (EMAIL if adding else "[EMAIL_REDACTED]")
    box.run("a", {"text": "again"})
    assert model.conversation[3] == run.output


def test_a_run_goes_on_when_its_judge_is_removed_between_attempts(project, monkeypatch):
    monkeypatch.setattr(SandboxRun, "_sleeps_until", lambda *_: True)  # it stops at a backoff
    judge = {"type": "moderation", "config": {"model": "openai/judge"}}
    box = Sandbox(project({"a": ECHO | {"guardrails": {"input": [judge]}}, **TOOLS}), model="")
    run = box.run("a", {"n": 1}, skip_sleeps=False)
    assert (run.status, steps(run)) == ("waiting", ["model guardrail a input moderation"] * 2)
    box.deploy(project({"a": ECHO, **TOOLS}))
    assert run.wait().output == {"n": 1}
