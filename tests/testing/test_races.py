"""A decision or a cancel may come at any commit, and a crash at any other."""

import itertools

import pytest
from support.system import write_files

from keylane.journal import entries as e
from keylane.journal.changes import End, as_text
from keylane.testing import Sandbox
from keylane.testing.host import MemoryHost, Trial
from keylane.testing.sandbox_run import SandboxRun
from keylane.testing.script import Script

CODE = """
    import asyncio
    from keylane import tool

    seen = {}

    @tool(idempotent=True, settle=0)
    def act(what, context):
        seen[context["operation_id"]] = what

    async def timed(run, payload):
        try:
            await asyncio.wait_for(run.approval("Go?"), 5)
        except TimeoutError:
            await run.call(act, "late")
        else:
            await run.call(act, "approved")
        await run.sleep(1)

    async def raced(run, payload):
        wait = asyncio.create_task(run.signal("go"))
        await asyncio.wait([wait, asyncio.create_task(run.sleep(5))], return_when="FIRST_COMPLETED")
        if wait.cancel():
            await asyncio.gather(run.call(act, "late"), run.sleep(1))
        else:
            await run.call(act, "approved")

    async def saga(run, payload):
        for item in "ab":
            await run.call(act, f"charge {item}")
            try:
                await run.sleep(1)
            except asyncio.CancelledError:
                await run.call(act, f"refund {item}")
                raise
            await run.call(act, f"keep {item}")
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    agent = "{{name: {0}, description: x, type: workflow, workflow: main.{0}}}"
    agents = {f"agents/{name}.yaml": agent.format(name) for name in ("timed", "raced", "saga")}
    write_files(folder := tmp_path_factory.mktemp("races"), agents | {"workflows/main.py": CODE})
    return Sandbox(folder)


def stories(box, monkeypatch, agent, act):
    """Each run with what it did, for `act` just before each commit and a crash at each point."""
    seen, commit = box.agents[agent].workflow.__globals__["seen"], MemoryHost.commit

    def run(moment, crashes):
        commits, acted = itertools.count(), []

        def interrupted(host, change):
            if next(commits) == moment and not isinstance(change.move, End):
                acted.append(act(host, change.run_id))
            return commit(host, change)

        seen.clear()
        monkeypatch.setattr(MemoryHost, "commit", interrupted)
        script = Script()
        ran = SandboxRun(box, box.new_event(agent), b"{}", script, Trial(crashes)).advance()
        while ran.status == "waiting":
            ran.wait()
        return ran, any(acted), list(seen.values()), next(commits)

    for moment in range(run(None, ())[-1]):
        for point in [None, *run(moment, ())[0].trial.points.passed]:
            yield run(moment, [point])[:-1]


@pytest.mark.parametrize(("agent", "outcome"), [("timed", "approved"), ("raced", "signalled")])
def test_a_decision_is_followed_if_and_only_if_it_was_accepted(box, monkeypatch, agent, outcome):
    def decide(host, run_id):
        for wait in (waits := box.memory.undecided(run_id)):
            wait.decision = as_text(e.Decision(v=1, outcome=outcome, by="ana"))
        return bool(waits)

    reordered = 0
    for run, accepted, calls in stories(box, monkeypatch, agent, decide):
        assert (run.status, calls) == ("completed", ["approved" if accepted else "late"]), run
        reordered += "reordered" in str(run.show()["history"])
    assert reordered


def test_a_cancel_leaves_no_charge_unsettled_in_silence(box, monkeypatch):
    def cancel(host, run_id):
        box.memory.note(run_id, "cancel", by="ana")
        host.execution.loop.call_soon(host.execution.notify, 1, "cancel")

    refunds = 0
    for run, _, calls in stories(box, monkeypatch, "saga", cancel):
        assert run.status in ("cancelled", "completed") and len(calls) == len(set(calls)), run
        unknown = [effect for effect in run.effects if effect["state"] == "unknown"]
        for item in (call[-1] for call in calls if call.startswith("charge")):
            slept = any(
                step["kind"] == "sleep" and step["status"] == "completed"
                for step in run.steps[3 * (item == "b") :]
            )
            assert f"refund {item}" in calls or slept or unknown, (calls, run.steps)
        refunds += any(call.startswith("refund") for call in calls)
    assert refunds
