"""What a session knows of runs that did not end well, and of other agents."""

import json
import threading
from pathlib import Path

import pytest
from support.chats import Held
from support.provider import calls, fails, overflows, says
from support.waiting import wait_until

from keylane.journal.conversation.doubts import HAPPENED, NOT_HAPPENED, REFUSAL
from keylane.journal.conversation.drafts import NO_RESULT, NOT_MADE
from keylane.journal.conversation.turns import STILL_UNKNOWN
from keylane.operations import retention
from keylane.operations.control import cancel, retry
from keylane.operations.sessions import list_sessions

DESK = {
    "session": {"key": "input.chat"},
    "concurrency": {"key": "chat"},
    "tools": ["bank.*"],
    "approval": {"tools": ["bank.close"]},
}
SHARED = {"session": {"key": "input.chat", "scope": "desk"}, "tools": ["bank.*"]}
SUMMARISED_AT_ONCE = {"interval": 1, "keep_recent_runs": 0}
AGENTS = {
    "desk": DESK,
    "hurried": DESK | {"timeout": 5},
    "hooked": DESK,
    "guarded": DESK | {"guardrails": {"output": [{"type": "pii_leakage"}]}},
    "terse": DESK | {"context_compression": {"session_history": SUMMARISED_AT_ONCE}},
    "triage": SHARED,
    "billing": SHARED,
    "brief": SHARED | {"context_compression": {"session_history": {"interval": 2}}},
}
FILES = {
    "agents/raw.yaml": """
        name: raw
        description: d
        model: scripted/raw
        system_prompt: "About {payload}"
        session: {key: input.chat}
        context_compression: {keep_recent_messages: 4}
    """,
    "hooks/hooked.py": """
        def after(tool_name, params, result):
            raise ValueError("it could not be cleaned")
    """,
    "tools/bank.py": """
        import os, time
        from pathlib import Path
        from keylane import StopProcessing

        def _file(context, name):
            return Path(os.environ["WORLD"], f"{context['payload']['chat']}.{name}")

        def refund(amount: int, context):
            with _file(context, "refunds").open("a") as refunds:
                refunds.write(f"{amount}\\n")
            return f"refunded {amount}"

        def slow_refund(context):
            _file(context, "began").touch()
            while not _file(context, "go").exists():
                time.sleep(0.02)
            return "refunded slowly"

        def hang_up(context):
            while not _file(context, "began").exists():
                time.sleep(0.02)
            raise StopProcessing("goodbye")

        def lost_refund():
            raise ConnectionError("reset")

        def close():
            return "closed"
    """,
}
FAILED = "[The run failed before it replied to this message.]"
CANCELLED = "[The run was cancelled before it replied to this message.]"


def refund(amount=5):
    return calls(("refund", {"amount": amount}))


def file(chats, name):
    return Path(chats.env["WORLD"], name)


def remembered(chats, agent, chat):
    """What the next run's model is told, which is also what an operator is shown."""
    shown = chats.stored(agent, chat)
    model = chats.script(agent, [says("ok")])
    chats.answer(agent, chat=chat, text="next")
    told = [text or "" for text in model.requests[0].texts[:-1]]
    assert told == shown == chats.stored(agent, chat)[:-2]
    return [text for text in told if text]


def retried(chats, run):
    new = retry(chats.db, run.run_id, "ana").run_id
    return type(run)(chats, new, run.payload)


def test_a_run_that_refunds_and_then_fails_is_remembered(chats):
    chats.script("desk", [refund(), fails(400)])
    chats.error("desk", chat="fails", text="pay me")
    assert remembered(chats, "desk", "fails") == ["pay me", "refunded 5", FAILED]


def test_a_run_that_times_out_is_remembered(chats):
    chats.script("hurried", [refund(), held := Held(says("late"))])
    assert "timed out" in chats.error("hurried", chat="late", text="pay me")
    held.release()
    assert remembered(chats, "hurried", "late") == ["pay me", "refunded 5", FAILED]


