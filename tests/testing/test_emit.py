"""`run.emit` in the engine: what is written, and that nothing makes a run emit twice."""

import re
from pathlib import Path

import pytest

from keylane.project.loader import load_project


def values(run):
    return [record["value"] for record in run.emitted]


def flow(*lines):
    return "async def flow(run, payload):\n" + "".join(f"    {line}\n" for line in lines)


def test_values_keys_and_headers_of_every_kind(sandbox):
    run = sandbox("""
        import decimal, enum, pydantic
        class Topic(str, enum.Enum):
            OUT = "out"
        class Order(pydantic.BaseModel):
            total: decimal.Decimal
            token: pydantic.SecretStr
        mixed = {"n": 1, "b": b"\\xff", "x": None}

        async def flow(run, payload):
            await run.emit(Topic.OUT, {"n": 2**70, "on": datetime.date(2026, 1, 2)}, key=42.0)
            await run.emit("out", Order(total="0.10", token="hunter2"), key=uuid.UUID(int=1))
            await run.emit("out", "é", key={"b": 1, "a": 2}, headers=mixed)
            await run.emit("out", bytearray(b"\\0\\xff"), key=b"\\xfe", headers=[("a", Topic.OUT)])
            await run.emit("out", None, key="")
            await run.emit("out", False)
    """).run("flow")

    assert {record["topic"] for record in run.emitted} == {"out"}
    assert [(each["value"], each["key"], each["headers"]) for each in run.emitted] == [
        ({"n": 2**70, "on": "2026-01-02"}, "42", {}),
        ({"total": "0.10", "token": "**********"}, "00000000-0000-0000-0000-000000000001", {}),
        ("é", '{"a":2,"b":1}', {"n": "1", "b": b"\xff", "x": None}),
        (b"\0\xff", b"\xfe", {"a": "out"}),
        (None, "", {}),
        (False, None, {}),
    ]
    assert [(each["target"], each["state"]) for each in run.effects] == [("out", "verified")] * 6


def test_one_number_is_one_key(sandbox):
    keys = "D('42.00'), 42.0, D('1E+3'), D('-0.0'), D('0.10'), {'id': [D('42.0')]}, '42.00'"
    lines = "from decimal import Decimal as D", f"for k in {keys}: await run.emit('t', 1, key=k)"
    written = [each["key"] for each in sandbox(flow(*lines)).run("flow").emitted]
    assert written == ["42", "42", "1000", "0", "0.1", '{"id":[42]}', "42.00"]


def test_what_cannot_be_emitted_raises_at_the_call_and_is_no_step(sandbox):
    refused = {
        "'keylane.other.results', 1": "own topic",
        "'keylane.production.commands', 1": "own topic",
        "'__consumer_offsets', 1": "own topic",
        "'a b', 1": "not a topic name",
        "'out\\n', 1": "not a topic name",
        "'..', 1": "not a topic name",
        "'', 1": "not a topic name",
        "'x' * 250, 1": "not a topic name",
        "None, 1": "must be text",
        "'out', print": "the value cannot be emitted",
        "'out', '\\ud800'": "lone surrogate",
        "'out', 1, key=print": "the key cannot be emitted",
        "'out', 1, key=float('nan')": "the key cannot be emitted: nan is no finite number",
        "'out', 1, key=[1, float('-inf')]": "no finite number",
        "'out', 1, key=__import__('decimal').Decimal('sNaN')": "no finite number",
        "'out', 1, headers={'a': float('inf')}": "no finite number",
        "'out', b'x' * 2**20, key='k'": "the limit is 1,048,576",
        "'out', 1, headers='ab'": "headers must be",
        "'out', 1, headers={1: 2}": "headers must be",
        "'out', 1, headers={'a\\0': 2}": "printable",
        "'out', 1, headers={'keylane-role': 'x'}": "keeps for its own",
        "'out', 1, headers=[('a', 'b')] * 1001": "1,000 headers",
    }
    tries = [
        line
        for call in refused
        for line in (
            f"try: await run.emit({call})",
            "except (TypeError, ValueError) as error: seen.append(str(error))",
        )
    ]
    run = sandbox(flow(*tries, "return seen")).run("flow")

    for cause, message in zip(refused.values(), run.output, strict=True):
        assert cause in message
    assert run.steps == run.emitted == []


