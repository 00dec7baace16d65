"""When a run makes way, and what the next one repeats, in a sandbox."""

import re
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from msgspec import structs
from support.system import write_files

from keylane import Happened, NotHappened
from keylane.engine.restarts.carrying import carried
from keylane.errors import UsageError
from keylane.testing import Sandbox
from keylane.testing.host import Arrival, Trial
from keylane.testing.sandbox_run import SandboxRun
from keylane.testing.script import Script

TOOLS = """
import asyncio
from keylane import *
seen = []

def refund(amount: int):
    seen.append(amount)
    return amount

@tool(idempotent=True)
def label(amount: int):
    seen.append(f"label {amount}")

@tool(idempotent=True)
def flaky():
    seen.append("flaky")
    if seen.count("flaky") == 1:
        raise ValueError("the line dropped")

def report():
    seen.append("report")
    return "lorem " * 50_000

def breaks():
    raise ValueError("the line dropped")

def declines():
    raise PermanentError("no")

def whole(payload):
    seen.append([each["n"] for each in payload.get("_events", [payload])])

def invoice():
    seen.append("invoice")

@tool(read_only=True)
def refunded():
    return sum(each for each in seen if isinstance(each, int))

@tool(read_only=True)
async def look():
    await asyncio.sleep(0.02)
"""
EVENTS = [{"key": 1, "n": n} for n in (5, 7, 9)]


@pytest.fixture
def sandbox(tmp_path):
    def make(body="pass", mode="collect", fields="type: workflow\nworkflow: main.flow", **more):
        terms = more.pop("terms", "")
        rule = f"concurrency: {{key: key, on_conflict: {mode}, restart: true, {terms}}}"
        lines = "\n".join(f"    {line}" for line in dedent(body).splitlines())
        flow = "async def flow(run, payload):\n    events = payload.get('_events', [payload])\n"
        files = {
            "agents/a.yaml": f"name: a\ndescription: A test.\n{rule}\n{fields}",
            "tools/t.py": TOOLS,
            "workflows/main.py": f"from tools.t import *\n{flow}{lines}",
        }
        write_files(tmp_path, files | more.pop("files", {}))
        return Sandbox(tmp_path, **more)

    return make


def seen():
    return sys.modules["tools.t"].seen


def statuses(runs):
    return [run.status for run in runs]


EACH = """
for event in events:
    await run.call(refund, event["n"])
    await run.emit("paid", event["n"], key="k")
await run.call(look)
return len(events)
"""


def test_a_chain_writes_and_emits_once_for_each_event(sandbox):
    runs = sandbox(EACH).restart("a", EVENTS, during="look")
    assert statuses(runs) == ["cancelled", "cancelled", "completed"]
    assert runs[0].answer.output == 3
    assert seen() == [5, 7, 9]
    assert [each["value"] for run in runs for each in run.emitted] == [5, 7, 9]


def test_a_write_that_may_cover_earlier_events_again_needs_approval(sandbox):
    body = "await run.call(refund, sum(e['n'] for e in events))\nawait run.call(look)"
    _, new = sandbox(body).restart("a", EVENTS[:2], during="refund")
    assert new.approvals[0]["arguments"] == {"amount": 12}
    assert seen() == [5]
    assert new.approve().status == "completed"


def test_an_idempotent_write_with_other_arguments_needs_none(sandbox):
    body = "await run.call(label, payload['n'])\nawait run.call(look)"
    assert statuses(sandbox(body).restart("a", EVENTS[:2])) == ["cancelled", "completed"]
    assert seen() == ["label 5", "label 7"]


def numbered(*numbers):
    return [{"key": 1, "n": n} for n in numbers]


@pytest.mark.parametrize(
    ("write", "second"),
    [
        ("run.call(label, payload['n'])", "cancelled"),
        ("run.call(refund, payload['n'])", "completed"),
        ("run.call(refund, 1) if payload['n'] == 1 else run.call(invoice)", "completed"),
        ("run.emit('state', payload['n'], key='k')", "completed"),
    ],
)
def test_a_state_that_comes_back_is_written_again(sandbox, write, second):
    box = sandbox(f"await ({write})\nawait run.call(look)")
    runs = box.restart("a", numbered(1, 2, 1), during="look", approvals=True)
    first, _, last = seen() or [each["value"] for run in runs for each in run.emitted]
    assert (first, statuses(runs)) == (last, ["cancelled", second, "completed"])


@pytest.mark.parametrize(
    ("then", "made"), [("look", ["label 0"] * 2), ("invoice", ["label 0", "invoice"])]
)
def test_an_idempotent_write_is_made_again_unless_it_could_undo_a_later_one(sandbox, then, made):
    body = f"await run.call(label, 0)\nawait run.call({then})\nawait run.call(look)"
    assert sandbox(body).restart("a", EVENTS[:2], during="look")[1].status == "completed"
    assert seen() == made