def test_a_waiting_run_that_is_cancelled_says_which_calls_were_made(chats):
    chats.script("desk", [calls(("refund", {"amount": 1}), ("close", {}))])
    run = chats.ask("desk", chat="waits", text="pay and close")
    run.reaches("waiting")
    cancel(chats.db, run.run_id, "ana")
    run.result()
    assert remembered(chats, "desk", "waits") == [
        "pay and close",
        "refunded 1",
        NOT_MADE,
        CANCELLED,
    ]


@pytest.mark.parametrize("how", ["cancel", "stop"])
def test_a_write_in_flight_as_the_run_ends_is_remembered_with_its_result(chats, how):
    beside = [("hang_up", {})] if how == "stop" else []
    chats.script("desk", [calls(("slow_refund", {}), *beside)])
    run = chats.ask("desk", chat=how, text="pay me")
    wait_until(file(chats, f"{how}.began").exists)
    if how == "cancel":
        cancel(chats.db, run.run_id, "ana")
    else:
        wait_until(lambda: "stopped" in json.dumps(run.show(), default=str))
    file(chats, f"{how}.go").touch()
    run.result()
    told = remembered(chats, "desk", how)
    assert told[:2] == ["pay me", "refunded slowly"]
    assert told[-1] == (CANCELLED if how == "cancel" else "goodbye")


@pytest.mark.parametrize(
    ("happened", "told"), [(None, STILL_UNKNOWN), (True, "paid"), (False, NOT_HAPPENED)]
)
def test_an_unknown_effect_is_remembered_as_unknown_until_it_is_resolved(chats, happened, told):
    chat = f"unknown-{happened}"
    chats.script("desk", [calls(("lost_refund", {})), fails(400)])
    run = chats.ask("desk", chat=chat, text="pay me")
    run.result()
    if happened is not None:
        chats.resolve(run.show()["effects"][0], happened, b'"paid"' if happened else None)
    assert remembered(chats, "desk", chat) == ["pay me", told, FAILED]


@pytest.mark.parametrize(("agent", "fails_"), [("desk", False), ("desk", True), ("terse", False)])
def test_a_later_run_cannot_repeat_a_call_until_its_effect_is_known(chats, agent, fails_):
    chat = f"doubt-{fails_}"

    def model(request):
        if request.roles[-1] == "tool":
            return fails(400) if fails_ and len(request.roles) == 3 else says(request.texts[-1])
        return calls(("lost_refund", {})) if request.tools else says("S")

    chats.script(agent, model)
    first = chats.ask(agent, chat=chat)
    first.result()
    for _ in range(2):
        assert REFUSAL in chats.answer(agent, chat=chat)
    chats.resolve(first.show()["effects"][0], happened=fails_)
    assert "It is not known" in chats.answer(agent, chat=chat)
    if agent == "desk":
        assert (HAPPENED if fails_ else NOT_HAPPENED) in remembered(chats, agent, chat)


def test_a_result_that_its_hook_has_not_passed_is_not_shown(chats):
    chats.script("hooked", [refund()])
    chats.error("hooked", chat="hook", text="pay me")
    assert remembered(chats, "hooked", "hook") == ["pay me", NO_RESULT, FAILED]


@pytest.mark.parametrize("repeats", [True, False])
def test_after_retries_the_event_and_each_call_appear_once(chats, repeats):
    chat = f"retry-{repeats}"
    again = [refund()] * repeats
    model = chats.script("desk", [refund(), fails(400), fails(400), *again, says("done")])
    run = chats.ask("desk", chat=chat, text="pay me")
    for _ in range(2):
        assert run.result()["status"] == "failed"
        assert [text for text in chats.stored("desk", chat) if text] == [
            "pay me",
            "refunded 5",
            FAILED,
        ]
        run = retried(chats, run)
    assert run.result()["output"] == "done"
    assert model.requests[3].texts == ["pay me"]
    assert remembered(chats, "desk", chat) == ["pay me", "refunded 5", "done"]
    assert file(chats, f"{chat}.refunds").read_text() == "5\n"


def test_a_message_that_overflows_does_not_fail_every_later_run(chats):
    chats.script("desk", [overflows()])
    chats.error("desk", chat="huge", text="x" * 100_000)
    [kept, _] = remembered(chats, "desk", "huge")
    assert kept.startswith("x" * 2000 + "\n\n[These are the first 2000 of 100000")


