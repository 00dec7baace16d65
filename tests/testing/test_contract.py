"""What the sandbox promises to do as PostgreSQL and a node do. Every test runs against both."""

import secrets
from contextlib import closing
from datetime import datetime

import msgspec
import pytest
from support.contract import MemoryStore, NodeEnvironment, PostgresStore
from support.services import fresh_variables, remove_environment
from support.system import LONG_LEASE, System, write_files
from support.waiting import wait_until

from keylane import Happened, NotHappened
from keylane.clock import SECOND
from keylane.errors import Conflict, UsageError
from keylane.journal import entries as e
from keylane.journal.changes import Change, ClosedWait, End, WaitRow, as_text
from keylane.journal.sessions import Addition, Closing, Opening
from keylane.messages.commands import Event
from keylane.settings import settings_from
from keylane.testing import Sandbox

# The stores


@pytest.fixture(scope="module", params=["postgres", "memory"])
def store(request, tmp_path_factory):
    if request.param == "memory":
        yield MemoryStore()
        return
    services = request.getfixturevalue("services")
    settings = settings_from(fresh_variables(services), tmp_path_factory.mktemp("store"))
    with closing(PostgresStore(settings)) as store:
        yield store
    remove_environment(services, settings.environment)


@pytest.fixture
def run_id(store):
    run_id = secrets.token_hex(16)
    store.admit(Event(run_id=run_id, agent="a", lane=run_id, at=1), b"{}")
    return run_id


class Session:
    def __init__(self, store):
        self._id, self.call = secrets.token_hex(8), store.session

    def with_drafts(self, run_id="gone", now=0, expires_at=None, author="a"):
        names = {"agent": author, "author": author, "scope": None, "key": None, "run_id": run_id}
        opening = Opening(session_id=self._id, now=now, expires_at=expires_at, **names)
        head, drafts = self.call("open", opening)
        return msgspec.structs.replace(head, slot="slot"), drafts

    def open(self, *arguments, **fields):
        return self.with_drafts(*arguments, **fields)[0]

    def save(self, head, writer, **fields):
        usual = {"body": writer, "summary": None, "summarised": 0, "prompt_tokens": 0}
        usual |= {"author": "a", "run_id": "gone", "replaced": [], "now": 0, "expires_at": None}
        return self.call("save", head, Addition(writer=writer, **usual | fields))

    def add(self, *writers, **fields):
        assert {self.save(self.open(), writer, **fields) for writer in writers} == {"saved"}

    def history(self, head=None):
        return self.call("history", head or self.open())


@pytest.fixture
def session(store):
    return Session(store)


def test_a_session_has_the_turns_up_to_its_head(session):
    session.add("a", "b", prompt_tokens=7)
    head = session.open()
    session.add("c")
    assert (head.runs, head.summarised, head.prompt_tokens) == (2, 0, 7)
    assert session.history(head) == [(1, "a"), (2, "b")]


def test_a_run_without_history_counts_but_adds_no_turn(session):
    session.add("a", body=None)
    session.add("b")
    assert session.history() == [(2, "b")]


def test_a_summary_replaces_the_turns_that_it_covers(session):
    session.add("a", "b")
    session.add("c", summary="ab", summarised=2)
    assert session.history() == [(2, "ab"), (3, "c")]
    earlier = session.open()
    session.add("d", summary="abcd", summarised=4)
    assert (session.history(), session.open().summarised) == ([(4, "abcd")], 4)
    assert session.history(earlier) == [(4, "abcd")]  # rather than nothing at all


def test_a_save_may_be_repeated_but_not_overtake(session):
    head = session.open()
    assert [session.save(head, writer) for writer in "aab"] == ["saved", "saved", "overtaken"]
    session.add("c")
    assert (session.save(head, "a"), session.history()) == ("saved", [(1, "a"), (2, "c")])


def test_a_save_is_known_only_by_its_turn_or_as_the_latest(session):
    head = session.open()
    assert [session.save(head, "a", body=None) for _ in range(2)] == ["saved", "saved"]
    session.add("b")
    assert session.save(head, "a", body=None) == "overtaken"


