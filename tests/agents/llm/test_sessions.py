"""Which runs share a conversation, and what is left of it after each kind of end."""

import json

import pytest
from support.chats import Held
from support.provider import KEY, calls, fails, says
from support.waiting import wait_until

from keylane import clock
from keylane.operations.control import cancel
from keylane.operations.sessions import delete_session, list_sessions
from keylane.store.sql import SQL
from keylane.streams.clients import read_to_end

FAILED = "[The run failed before it replied to this message.]"
KEYED = {"session": {"key": "input.chat"}, "tools": ["desk.*"]}
AGENTS = {
    "shared": {"session": True},
    "nullkey": {"session": {"key": None}},
    "none": {"session": False},
    "keyed": KEYED,
    "twin": KEYED,
    "derived": {"session": {"key": "context.user.id"}},
    "blank": {"session": {"key": "input.chat", "history": False}},
    "brief": {"session": {"key": "input.chat", "ttl": 60}},
    "private": KEYED
    | {
        "system_prompt": "MARK-prompt",
        "concurrency": {"key": "chat"},
        "approval": {"tools": ["desk.gated"], "timeout": 0.2, "message": "MARK-message"},
    },
}
FILES = {
    "tools/desk.py": """
        from keylane import StopProcessing, progress

        def look(at: str) -> str:
            progress("looked", "MARK-progress")
            return "MARK-result"

        def breaks():
            raise ValueError("MARK-exception")

        def gated(at: str):
            pass

        def finish():
            raise StopProcessing("goodbye")
    """
}


def heard(request):
    return says(" ".join(request.texts[::2]))


@pytest.mark.parametrize("agent", ["shared", "nullkey"])
def test_without_a_key_all_runs_share_a_session(chats, agent):
    chats.script(agent, heard)
    assert [chats.answer(agent, text=text, chat=text) for text in "ab"] == ["a", "a b"]
    assert chats.session(agent)["runs"] == 2


def test_without_a_session_nothing_is_stored(chats):
    chats.script("none", heard)
    assert [chats.answer("none", text=text) for text in "ab"] == ["a", "b"]
    assert not list_sessions(chats.db, "none")


def test_each_key_and_each_agent_has_a_session_of_its_own(chats):
    chats.script("keyed", heard)
    chats.script("twin", heard)
    keys = ["", "a\0b", "a", "x" * 50_000 + "1", "x" * 50_000 + "2", 0, False, {"a": 1}]
    for text in ("one\0", "two"):
        runs = [chats.ask("keyed", chat=key, text=f"{text}{n}") for n, key in enumerate(keys)]
        outputs = [run.result()["output"] for run in runs]
    assert outputs == [f"one\0{n} two{n}" for n in range(len(keys))]
    assert chats.stored("keyed", "a\0b")[0] == "one\x001"
    assert chats.answer("twin", chat="a", text="alone") == "alone"
    assert [chats.answer("twin", chat=key, text="n") for key in (42, "42", 42.0)][-1] == "n n n"


def test_a_context_key_is_read_after_middleware_and_a_missing_key_means_no_session(chats):
    chats.script("derived", heard)
    ana = {"user": {"id": "ana"}}
    assert [chats.answer("derived", text=text, context=ana) for text in "ab"] == ["a", "a b"]
    assert chats.answer("derived", text="c") == "c"
    assert chats.answer("derived", text="d", context={"user": {"id": None}}) == "d"
    assert [session.key for session in list_sessions(chats.db, "derived")] == ["ana"]


def test_without_history_each_run_starts_empty(chats):
    chats.script("blank", heard)
    assert [chats.answer("blank", chat="c", text=text) for text in "ab"] == ["a", "b"]
    assert chats.stored("blank", "c") == []


def test_the_second_of_two_overlapping_runs_to_write_fails(chats):
    chats.script("keyed", [slow := Held(says("slow")), says("quick")])
    first = chats.ask("keyed", chat="overlap", text="first")
    slow.asked()
    chats.answer("keyed", chat="overlap", text="second")
    slow.release()
    assert "`concurrency: {key: chat, on_conflict: queue}`" in first.result()["error"]
    assert chats.stored("keyed", "overlap") == ["second", "quick", "first", FAILED]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_run_in_flight_does_not_bring_back_a_deleted_session(chats, replaced):
    key, slow = f"deleted-{replaced}", Held(says("slow"))
    chats.script("keyed", [says("secret"), slow, says("fresh")])
    chats.answer("keyed", chat=key)
    run = chats.ask("keyed", chat=key)
    slow.asked()
    delete_session(chats.db, chats.session("keyed", key)["session_id"])
    if replaced:
        chats.answer("keyed", chat=key, text="new")
    slow.release()
    assert run.result()["output"] == "slow"
    if replaced:
        assert chats.stored("keyed", key) == ["new", "fresh"]
    else:
        assert chats.session("keyed", key) is None


