"""The engine, crashed at every point of runs that are hard to replay."""

import gc
import weakref

import pytest

from keylane import NotHappened
from keylane.clock import SECOND
from keylane.testing.host import MemoryHost

CASES = {
    "context set by a tool that is then verified": """
        @tool(idempotent=True, verify=lambda result, context: True)
        def login(context):
            context["user"] = "ana"

        async def flow(run, payload):
            await run.call(login)
            return run.context.get("user")
    """,
    "branches that finish out of order": """
        def send(text: str):
            seen.append(text)

        async def branch(run, name, seconds):
            await run.sleep(seconds)
            await run.call(send, name)
            return name

        async def flow(run, payload):
            branches = [branch(run, "slow", 9000), branch(run, "fast", 10)]
            tasks = [asyncio.create_task(each) for each in branches]
            return [await each for each in asyncio.as_completed(tasks)]
    """,
    "a set of finished tasks": """
        def send(text: str):
            seen.append(text)

        async def flow(run, payload):
            done, _ = await asyncio.wait([asyncio.create_task(name(n)) for n in "abcdef"])
            for task in done:
                await run.call(send, task.result())

        async def name(text):
            return text
    """,
    "a wait that is given up": """
        async def flow(run, payload):
            try:
                async with asyncio.timeout(100):
                    await run.signal("never")
            except TimeoutError:
                return await asyncio.wait_for(run.approval("Instead?"), 1000)
    """,
    "a task group in which one branch fails": """
        @tool(read_only=True)
        def refuse():
            raise PermanentError("no")

        async def flow(run, payload):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(run.sleep(5000))
                    group.create_task(run.call(refuse))
            except* StepFailed:
                await run.sleep(1)
            return "went on"
    """,
    "compensation in a finally block": """
        def send(text: str):
            seen.append(text)

        async def flow(run, payload):
            await run.call(send, "lock")
            try:
                await run.signal("never")
            finally:
                await run.call(send, "unlock")
    """,
    "a tool that stops the run": """
        @tool(idempotent=True)
        def stop():
            raise StopProcessing("enough")

        async def flow(run, payload):
            await asyncio.gather(run.call(stop), run.sleep(5000))
    """,
    "a large value": """
        @tool(read_only=True)
        def read(text: str):
            return text * 2

        async def flow(run, payload):
            return len(await run.call(read, await run.call(read, "x" * 50_000)))
    """,
    "a refusal that is retried": """
        def send():
            seen.append(1)
            if len(seen) < 3:
                raise TransientError("busy")

        async def flow(run, payload):
            await run.call(send)
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_no_crash_changes_the_run(sandbox, seen, case):
    report = sandbox(CASES[case]).crash_test("flow", approvals=True, **seen.watched)
    assert report.crashes and not report.not_compared


@pytest.mark.parametrize("owner", ["both", "flow"])
def test_a_sequence_and_its_member_each_keep_their_own_middleware(sandbox, owner):
    files = {
        "agents/both.yaml": "{name: both, description: x, type: sequential, agents: [flow, flow]}",
        f"middleware/{owner}.py": """
            def before(content, context):
                context["calls"] = [*context.get("calls", []), context["agent_name"]]
                content["parts"][0]["text"] = "changed"

            def after(response, context):
                return {"wrapped": response, "calls": context["calls"]}
        """,
    }
    code = """
        async def flow(run, payload):
            await run.sleep(1)
            return [payload, run.context["payload"]]
    """
    box = sandbox(code, files=files)
    assert box.run("both").output["calls"] == (["both"] if owner == "both" else ["flow", "flow"])
    box.crash_test("both")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_branches_that_would_start_in_a_random_order_are_refused(sandbox):
    run = sandbox("""
        async def flow(run, payload):
            for each in asyncio.as_completed({run.sleep(1), run.sleep(2)}):
                await each
    """).run("flow")
    assert (run.status, run.steps) == ("failed", [])
    assert "Give it a list" in run.error
    gc.collect()


def test_an_inherited_call_that_raises_again_fails_the_retry(sandbox, seen):
    failed = sandbox("""
        def send():
            seen.append(1)
            raise OSError("the line dropped")

        async def flow(run, payload):
            await run.call(send)
    """).run("flow")
    retry = failed.retry()
    assert [r["state"] for r in retry.receipts if r["kind"] == "effect"] == ["unknown"]
    assert (retry.resolve(NotHappened()).status, len(seen())) == ("failed", 2)


def test_a_run_that_resumes_late_does_not_time_out_on_what_came_in_time(sandbox):
    box = sandbox("""
        async def flow(run, payload):
            quick = asyncio.wait_for(asyncio.sleep(1000, "slept"), 2000)
            heard = asyncio.wait_for(run.signal("go", timeout=9000), 2000)
            return await asyncio.gather(quick, heard)
    """)
    run = box.run("flow")
    box.memory.skip_to(box.memory.now() + 3000 * SECOND)  # while no worker is up
    assert run.signal("go", "heard").output == ["slept", "heard"]


def test_a_suspended_run_is_freed_without_the_cycle_collector(sandbox, monkeypatch):
    executions, execute = [], MemoryHost.execute

    def execute_and_forget(host, run_id):
        move = execute(host, run_id)
        executions.append(weakref.ref(vars(host).pop("execution")))
        return move

    monkeypatch.setattr(MemoryHost, "execute", execute_and_forget)
    box = sandbox("async def flow(run, payload):\n    await run.approval('Go?')\n")
    gc.disable()
    try:
        assert box.run("flow").status == "waiting"
        assert [execution() for execution in executions] == [None]
    finally:
        gc.enable()
