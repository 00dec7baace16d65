"""How a call's end is remembered across retries, deploys and late results."""

from msgspec import Raw

from keylane import Happened
from keylane.journal.entries import Decision, Stored
from keylane.testing import Sandbox
from keylane.testing.host import MemoryHost

CALL = "\nasync def flow(run, payload):\n    return await run.call(write)\n"


def test_an_inherited_stop_still_stops(sandbox, seen):
    run = sandbox("""
        def claim():
            raise StopProcessing("already paid")

        def pay():
            seen.append("paid")

        async def flow(run, payload):
            await run.call(claim)
            await run.call(pay)
    """).run("flow", {})
    assert (run.retry().output, seen()) == ("already paid", [])


def test_a_result_that_could_not_be_stored_is_no_success_on_a_retry(sandbox, seen):
    run = sandbox("def write():\n    seen.append(1)\n    return object()\n" + CALL).run("flow", {})
    again = run.retry()
    assert (again.status, again.error, seen()) == ("failed", run.error, [1])


def test_a_doubt_is_not_retried_once_a_deploy_has_taken_the_declaration_away(project, seen):
    code = """
@tool({})
def write():
    seen.append(1)
    raise OSError() if len(seen) == 1 else TransientError()
"""
    box = Sandbox(project(code.format("idempotent=True") + CALL))
    run = box.run("flow", {})
    box.deploy(project(code.format("timeout=60") + CALL))
    again = run.retry()
    assert (again.status, again.effects[0]["state"], seen()) == ("waiting", "unknown", [])


def test_a_late_result_does_not_overrule_a_failed_verify(sandbox, monkeypatch):
    late = Decision(v=1, outcome="returned", by="worker 1", value=Stored(Raw(b'"sent"')))

    async def decision(self, token):
        return late if token.endswith(".1") else None

    monkeypatch.setattr(MemoryHost, "decision", decision)
    code = "@tool(verify=lambda result, context: False)\ndef write():\n    return 'sent'\n"
    run = sandbox(code + CALL).run("flow", {})
    assert (run.status, run.effects[0]["state"]) == ("failed", "unknown")


def test_an_interrupted_write_is_waited_for_while_its_thread_goes_on(sandbox, seen):
    code = """
import threading

def blocking(cut_off):
    seen.append("begins")
    cut_off.wait()
    time.sleep(0.2)
    seen.append("ends")

@tool(idempotent=True, timeout=1, settle=0)
async def write():
    cut_off = threading.Event()
    try:
        await asyncio.to_thread(blocking, cut_off)
    finally:
        cut_off.set()
"""
    run = sandbox(code + CALL, "retry_options: {attempts: 2}").run("flow", {})
    assert (run.status, seen()) == ("failed", ["begins", "ends"] * 2)


def test_a_run_that_timed_out_ends_so_after_a_deploy_removes_the_timeout(project):
    code = "async def write():\n    await asyncio.sleep(100)\n" + CALL
    box = Sandbox(project(code, "timeout: 5"))
    run = box.run("flow", {})
    box.deploy(project(code))
    run.resolve(Happened(1))
    assert (run.status, run.error) == ("failed", "timed out after 5 s")