def test_agents_append_past_each_other_and_a_repeated_save_adds_nothing(session):
    head = session.open()
    for _ in range(2):
        assert session.save(head, "a", body=None) == session.save(head, "b", author="b") == "saved"
    assert session.history() == [(2, "b")]
    assert [session.open(author=name).answered for name in "abc"] == [1, 2, None]


def test_a_summary_stands_for_no_turn_that_its_run_has_not_seen(session):
    head = session.open()
    session.save(head, "b", author="b")
    session.save(head, "a", summary="a", summarised=1)
    assert session.history() == [(1, "b"), (2, "a")]


def test_a_draft_is_offered_once_its_run_has_ended_and_becomes_one_turn(store, session, run_id):
    session.add("earlier")
    head = session.open(run_id)
    session.call("keep_draft", head, run_id, "draft", 0)
    assert (session.with_drafts(run_id)[1], session.with_drafts()[1]) == (["draft"], [])
    store.apply(Change(run_id, move=End(run_id, "failed", 1)))
    assert session.with_drafts()[1] == ["draft"]
    names = {"life": head.life, "run_id": run_id, "slot": head.slot, "draft": "draft"}
    for _ in range(2):
        session.call("close_draft", Closing(**names, body="turn", replaced=[1]))
    assert (session.history(), session.with_drafts()[1]) == ([(2, "turn")], [])
    assert session.save(head, "overlapping") == "saved"


def test_a_draft_keeps_its_session_alive_and_goes_when_its_turn_is_saved(session, run_id):
    head = session.open(run_id)
    session.call("keep_draft", head, run_id, "draft", 0)
    session.open(author="b", expires_at=10)
    assert session.open(author="b", now=20).life == head.life
    session.save(head, "a", run_id=run_id)
    assert session.with_drafts(run_id)[1] == []


def test_browser_state_is_kept_unless_another_run_has_saved(session):
    head = session.open()
    assert session.call("browser_state", head) is None
    session.call("keep_browser_state", head, "a", "first")
    session.add("a")
    session.call("keep_browser_state", head, "a", "stale")
    assert session.call("browser_state", session.open()) == "first"


def test_an_expired_session_starts_anew_and_takes_nothing_from_the_old_one(session):
    session.add("a", expires_at=10)
    old = session.open(now=9, expires_at=20)
    assert session.open(now=19, expires_at=20) == old
    new = session.open(now=20)
    assert (old.runs, new.runs, new.life != old.life) == (1, 0, True)
    session.call("keep_browser_state", old, "a", "stale")
    assert (session.save(old, "b"), session.history(old), session.history()) == ("deleted", [], [])
    assert session.call("browser_state", new) is None


def test_a_session_does_not_expire_while_the_run_that_opened_it_goes_on(store, session, run_id):
    session.add("a")
    head = session.open(run_id, expires_at=10)
    assert session.open(run_id, now=20, expires_at=30) == head
    store.apply(Change(run_id, move=End(run_id, "completed", 1)))
    assert session.open(now=40).runs == 0


def decided(outcome, by="ana"):
    return e.Decision(v=1, outcome=outcome, by=by)


def open_wait(store, run_id, kind, name="go", **fields):
    usual = {"token": secrets.token_hex(8), "waiter": run_id, "deadline": None}
    about = {"agent": "a", "owner": None, "detail": "{}", "opened_at": 1}
    wait = WaitRow(run_id=run_id, kind=kind, name=name, **about, **usual | fields)
    store.apply(Change(run_id, opened=[wait]))
    return wait.token


def close_wait(store, run_id, token, decision):
    store.apply(Change(run_id, closed=[ClosedWait(token, as_text(decision))]))


def test_a_wait_keeps_its_first_decision(store, run_id):
    token = open_wait(store, run_id, "approval")
    assert store.decision(token) is None
    close_wait(store, run_id, token, decided("approved"))
    close_wait(store, run_id, token, e.WITHDRAWN)
    open_wait(store, run_id, "approval", token=token)
    assert store.decision(token) == decided("approved")


def test_a_wait_that_was_never_opened_has_no_decision(store, run_id):
    close_wait(store, run_id, "unknown", e.WITHDRAWN)
    assert store.decision("unknown") is None