def test_operators_see_no_secret_and_no_second_copy_of_a_large_record(sandbox):
    run = sandbox("""
        import pydantic
        @tool(read_only=True)
        def token():
            return pydantic.SecretStr("hunter2")

        async def flow(run, payload):
            secret = (await run.call(token)).get_secret_value()
            await run.emit("out", {"t": secret}, headers={"auth": f"Bearer {secret}"})
            await run.emit("out", b"x" * 2**20)
    """).run("flow")

    assert values(run) == [{"t": "hunter2"}, b"x" * 2**20]
    assert "hunter2" not in f"{run.show()}{run.receipts}"
    assert run.steps[-1]["input"] == {"bytes": 2**20}


def test_no_crash_repeats_or_loses_a_record(sandbox):
    box = sandbox("""
        async def flow(run, payload):
            await run.emit("out", "same")
            await run.emit("out", "same")
            await asyncio.gather(*(run.emit("out", n) for n in range(3)))
            await run.approval("Go?")
            await run.emit("other", {"id": run.uuid()})
    """)
    run = box.run("flow")
    assert (run.status, values(run)) == ("waiting", ["same", "same", 0, 1, 2])
    assert len(run.approve().emitted) == 6

    report = box.crash_test("flow", approvals=True)
    moments = {crash.point.moment for crash in report.crashes if crash.point.step == "emit out"}
    assert {"before the record is stored", "after the record is stored"} <= moments
    assert {crash.recovery for crash in report.crashes} == {"resumed"}


def test_the_crash_test_sees_a_record_that_a_replay_would_change(sandbox):
    box = sandbox(flow("seen.append(1)", "await run.emit('out', len(seen))", "await run.sleep(1)"))
    assert "cannot be replayed" in str(box.crash_test("flow", check=False))


def test_handlers_emit_after_a_cancel(sandbox):
    box = sandbox("""
        async def flow(run, payload):
            await run.emit("out", "begun")
            try:
                await run.signal("never")
            finally:
                await run.emit("out", "over")
    """)
    run = box.run("flow").cancel()
    assert (run.status, run.error, values(run)) == ("cancelled", None, ["begun", "over"])
    assert box.crash_test("flow", cancel=True).passed


SAGA = """
    async def flow(run, payload):
        await run.emit("out", "received")
        await run.call(charge, "a")
        await run.emit("out", "charged")
        try:
            await run.call(ship)
        except StepFailed:
            if payload["refunds"]:
                await run.call(refund, "a")
            await run.emit("out", "failed")
            raise
        await run.emit("out", "charged")
"""


def test_a_retry_emits_only_what_is_new_and_asks_nobody(shop):
    shop = shop(SAGA)
    first = shop.run(refunds=False)
    second = first.retry()
    shop.broken.clear()
    third = second.retry()

    assert (values(first), values(second)) == (["received", "charged", "failed"], [])
    assert (third.status, values(third)) == ("completed", ["charged"])
    assert third.effects[0]["inherited_from"] == first.id
    assert shop.crash_test({"refunds": False}, retry=shop.broken.clear).passed


def test_what_follows_an_effect_that_was_undone_and_made_again_is_emitted_again(shop):
    shop = shop(SAGA, declared=True)
    first = shop.run(refunds=True)
    shop.broken.clear()
    second = first.retry()

    assert shop.calls() == ["charge a", "refund a", "charge a", "ship"]
    assert (second.status, values(second)) == ("completed", ["charged", "charged"])


@pytest.mark.parametrize("shipped", ["await shipped", "await asyncio.gather(shipped)"])
def test_a_retry_leaves_a_key_as_its_code_does(shop, shipped):
    shop = shop(f"""
        async def flow(run, payload):
            await run.emit("out", "busy", key=1)
            try:
                await run.call(ship)
                shipped = run.emit("out", "shipped", key=1)
                {shipped}
                await run.call(charge, "a")
            finally:
                await asyncio.gather(run.emit("out", None, key=1), run.emit("out", "x", key=2))
    """)
    shop.broken.add("charge")
    runs = [shop.run()]
    for repaired in (None, "ship", None, "charge"):
        shop.broken.discard(repaired)
        runs.append(runs[-1].retry())

    assert [values(run) for run in runs] == [["busy", None, "x"], [], ["shipped", None], [], []]
    assert runs[-1].status == "completed"
    assert shop.crash_test(retry=shop.broken.clear).passed


