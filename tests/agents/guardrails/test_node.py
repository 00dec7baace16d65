"""Guardrails in real processes: what is published, and what a kill -9 repeats."""

import json

import pytest
from support.chats import PLAIN_TEXT, Chats, Held
from support.provider import says
from support.waiting import wait_until

from keylane.errors import Conflict
from keylane.operations.control import recheck

CARD, EMAIL = "4111 1111 1111 1111", "ana@example.com"
FILES = {
    "guardrails/counted.py": """
        import os
        from pathlib import Path
        from keylane import GuardrailResult

        def check(content, context):
            with Path(os.environ["WORLD"], context["run_id"]).open("a") as calls:
                calls.write(content + "\\n")
            return GuardrailResult(True)
    """,
    "tools/t.py": """
        from keylane import tool

        @tool(read_only=True)
        def echo(payload):
            return payload["text"]
    """,
    "checks/c.py": "def never(output): return False",
    "middleware/support.py": PLAIN_TEXT,
}


def judge(kind, model):
    return {"type": kind, "config": {"model": f"scripted/{model}"}}


@pytest.fixture(scope="module")
def chats(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("guardrails")) as chats:
        counted = {"type": "custom", "name": "counted"}
        inward = [judge("prompt_injection", "first"), {"type": "pii", "mode": "redact"}, counted]
        outward = [{"type": "pii_leakage", "mode": "redact"}, counted, judge("relevance", "last")]
        guardrails = {"input": inward, "output": outward}
        chats.llm("support", guardrails=guardrails, session={"key": "input.chat"})
        echo = {"tool_name": "t.echo", "concurrency": None}
        guardrails = {"input": [{"type": "pii", "config": {"entities": "email", "fail_run": True}}]}
        guardrails["output"] = [{"type": "pii_leakage"}]
        chats.agent("quick", "", guardrails=guardrails, **echo)
        health = {"deliverable": "c.never", "stuck_after": 1}
        chats.agent("checked", "", guardrails=guardrails, health=health, **echo)
        chats.write(FILES)
        chats.start("router", "scheduler", "health")
        chats.worker = chats.start("worker", env={"KEYLANE_LEASE_SECONDS": "4"})
        yield chats


def test_a_plain_tool_agent_is_guarded_and_what_matched_is_published_nowhere(chats):
    runs = [chats.ask("quick", text=text) for text in ("hello", EMAIL, CARD)]
    results = [run.result() for run in runs]
    assert [
        (r["status"], r["output"], r["context"].get("blocked_by_guardrail")) for r in results
    ] == [
        ("completed", "hello", None),
        ("failed", "This request was blocked.", "pii"),
        ("completed", "The response was blocked.", "pii_leakage"),
    ]
    assert results[1]["error"] == "blocked by the input guardrail pii: it holds: email"
    log = chats.worker.log
    assert "a guardrail blocked" in log
    published = json.dumps([results, [run.receipts() for run in runs]]) + log
    assert EMAIL not in published
    assert CARD not in published
    labels = {"agent": "quick", "direction": "output", "rule": "pii_leakage", "outcome": "blocked"}
    wait_until(lambda: chats.worker.metrics().value("keylane_guardrails_total", **labels) == 1)


def test_a_blocked_run_is_no_false_success(chats):
    passed, blocked = chats.ask("checked", text="hello"), chats.ask("checked", text=CARD)
    passed.judged("false_success")
    assert "no deterministic check has confirmed it" in blocked.judged("unverified")["reason"]
    assert blocked.receipts("deliverable") == []
    with pytest.raises(Conflict, match="the guardrail pii_leakage blocked it"):
        recheck(chats.db, blocked.run_id, "ana")


def test_a_kill_asks_no_finished_guardrail_again(chats):
    passes = says('{"violation": false}')
    first = chats.script("first", lambda _: passes)
    model = chats.script("support", lambda _: says(f"Yours is {CARD}"))
    last = chats.script("last", [held := Held(says('{"violation": true}')), passes])
    run = chats.ask("support", chat="c", text=f"I am {EMAIL}")
    held.asked()
    chats.worker.kill()
    held.release()
    chats.worker = chats.start("worker")

    result, reply = run.result(), "Yours is [CREDIT_CARD_REDACTED]"
    assert (result["output"], result["token_usage"]["total_tokens"]) == (reply, 3 * 12)
    assert [len(each.requests) for each in (first, model, last)] == [1, 1, 2]  # one was in flight
    calls = (chats.world / run.run_id).read_text().splitlines()
    assert calls == ['{"chat":"c","text":"I am [EMAIL_REDACTED]"}', reply]
    assert chats.stored("support", "c") == ["I am [EMAIL_REDACTED]", reply]
    sent = json.dumps([request.body for request in chats.provider.requests])
    assert EMAIL not in sent
    assert CARD not in sent