def test_a_wait_expires_when_it_is_read_unless_it_was_decided(store, run_id):
    past = store.now() - SECOND
    late, in_time = (open_wait(store, run_id, "approval", deadline=past) for _ in range(2))
    close_wait(store, run_id, in_time, decided("approved"))
    assert (store.decision(late), store.decision(in_time)) == (e.EXPIRED, decided("approved"))
    close_wait(store, run_id, late, decided("approved"))
    assert store.decision(late) == e.EXPIRED
    assert not store.decision(open_wait(store, run_id, "approval", deadline=past + 600 * SECOND))


def test_early_signals_go_to_their_own_waits_in_order(store, run_id):
    for name, by in [("go", "first"), ("stop", "other"), ("go", "second")]:
        store.keep_signal(run_id, name, decided("signalled", by))
    assert not store.decision(open_wait(store, "another run", "signal"))
    assert not store.decision(open_wait(store, run_id, "approval"))
    found = [store.decision(open_wait(store, run_id, "signal")) for _ in range(3)]
    assert [each and each.by for each in found] == ["first", "second", None]


def test_a_signal_wait_that_is_stored_again_keeps_its_signal(store, run_id):
    for by in ("first", "second"):
        store.keep_signal(run_id, "go", decided("signalled", by))
    token = open_wait(store, run_id, "signal")
    open_wait(store, run_id, "signal", token=token)
    assert store.decision(token).by == "first"


def test_a_late_result_stands_when_the_next_owner_opens_its_wait(store, run_id):
    late = decided("returned", "worker 1")
    token = open_wait(store, run_id, "effect", decision=as_text(late))
    open_wait(store, run_id, "effect", token=token, waiter="its retry")
    close_wait(store, run_id, token, decided("not_happened"))
    assert store.decision(token) == late


def test_a_journal_is_its_admission_and_then_what_was_added_in_order(store, run_id):
    notes = [e.Note(1, at, "cancel", {"by": "a\0\x1e\n é"}) for at in (3, 2)]
    for note in notes:
        store.apply(Change(run_id, msgspec.json.encode(note)))
        store.apply(Change(run_id))
    store.apply(Change(run_id, move=End(run_id, "cancelled", 4)))
    admission, *rest = store.rows(run_id)
    assert (admission.event.run_id, rest) == (run_id, notes)
    assert store.rows("unknown") == []


# A node and a sandbox

FLOWS = """
    import time
    from pathlib import Path
    from keylane import *

    @tool(read_only=True)
    def look(context: dict):
        return dict(context)

    def write(path: str, fails: int = 0):
        with open(path, "a") as file:
            file.write("x")
        if len(Path(path).read_text()) <= fails:
            raise OSError("reset by peer")
        return "written"

    @tool(timeout=0.2)
    def slow():
        time.sleep(0.6)
        return "late"

    async def sees(run, payload):
        return {"payload": payload, "context": await run.call(look)}

    async def asks(run, payload):
        try:
            return await run.approval("Go?", owner="ana", timeout=payload.get("timeout", 600))
        except Rejected as rejection:
            return str(rejection)

    async def listens(run, payload):
        await run.approval("Go?")
        values = [await run.signal("text", timeout=600) for _ in range(3)]
        return [len(value) if isinstance(value, str) else value for value in values]

    async def writes(run, payload):
        written = await run.call(write, payload["path"], payload.get("fails", 0))
        if payload.get("refuses"):
            raise PermanentError("refused")
        return written

    async def overruns(run, payload):
        return await run.call(slow)

    async def emits(run, payload):
        await run.emit(payload["topic"], {"n": 1}, key=7, headers={"h": "v"})
        raise PermanentError("refused")

    async def pins(run, payload):
        await run.file(payload["path"])
        await run.signal("go", timeout=600)
        return "done"
"""
AGENTS = ["sees", "asks", "listens", "writes", "overruns", "emits", "pins"]
# Only a full run starts, so no test depends on how soon its events come.
GATHERS = """
    name: gathers
    description: x
    type: workflow
    workflow: flows.sees
    concurrency: {key: chat, on_conflict: collect, debounce: 600, max_events: 3}
"""


COUNTS = {
    "agents/counts.yaml": "{name: counts, description: x, type: workflow, workflow: counts.flow, "
    "concurrency: {key: id}, state: true}",
    "workflows/counts.py": """
        async def flow(run, payload):
            run.state["n"] = run.state.get("n", 0) + 1
            return run.state["n"] // payload["by"]
    """,
}