OWED = "await run.call(refund, payload['n'] - await run.call(refunded))"
BILLED = "for event in events:\n    await run.call(refund, event['n'])\nawait run.call(invoice)"


@pytest.mark.parametrize("stands", [True, False])
@pytest.mark.parametrize(
    ("body", "made", "again"), [(OWED, [50], 50), (BILLED, [50, "invoice", 100], "invoice")]
)
def test_a_person_says_whether_an_outdated_write_is_enough(sandbox, body, made, again, stands):
    box = sandbox(f"{body}\nawait run.call(look)")
    _, new = box.restart("a", numbered(50, 100), during="look")
    assert (new.status, seen()) == ("waiting", made)
    assert [each["standing"] for each in new.effects].count("in_question") == 1
    assert new.resolve(Happened(None) if stands else NotHappened()).status == "completed"
    assert seen() == made + [again] * (not stands)


def test_writes_for_each_event_raise_no_question_though_what_precedes_them_changes(sandbox):
    body = """
    await run.call(refunded)
    for event in events:
        await run.call(refund, event["n"])
    for event in events:
        await run.call(invoice)
    await run.call(look)
    """
    assert sandbox(body).restart("a", EVENTS, during="look")[-1].status == "completed"
    assert seen() == [5, "invoice", 7, "invoice", 9, "invoice"]


@pytest.mark.parametrize("wait", ["run.signal('packed')", "run.approval('Pay?')"])
def test_a_run_whose_redoing_would_wait_for_the_same_answer_goes_on(sandbox, wait):
    body = f"await {wait}\nawait run.call(refund, payload['n'])\nawait run.call(look)"
    old, _ = sandbox(body).restart("a", EVENTS[:2], during="look")
    assert (old.approve() if old.approvals else old.signal("packed")).status == "completed"


def test_a_failure_names_the_writes_that_the_run_had_not_come_back_to(sandbox):
    body = f"assert payload['n'] == 5, 'bad event'\n{EACH}"
    _, new = sandbox(body).restart("a", EVENTS[:2], during="look")
    assert "bad event" in new.error
    assert "t.refund was called for its events before a restart" in new.error


@pytest.mark.parametrize(
    ("terms", "pad", "outputs"),
    [
        ("max_events: 2", "", [None, 2, 1]),
        ("", "x" * 400_000, [None, 2, 1]),
        ("max_wait: 5", "", [None, 2, 1]),
        ("", "", [None, None, 3]),
    ],
    ids=["max_events", "size", "max_wait", "within"],
)
def test_a_sandbox_keeps_to_the_limits_of_a_restart(sandbox, terms, pad, outputs):
    box = sandbox(f"await run.sleep(10)\n{EACH}", terms=terms)
    runs = box.restart("a", [each | {"pad": pad} for each in EVENTS], during="look")
    assert [run.output for run in runs] == outputs


def test_a_write_in_doubt_is_settled_while_nothing_else_starts(sandbox):
    body = """
    async def other():
        await run.call(look)
        await run.call(refund, payload["n"])
    await asyncio.gather(run.call(flaky), other())
    """
    old, new = sandbox(body, "coalesce").restart("a", EVENTS[:2], during="flaky")
    assert [effect["state"] for effect in old.effects] == ["verified"]
    assert statuses([old, new]) == ["cancelled", "completed"]
    assert seen() == ["flaky", "flaky", "flaky", 7]


@pytest.mark.parametrize(("tool", "during"), [("breaks", "breaks"), ("declines", "refund")])
def test_a_run_with_an_unknown_effect_or_that_undoes_its_work_goes_on(sandbox, tool, during):
    body = f"""
    try:
        await run.call({tool})
    except StepFailed:
        await run.call(refund, payload["n"])
    await run.call(look)
    return len(events)
    """
    runs = sandbox(body).restart("a", EVENTS[:2], during=during)
    assert [run.output for run in runs] == [1, 1]


@pytest.mark.parametrize(("during", "status"), [(None, "completed"), ("look", "cancelled")])
def test_a_run_is_restarted_only_once_it_has_acted_on_an_approval(sandbox, during, status):
    body = """
    await asyncio.gather(run.approval("Pay?"), run.sleep(1))
    await run.call(refund, payload["n"])
    await run.call(look)
    """
    old, new = sandbox(body, "coalesce").restart("a", EVENTS[:2], during=during)
    assert statuses([old, new]) == ["waiting", "queued"]
    assert old.approve().status == status
    assert seen() == [5]


@pytest.mark.parametrize(("mode", "first"), [("collect", "completed"), ("coalesce", "cancelled")])
def test_a_tool_agent_handles_no_event_twice(sandbox, mode, first):
    runs = sandbox(mode=mode, fields="type: tool\ntool_name: t.whole").restart("a", EVENTS[:2])
    assert statuses(runs) == [first, "completed"]
    assert seen() == [[5], [7]]