def test_failed_cancelled_and_stopped_runs_leave_a_history_that_the_provider_accepts(chats):
    look, held = calls(("look", {"at": "a"})), Held(says("never"))
    stops = calls(("finish", {}), ("look", {"at": "a"}))
    script = [says("one"), look, fails(400), look, held, stops, says("two")]
    model = chats.script("keyed", script)
    chats.answer("keyed", chat="ends", text="first")
    chats.error("keyed", chat="ends", text="fails")
    run = chats.ask("keyed", chat="ends", text="cancelled")
    held.asked()
    cancel(chats.db, run.run_id, "ana")
    assert run.result()["status"] == "cancelled"
    held.release()
    assert chats.answer("keyed", chat="ends", text="stops") == "goodbye"
    assert chats.answer("keyed", chat="ends", text="last") == "two"
    said = [m["content"] for m in model.requests[-1].messages if m["role"] == "user"]
    assert said == ["first", "fails", "cancelled", "stops", "last"]
    assert model.requests[-1].texts[-2] == "goodbye"


def test_a_message_may_be_five_megabytes_and_a_record_does_not_hold_the_history(chats):
    chats.script("keyed", [says("y" * 5_000_000), says("z" * 5_300_000), says("short")])
    chats.answer("keyed", chat="large")
    assert "too large for a session" in chats.error("keyed", chat="large")
    run = chats.ask("keyed", chat="large")
    run.result()
    sizes = [len(text) for text in chats.stored("keyed", "large")]
    assert sizes == [5, 5_000_000, 5, len(FAILED), 5, 5]
    record = json.dumps(run.show(), default=str)
    assert len(record) < 10_000
    assert "$artifact" not in record


def age(chats, key):
    """Let a minute and a second pass for this session."""
    chats.db.execute(
        "update sessions set expires_at = expires_at - 61000000 where key = %s", [json.dumps(key)]
    )


def sweep(chats):
    bounds = {"now": clock.now(), "before": 0, "limit": 100}
    chats.db.execute(SQL["delete_expired_sessions"], bounds)
    return {json.loads(key or "null") for (key,) in chats.db.execute("select key from sessions")}


def test_an_inactive_session_expires_but_not_under_a_run(chats):
    chats.script("brief", [heard, heard, heard, slow := Held(says("slow"))])
    assert [chats.answer("brief", chat="ttl", text=text) for text in "ab"] == ["a", "a b"]
    age(chats, "ttl")
    assert chats.session("brief", "ttl") is None
    assert chats.answer("brief", chat="ttl", text="c") == "c"
    run = chats.ask("brief", chat="ttl", text="d")
    slow.asked()
    age(chats, "ttl")
    assert "ttl" in sweep(chats)
    slow.release()
    run.result()
    assert chats.stored("brief", "ttl") == ["c", "c", "d", "slow"]
    assert "ttl" in sweep(chats)
    age(chats, "ttl")
    assert "ttl" not in sweep(chats)


def test_the_commands_list_show_and_delete_and_never_show_cookies(chats):
    chats.script("twin", heard)
    chats.answer("twin", chat="\x1b[31m", text="[bold]hi")
    chats.db.execute("update sessions set browser_state = 'a-cookie' where agent = 'twin'")
    listed = chats.json("sessions", "list", "--agent", "twin")
    [session_id] = [row["session_id"] for row in listed if row["key"] == "\x1b[31m"]
    shown = chats.cli("sessions", "show", session_id).stdout
    assert "[bold]hi" in shown
    assert "\x1b" not in shown
    assert "a-cookie" not in shown + json.dumps(listed)
    assert chats.json("sessions", "delete", session_id)[0]["deleted"]
    gone = chats.cli("sessions", "delete", session_id)
    assert (gone.returncode, "No session has the id" in gone.stderr) == (1, True)


def test_nothing_private_reaches_receipts_verdicts_metrics_or_logs(chats):
    work = calls(("look", {"at": "MARK-argument"}), ("breaks", {}), ("MARK-name", {}))
    script = [work, fails(500, f"MARK-error {KEY}"), says("MARK-reply")]
    script += [calls(("gated", {"at": "MARK-gated"})), fails(400, f"MARK-refusal {KEY}")]
    model = chats.script("private", script)
    runs = [chats.ask("private", chat="MARK-key", text="MARK-payload") for _ in range(3)]
    results = [run.result() for run in runs]
    assert [result["status"] for result in results] == ["completed", "failed", "failed"]
    for run, verdict in zip(runs, ["uncertain_effect", "failed", "failed"], strict=True):
        run.judged(verdict)
    for marker in ("prompt", "payload", "argument", "result", "exception"):
        assert f"MARK-{marker}" in json.dumps(model.requests[1].body)

    def topic(name):
        messages = read_to_end(chats.settings, chats.settings.topic(name))
        return repr([(message.key(), message.value(), message.headers()) for message in messages])

    node = chats.nodes[0]
    wait_until(lambda: node.metrics().value("keylane_tokens_total", agent="private"))
    for public in (topic("health"), topic("verdicts"), node.get("/metrics")[1], node.log):
        assert "private" in public
        assert "MARK" not in public
        assert KEY not in public
    assert KEY not in json.dumps([results, [run.show() for run in runs]], default=str)
