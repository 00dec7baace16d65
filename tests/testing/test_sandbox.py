"""Running an agent in a test, and acting on the run."""

import asyncio

import pytest

from keylane import Happened, NotHappened
from keylane.errors import Conflict, NotFound
from keylane.testing import Sandbox

WAITS = """
    async def flow(run, payload):
        await run.sleep(86400)
        try:
            approved = await run.approval("Publish?", owner="ana", timeout=60)
        except Rejected as rejection:
            return str(rejection)
        try:
            return [approved, await run.signal("text", timeout=600)]
        except WaitTimeout:
            return "no text"
"""


def test_a_script_answers_the_waits_and_a_day_costs_nothing(sandbox):
    run = sandbox(WAITS).run("flow", approvals=True, signals={"text": "hello"})
    assert run.output == [{"by": "test", "reason": None}, "hello"]
    assert 86400 <= run.elapsed < 86460


def test_a_run_stops_at_a_wait_that_the_script_does_not_answer(sandbox):
    box = sandbox(WAITS)
    run = box.run("flow", approvals=lambda approval: None)
    assert run.status == "waiting"
    assert [(a["message"], a["owner"]) for a in run.approvals] == [("Publish?", "ana")]
    assert run.wait(30).approve(reason="fine").signal("text", 7).output == [
        {"by": "test", "reason": "fine"},
        7,
    ]
    with pytest.raises(Conflict, match=r"No such approval is open.*completed"):
        run.approve()

    assert box.run("flow").reject(reason="no").output == "the approval was rejected by test: no"
    assert "deadline" in box.run("flow").wait(61).output
    assert box.run("flow", approvals=True).wait().output == "no text"
    assert box.run("flow").signal("text", "early").approve().output[1] == "early"
    assert box.run("flow").cancel().status == "cancelled"


def test_mistakes_in_a_test_are_named(sandbox):
    box = sandbox(WAITS)
    with pytest.raises(NotFound, match=r"no agent 'flwo'.*flow"):
        box.run("flwo")
    with pytest.raises(TypeError, match="True, False or None, not 'no'"):
        box.run("flow", approvals="no")
    with pytest.raises(TypeError, match="observe needs reset"):
        box.crash_test("flow", observe=list)


def test_it_works_inside_an_async_test(sandbox):
    async def test():
        return sandbox(WAITS).run("flow", approvals=False).status

    assert asyncio.run(test()) == "completed"


def test_backoffs_are_skipped_but_counted(sandbox, seen):
    run = sandbox("""
        def busy():
            seen.append(1)
            raise TransientError("busy", retry_after=25)

        async def flow(run, payload):
            await run.call(busy)
    """).run("flow")
    assert (run.status, len(seen())) == ("failed", 3)
    assert "attempt 3 of 3" in run.error
    assert run.elapsed >= 50


@pytest.mark.parametrize(
    ("answer", "output", "calls"), [(Happened("theirs"), "theirs", 1), (NotHappened(), "mine", 2)]
)
def test_a_retry_waits_until_its_unknown_effect_is_resolved(sandbox, seen, answer, output, calls):
    failed = sandbox("""
        def send():
            seen.append(1)
            if len(seen) == 1:
                raise OSError("reset by peer")
            return "mine"

        async def flow(run, payload):
            return await run.call(send)
    """).run("flow")
    assert [effect["state"] for effect in failed.effects] == ["unknown"]
    retry = failed.retry()
    assert (retry.status, len(seen())) == ("waiting", 1)
    assert (retry.resolve(answer).output, len(seen())) == (output, calls)


def test_large_values_and_files_can_be_read(sandbox, tmp_path):
    run = sandbox("""
        def make(path: str):
            pathlib.Path(path).write_text("content")
            return pathlib.Path(path)

        async def flow(run, payload):
            return [await run.call(make, payload["message"]), "x" * 100_000]
    """).run("flow", str(tmp_path / "made"))
    file, text = run.output
    assert (run.read(file), len(text)) == (b"content", 100_000)


def test_a_scripted_model_can_call_tools_and_is_crashed_like_any_step(project):
    def model(messages):
        last = messages[-1]
        return f"{last['content']} left" if last["role"] == "tool" else {"stock": {"sku": "a"}}

    files = {
        "agents/clerk.yaml": "{name: clerk, description: x, model: openai/a, tools: [shop.stock]}",
        "tools/shop.py": "def stock(sku: str) -> int:\n    return 7\n",
    }
    folder = project(WAITS, files=files)
    box = Sandbox(folder, model=model)
    assert box.run("clerk", "How many?").output == "7 left"
    assert len({crash.point.step for crash in box.crash_test("clerk").crashes}) >= 3
    assert Sandbox(folder).run("flow").status == "waiting"  # it needs no key of the clerk's