def test_a_new_record_repeats_only_those_of_its_topic_and_key(shop):
    shop = shop("""
        async def flow(run, payload):
            await asyncio.gather(run.emit("out", run.id, key=1), run.emit("out", "last", key=1))
            await run.emit("out", run.id)
            for topic, key in [("out", None), ("out", 2), ("other", 1)]:
                await run.emit(topic, "same", key=key)
            await run.call(ship)
    """)
    second = shop.run().retry()
    assert values(second) == [second.id, "last", second.id]


def test_branches_that_end_in_another_order_repeat_nothing(shop):
    shop = shop("""
        async def branch(run, name, pause):
            await run.sleep(pause)
            if name == "ship":
                await run.call(ship)
            await run.emit("out", name, key=1)

        async def flow(run, payload):
            names = ["a", "b", "ship"] if "ship" in broken else ["ship", "b", "a"]
            try:
                await asyncio.gather(*(branch(run, it, 60 * n + 1) for n, it in enumerate(names)))
            finally:
                await run.emit("out", None, key=1)
    """)
    first = shop.box.run("flow")
    shop.broken.clear()
    assert (values(first), values(first.retry())) == (["a", "b", None], ["ship", None])


def test_a_new_record_does_not_let_a_retry_bypass_an_effect(shop):
    code = """
        async def flow(run, payload):
            await run.emit("out", run.id)
            await run.call(charge, "a") if "ship" in broken else await run.call(refund, "b")
            await run.call(ship)
    """
    shop = shop(code)
    first = shop.run()
    shop.broken.clear()
    assert first.retry().approvals


@pytest.mark.parametrize(("value", "more"), [("{'b': 2, 'a': 1}", []), ("{'a': 3}", [{"a": 3}])])
def test_a_deploy_and_a_replan_emit_only_a_changed_record(sandbox, project, value, more):
    box = sandbox(flow("await run.emit('out', {'a': 1, 'b': 2})", "await run.approval('Go?')"))
    run = box.run("flow", approvals=None)
    box.deploy(project(flow("await run.sleep(0)", f"await run.emit('out', {value})")))
    assert run.approve().status == "quarantined"
    assert (run.replan().status, values(run)) == ("completed", [{"a": 1, "b": 2}, *more])


def test_the_rehearsal_of_a_deploy_emits_nothing(sandbox, project):
    steps = "await run.emit('out', 1)", "await run.approval('Go?')"
    box = sandbox(flow(*steps), "on_deploy: replay")
    run = box.run("flow")
    box.deploy(project(flow(*steps, "await run.emit('out', 2)"), "on_deploy: replay"))
    assert (run.approve().status, values(run)) == ("completed", [1, 2])


def test_check_warns_of_an_emit_that_cannot_work(project):
    code = flow(
        "await run.emit('keylane.dev.results', 1)",
        "await run.emit(topic='a b', value=1)",
        "run.emit('out', 1)",
        "await run.emit('out', 1)",
        "payload.emit('a b')",
    )
    found = [str(each) for each in load_project(project(code)).warnings]
    for cause, warning in zip(["own topic", "not a topic", "not awaited"], found, strict=True):
        assert cause in warning
        assert "workflows/main.py:" in warning


@pytest.mark.parametrize(("key", "text"), [(4.0, "4"), (None, None), ("k" * 300, "k" * 300)])
def test_a_run_has_the_key_that_its_result_would(sandbox, key, text):
    assert sandbox(flow("pass"), "concurrency: {key: k}").run("flow", {"k": key}).key == text


def test_the_manuals_example_runs(project, monkeypatch):
    manual = Path(__file__).parents[2].joinpath("docs/emit.md").read_text()
    code, test = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    agent = "{name: refund, description: d, type: workflow, workflow: refund.refund}"
    files = {"workflows/refund.py": code, "agents/refund.yaml": agent}
    monkeypatch.chdir(project(flow("pass"), files=files))
    exec(test, names := {})
    assert names["run"].approve().emitted[1]["headers"] == {"by": "test"}