def test_a_session_under_coalesce_keeps_the_question_and_no_reply(sandbox):
    asked = []
    fields = "model: openai/gpt\nsession: {key: input.key}"
    box = sandbox(mode="coalesce", fields=fields, model=lambda m: asked.append(m) or "reply")
    assert statuses(box.restart("a", EVENTS[:2])) == ["cancelled", "completed"]
    first, note, second = (it["content"] for it in asked[-1] if it["role"] != "system")
    assert ('"n":5' in first, "newer message" in note, '"n":7' in second) == (True, True, True)


def test_each_member_of_a_sequence_is_shown_its_own_calls_even_with_a_large_result(sandbox):
    asked = []

    def model(messages):
        asked.append(messages)
        if any(message["role"] == "tool" for message in messages):
            return "done"
        return {"report": {}} if "first" in messages[0]["content"] else {"refund": {"amount": 50}}

    member = "name: {0}\ndescription: A\nmodel: openai/gpt\nsystem_prompt: {0}\ntools: [t.{1}]"
    files = {
        "agents/first.yaml": member.format("first", "report"),
        "agents/second.yaml": member.format("second", "refund"),
    }
    box = sandbox(fields="type: sequential\nagents: [first, second]", files=files, model=model)
    runs = box.restart("a", EVENTS[:2], during="refund")
    assert (statuses(runs), seen()) == (["cancelled", "completed"], ["report", 50])
    results = [[it["content"][:5] for it in each if it["role"] == "tool"] for each in asked[-2:]]
    assert results == [["lorem"], ["50"]]


def test_nothing_is_carried_to_another_tenant(sandbox):
    old, new = sandbox(EACH).restart("a", EVENTS[:2])
    admission = new.record.admission
    other = structs.replace(admission, event=structs.replace(admission.event, tenant="other"))
    assert carried(old.record, admission)
    assert not carried(old.record, other)


def test_a_crash_at_any_point_repeats_no_write(sandbox):
    box = sandbox(EACH)

    def story(crashes):
        seen().clear()

        def truth(effect):
            made = effect["request"]["amount"] in seen()
            return Happened(effect["request"]["amount"]) if made else NotHappened()

        script, trial = Script(None, {}, truth, True), Trial(crashes)
        old, new = (
            SandboxRun(box, box.new_event("a"), box.payload_of(each), script, Trial(crashes))
            for each in EVENTS[:2]
        )
        old.trial, trial.arrival = trial, Arrival(new.id, "refund")
        old.queue([new])
        old.advance()
        assert (old.status, new.output, seen()) == ("cancelled", 2, [5, 7]), crashes
        assert [each["value"] for each in (*old.emitted, *new.emitted)] == [5, 7], crashes
        return {*trial.points.passed, *new.trial.points.passed}

    box.run("a", EVENTS[0])
    points = story(())
    assert len(points) > 10
    for point in points:
        story([point])


def test_a_crash_loses_no_write_that_is_to_be_made_again(sandbox):
    box = sandbox(f"{BILLED}\nawait run.call(label, 0)\nawait run.call(look)")

    def truth(effect):
        if effect.get("question"):
            return NotHappened()
        invoices = seen().count("invoice") == 2
        made = effect["request"]["amount"] in seen() if effect["request"] else invoices
        return Happened(None) if made else NotHappened()

    def story(crashes):
        seen().clear()
        script = Script(None, {}, truth, True)
        old, new = (
            SandboxRun(box, box.new_event("a"), box.payload_of(each), script, Trial(at))
            for each, at in zip(EVENTS, ((), crashes), strict=False)
        )
        old.trial.arrival = Arrival(new.id, "look")
        old.queue([new])
        old.advance()
        writes = [each for each in seen() if each != "label 0"]
        assert (new.status, writes) == ("completed", [5, "invoice", 7, "invoice"]), crashes
        assert "label 0" in seen()[seen().index(7) :], crashes
        return list(new.trial.points.passed)

    box.run("a", EVENTS[0])
    for point in story(()):
        story([point])


def test_a_test_that_would_restart_nothing_says_so(sandbox):
    box = sandbox(EACH)
    with pytest.raises(UsageError, match="without a call to refnud"):
        box.restart("a", EVENTS, during="refnud")
    with pytest.raises(UsageError, match="the same key"):
        box.restart("a", [{"key": 1}, {"key": 2}])


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/restarts.md").read_text()
    [rule] = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    agent = f"name: support\ndescription: Helps\nmodel: openai/gpt\ntools: [t.refund]\n{rule}"
    write_files(tmp_path, {"agents/support.yaml": agent, "tools/t.py": TOOLS})
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names := {})
    names["test_thanks_does_not_refund_again"]()
    assert seen() == [50]