def project(*agents):
    agent = "{{name: {0}, description: x, type: workflow, workflow: flows.{0}}}"
    files = {"workflows/flows.py": FLOWS, "agents/gathers.yaml": GATHERS, **COUNTS}
    return files | {f"agents/{n}.yaml": agent.format(n) for n in agents}


@pytest.fixture(scope="module", params=["node", "sandbox"])
def keylane(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_files(folder / "project", project(*AGENTS))
    if request.param == "sandbox":
        yield Sandbox(folder / "project")
        return
    with System(request.getfixturevalue("services"), folder, LONG_LEASE) as system:
        yield NodeEnvironment(system)


def events(run):
    return [line["event"] for line in run.show()["history"]]


def noted(run, event):
    """Without who did it, which is `test` in a sandbox."""
    details = [line["detail"] for line in run.show()["history"] if line["event"] == event]
    assert all(each.pop("by") for each in details)
    return details


def reports(run, *expected):
    """A node's receipts follow a moment later."""

    def sent():
        return [(r["state"], r.get("evidence")) for r in run.receipts if r["kind"] == "effect"]

    return wait_until(lambda: sent()[-len(expected) :] == list(expected), timeout=10)


@pytest.mark.parametrize(
    ("event", "fields"),
    [
        ({"n": 1, "text": "é\0"}, {"n": 1, "text": "é\0"}),
        ({}, {}),
        ({"_kafka": "forged", "n": 1}, {"n": 1}),
        ("hello", {"message": "hello"}),
        ([1, 2], {"message": [1, 2]}),
    ],
)
def test_a_payload_says_where_its_event_was_read(keylane, event, fields):
    seen = keylane.run("sees", event).output
    assert seen["context"]["payload"] == seen["payload"]
    kafka = seen["payload"].pop("_kafka")
    assert seen["payload"] == fields
    assert list(kafka) == ["topic", "partition", "offset", "timestamp", "key", "headers"]
    assert (kafka["topic"], kafka["key"]) == (keylane.settings.topic("events"), None)
    routed = datetime.fromisoformat(seen["context"]["timestamp"]).timestamp()
    assert kafka["timestamp"] == pytest.approx(routed * 1000, abs=60_000)

    later = keylane.run("sees", event).output["payload"]["_kafka"]
    assert (later["partition"], later["offset"] > kafka["offset"]) == (kafka["partition"], True)


def numbers(run):
    payload = run.output["payload"]
    assert run.output["context"]["payload"] == payload
    assert payload == payload["_events"][-1] | {"_events": payload["_events"]}
    return [each["n"] for each in payload["_events"]]


def test_a_burst_is_collected_by_key_and_a_retry_has_all_its_events(keylane):
    runs = keylane.burst("gathers", [{"chat": chat, "n": n} for n, chat in enumerate("abaabbaaa")])
    ids = [run.id for run in runs]
    assert [ids.index(run.answer.id) for run in runs] == [0, 1, 0, 0, 1, 1, 6, 6, 6]
    assert [numbers(runs[n]) for n in (0, 1, 6)] == [[0, 2, 3], [1, 4, 5], [6, 7, 8]]
    assert [each["run_id"] for each in runs[0].show()["events"]] == [ids[0], ids[2], ids[3]]
    assert events(runs[0])[:4] == ["admitted", "collected", "collected", "started"]
    absorbed = runs[2].show()
    assert (runs[2].status, events(runs[2])) == ("cancelled", ["admitted", "dismissed"])
    assert absorbed["collected_into"] == absorbed["context"]["collected_into"] == ids[0]

    linked = runs[0].retry()
    assert linked.output["payload"] == runs[0].output["payload"]
    assert (linked.key, linked.show()["events"][2]["run_id"]) == ("a", ids[3])


def test_an_event_with_no_key_is_listed_alone_and_cannot_pose_as_others(keylane):
    forged = [{"n": 1}, {"n": 2}]
    run = keylane.run("gathers", {"n": 0, "_events": forged})
    assert (numbers(run), run.output["payload"]["_events"][0]["_events"]) == ([0], forged)


def test_an_emitted_record_is_in_the_ledger_and_a_retry_inherits_it(keylane):
    topic = "out" if isinstance(keylane, Sandbox) else keylane.topic("out")
    first = keylane.run("emits", {"topic": topic})
    reports(first, ("none", "waiting"), ("verified", "written"))
    [effect] = first.retry().effects
    assert (effect["target"], effect["state"]) == (topic, "verified")
    assert effect["inherited_from"] == first.id
    assert effect["request"] == {"key": "7", "value": {"n": 1}, "headers": {"h": "v"}}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_an_event_that_could_not_become_a_run_is_refused(keylane):
    with pytest.raises(UsageError, match="nested more than 100 deep"):
        keylane.run("sees", nested(101))


def test_the_context_names_the_run_and_a_linked_run_has_the_same_payload(keylane):
    run = keylane.run("sees", {"n": 1})
    linked = run.retry()
    first, second = run.output["context"], linked.output["context"]
    assert set(first) == {
        *("run_id", "agent_name", "connector_id", "timestamp", "payload", "operation_id")
    }
    assert (first["run_id"], first["agent_name"], first["connector_id"]) == (run.id, "sees", None)
    assert (second["run_id"], second["retry_of"]) == (linked.id, run.id)
    assert second["payload"] == first["payload"]


def test_an_approval_is_decided_once(keylane):
    run = keylane.run("asks", {})
    [approval] = run.approvals
    assert set(approval) == {
        *("resume_token", "run_id", "agent_name", "owner", "opened_at", "deadline"),
        *("message", "tool", "arguments", "defaults", "key"),
    }
    assert (approval["message"], approval["owner"]) == ("Go?", "ana")
    token = approval["resume_token"]
    assert (run.approve(token, reason="fine").output["reason"], run.approvals) == ("fine", [])
    with pytest.raises(Conflict):
        run.reject(token)
    assert noted(run, "approved") == [{"token": token, "reason": "fine"}]
    assert events(run) == [
        *("admitted", "started", "asked", "opened", "suspended"),
        *("approved", "started", "closed", "finished", "ended"),
    ]


def test_a_rejection_has_a_bounded_reason(keylane):
    run = keylane.run("asks", {})
    with pytest.raises(UsageError):
        run.reject(reason="x" * 2001)
    assert run.reject(reason="no").output.endswith(": no")


def test_an_approval_expires(keylane):
    run = keylane.run("asks", {"timeout": 0.5}).wait()
    [wait] = run.show()["waits"]
    assert (wait["outcome"], "deadline" in run.output) == ("expired", True)
    with pytest.raises(Conflict):
        run.approve(wait["resume_token"])


def test_early_signals_are_kept_in_order_and_wake_nothing(keylane):
    run = keylane.run("listens", {}).signal("text", 1).signal("other", 2).signal("text")
    assert events(run)[-4:] == ["suspended", "signalled", "signalled", "signalled"]
    assert [note["name"] for note in noted(run, "signalled")] == ["text", "other", "text"]
    assert run.approve().signal("text", "x" * 100_000).output == [1, None, 100_000]
    with pytest.raises(Conflict):
        run.signal("text")


@pytest.mark.parametrize(
    ("name", "value"),
    [("x" * 201, 1), ("text", "x" * 1_000_001), ("text", nested(101))],
    ids=["name", "size", "depth"],
)
def test_a_signal_past_a_limit_is_refused(keylane, name, value):
    run = keylane.run("listens", {})
    with pytest.raises(UsageError):
        run.signal(name, value)
    assert events(run)[-1] == "suspended"


def test_a_cancel_withdraws_the_waits_and_is_final(keylane):
    run = keylane.run("asks", {})
    [approval] = run.approvals
    assert (run.cancel().status, run.output, run.error) == ("cancelled", None, None)
    assert events(run)[-3:] == ["cancel", "closed", "ended"]
    assert [wait["outcome"] for wait in run.show()["waits"]] == ["withdrawn"]
    for action in (
        run.cancel,
        run.retry,
        run.replan,
        lambda: run.approve(approval["resume_token"]),
    ):
        with pytest.raises(Conflict):
            action()


@pytest.mark.parametrize(
    ("refuses", "status", "action"), [(True, "failed", "retry"), (False, "completed", "reopen")]
)
def test_a_run_is_linked_once_and_its_write_is_not_made_again(
    keylane, tmp_path, refuses, status, action
):
    run = keylane.run("writes", {"path": str(tmp_path / "out"), "refuses": refuses})
    linked = run.retry()
    with pytest.raises(Conflict, match=f"already .*, as {linked.id}"):
        run.retry()
    assert noted(run, action) == [{"retried_as": linked.id}]
    assert (run.status, linked.status, linked.retry().status) == (status,) * 3
    assert [effect["inherited_from"] for effect in linked.effects] == [run.id]
    assert (tmp_path / "out").read_text() == "x"


def test_a_run_that_has_not_ended_is_neither_retried_nor_replanned(keylane):
    run = keylane.run("asks", {})
    for action in (run.retry, run.replan):
        with pytest.raises(Conflict):
            action()


@pytest.mark.parametrize(
    ("answer", "state", "output", "calls"),
    [(Happened("theirs"), "verified", "theirs", "x"), (NotHappened(), "none", "written", "xx")],
)
@pytest.mark.parametrize("before_the_retry", [True, False])
def test_an_unknown_effect_is_resolved_once_for_a_run_and_its_retry(
    keylane, tmp_path, answer, state, output, calls, before_the_retry
):
    run = keylane.run("writes", {"path": str(tmp_path / "out"), "fails": 1})
    assert (run.status, run.effects[0]["state"]) == ("failed", "unknown")
    if before_the_retry:
        assert reports(run.resolve(answer), (state, "operator"))
        linked = run.retry()
    else:
        linked = run.retry()
        assert linked.status == "waiting"
        linked.resolve(answer)
    assert (linked.output, (tmp_path / "out").read_text()) == (output, calls)
    assert (run.effects[0]["state"], run.effects[0]["evidence"]) == (state, "operator")
    with pytest.raises(Conflict):
        run.resolve(answer)


def test_a_call_that_returns_after_its_timeout_is_waited_for(keylane):
    run = keylane.run("overruns", {})
    assert (run.status, run.output) == ("completed", "late")
    assert [(each["state"], each["attempts"]) for each in run.effects] == [("verified", 1)]


@pytest.fixture
def quarantined(keylane, tmp_path):
    (path := tmp_path / "pinned").write_text("before")
    run = keylane.run("pins", {"path": str(path)})
    path.write_text("after")
    assert run.signal("go").quarantine == [f"the file {path} changed"]
    return run


def test_a_migrated_run_keeps_what_was_decided(quarantined):
    with pytest.raises(UsageError, match="not a reference"):
        quarantined.migrate("not a name")
    assert quarantined.migrate("missing.function").status == "quarantined"
    assert (quarantined.migrate().output, quarantined.quarantine) == ("done", [])
    assert noted(quarantined, "migrate") == [{"function": "missing.function"}, {}]


def test_state_counts_each_completed_event_of_a_key_once(keylane):
    first, failed = (keylane.run("counts", {"id": "a", "by": by}) for by in (1, 0))
    assert (first.output, failed.status, first.retry().output) == (1, "failed", 1)
    assert [keylane.run("counts", {"id": id, "by": 1}).output for id in "ab"] == [2, 1]


def test_a_replanned_run_starts_over_with_the_signal_that_came_in_quarantine(quarantined):
    assert quarantined.signal("go").status == "quarantined"
    assert quarantined.replan().output == "done"


def test_a_quarantined_run_can_be_cancelled_but_not_retried(quarantined):
    with pytest.raises(Conflict):
        quarantined.retry()
    assert (quarantined.cancel().status, quarantined.quarantine) == ("cancelled", [])


def test_a_run_whose_agent_is_removed_is_quarantined_until_it_is_back(keylane, tmp_path):
    run = keylane.run("asks", {})
    write_files(tmp_path / "without", project("sees"))
    write_files(tmp_path / "with", project(*AGENTS))
    keylane.deploy(tmp_path / "without")
    try:
        assert run.approve().quarantine == ["its agent was removed"]
        wait_until(lambda: "quarantine" in [each.get("wait_id") for each in run.receipts])
    finally:
        keylane.deploy(tmp_path / "with")
    assert run.migrate().status == "completed"