def test_agents_of_one_scope_share_a_conversation_and_may_overlap(chats):
    chats.script("triage", [says("hello"), slow := Held(says("slow"))])
    billing = chats.script("billing", [refund(), says("paid")])
    chats.answer("triage", chat="shared", text="I am Ana")
    run = chats.ask("triage", chat="shared", text="still there?")
    slow.asked()
    chats.answer("billing", chat="shared", text="pay me")
    slow.release()
    assert run.result()["output"] == "slow"
    assert billing.requests[0].texts == ["I am Ana", "hello", "pay me"]
    told = remembered(chats, "billing", "shared")
    assert told == ["I am Ana", "hello", "pay me", "refunded 5", "paid", "still there?", "slow"]
    session = chats.session("triage", "shared")
    assert (session["scope"], session["messages"][0]["agent_name"]) == ("desk", "triage")
    assert list_sessions(chats.db, "triage") == list_sessions(chats.db, "billing")


def test_a_summary_loses_no_turn_that_another_agent_adds_meanwhile(chats):
    chats.script("triage", [says("a1"), says("a3")])
    chats.script("brief", [says("a2"), summary := Held(says("S"))])
    chats.answer("triage", chat="summary", text="q1")
    run = chats.ask("brief", chat="summary", text="q2")
    summary.asked()
    chats.answer("triage", chat="summary", text="q3")
    summary.release()
    run.result()
    assert chats.stored("brief", "summary") == ["S", "q3", "a3", "q2", "a2"]


def test_the_default_message_has_the_files_and_not_the_kafka_key(chats):
    model = chats.script("raw", [says("a dot"), says("red")])
    image = {"name": "dot.png", "mime_type": "image/png", "data": "iVBORw0KGgo="}
    link = {"mime_type": "image/png", "url": f"{chats.provider.url}/never.png"}
    chats.answer("raw", chat="files", files=[image, link])
    chats.answer("raw", chat="files")
    text, _, picture = model.requests[0].texts[0]
    named = {"name": "dot.png", "mime_type": "image/png"}
    assert json.loads(text["text"]) == {"chat": "files", "files": [named, link]}
    assert model.requests[0].system == f"About {text['text']}"
    assert picture["image_url"]["url"] == "data:image/png;base64,iVBORw0KGgo="
    assert model.requests[1].texts[0] == model.requests[0].texts[0]
    assert chats.session("raw", "files")["messages"][0]["files"] == ["dot.png"]


@pytest.mark.parametrize("earlier", [1, 3])
def test_compression_leaves_out_the_photos_of_earlier_turns(chats, earlier):
    def photos(request):
        return json.dumps(request.body).count("base64,")

    def limited(request):
        return fails(413, "Request Entity Too Large") if photos(request) > earlier else says("ok")

    model = chats.script("raw", limited)
    photo = {"mime_type": "image/png", "data": "iVBORw0KGgo="}
    for _ in range(earlier + 1):
        chats.answer("raw", chat=f"photos-{earlier}", files=[photo])
    assert [photos(request) for request in model.requests[-3:]] == [earlier + 1, 0, 1]


@pytest.mark.parametrize("last", [says("Done."), fails(400)], ids=["completes", "fails"])
def test_what_no_output_guardrail_has_seen_is_not_kept(chats, last):
    aside, chat = refund(), f"aside-{last.status}"
    aside.body["choices"][0]["message"]["content"] = "Your SSN is 123-45-6789"
    chats.script("guarded", [aside, last])
    chats.ask("guarded", chat=chat, text="pay me").result()
    assert remembered(chats, "guarded", chat)[:-1] == ["pay me", "refunded 5"]


def test_a_turn_outlives_the_record_of_its_run(chats):
    chats.script("desk", [refund(), fails(400)])
    run = chats.ask("desk", chat="old", text="pay me")
    run.judged("failed")
    chats.cli("health", "ack", run.run_id)

    def swept():
        retention.sweep(chats.db, chats.artifacts, 0, threading.Event())
        return not chats.db.execute("select from journal where run_id = %s", [run.run_id]).rowcount

    wait_until(swept)
    assert remembered(chats, "desk", "old") == ["pay me", "refunded 5", FAILED]
