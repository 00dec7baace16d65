"""Signals for a key: who takes them, and what is left for the key's next run."""

import pytest

from keylane.errors import UsageError
from keylane.project.loader import load_project
from keylane.project.problems import InvalidProject

KEYED = "concurrency: {key: id}\n"
PAID = """
    async def flow(run, order):
        return await run.signal("paid", timeout=60)
"""


def connector(*lines, name="payments", signal="{name: paid, key: order_id}"):
    fields = ["mode: inbound", "config: {topic: shop}", "agents: [flow]", *lines]
    return {f"connectors/{name}.yaml": "\n".join([*fields, f"signal: {signal}" if signal else ""])}


def kept(box):
    return [each["value"] for each in box.kept_signals]


def test_it_goes_to_the_run_that_holds_the_key_however_that_is_spelled(sandbox):
    box = sandbox(PAID, KEYED)
    one, other = box.run("flow", {"id": 42}), box.run("flow", {"id": 7})
    assert box.signal("flow", "packed", 0, key=42) is None
    assert box.signal("flow", "paid", 1, key="42") is one
    assert (one.output, other.status, kept(box)) == (1, "waiting", [0])


def test_early_ones_go_to_the_next_runs_in_order_until_they_expire(sandbox):
    box = sandbox(PAID, KEYED)
    for value, keep_for in (1, 100), (2, 100), (3, 30):
        box.signal("flow", "paid", value, key=1, keep_for=keep_for)
    assert box.run("flow", {"id": 1}).output == 1
    box.run("flow", {"id": 2}).wait(40)
    assert [each["value"] for each in box.expired_signals] == [3]
    assert box.run("flow", {"id": 1}).output == 2
    assert box.run("flow", {"id": 1}).status == "waiting"


def test_one_whose_wait_was_dropped_is_left_for_the_next_run(sandbox):
    code = """
        async def flow(run, order):
            waits = [asyncio.ensure_future(run.signal(name)) for name in order["names"]]
            done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for each in pending:
                each.cancel()
            await run.sleep(1)
            return [each.result() for each in done]
    """
    box = sandbox(code, KEYED)
    box.signal("flow", "paid", "paid", key=1)
    box.signal("flow", "refused", "refused", key=1)
    order = {"id": 1, "names": ["paid", "refused"]}
    assert box.run("flow", order).output == ["paid"]
    assert kept(box) == ["refused"]
    assert box.run("flow", order).output == ["refused"]
    assert kept(box) == []


@pytest.mark.parametrize("force", [True, False])
def test_a_cancelled_run_leaves_what_it_was_given_and_had_not_read(sandbox, project, force):
    box = sandbox(PAID, KEYED)
    run = box.run("flow", {"id": 1})
    box.memory.note(run.id, "cancel", by="test", force=force)  # no worker has heard of it yet
    assert box.signal("flow", "paid", 1, key=1).status == "cancelled"
    assert box.run("flow", {"id": 1}).output == 1


SHIPS = """
    @tool(idempotent=True)
    def ship(payments):
        if "broken" in seen:
            raise PermanentError("no van")
        seen[:] = [payments]

    @tool(read_only=True)
    def look():
        if "blind" in seen:
            raise PermanentError("no stock list")

    async def flow(run, order):
        await run.call(look)
        payments = [await run.signal("paid") for _ in range(2)]
        await run.call(ship, payments)
        return payments
"""


def test_retries_inherit_what_was_taken_and_other_runs_do_not(sandbox, seen):
    box = sandbox(SHIPS, KEYED)
    seen().append("broken")
    for value in 1, 2:
        box.signal("flow", "paid", value, key=1)
    failed = box.run("flow", {"id": 1})
    assert (failed.status, kept(box)) == ("failed", [])
    assert box.run("flow", {"id": 1}).cancel().status == "cancelled"
    box.signal("flow", "paid", 3, key=1)
    seen()[:] = ["blind"]
    again = failed.retry()  # it never comes to its waits
    seen().clear()
    retried = again.retry()
    assert (retried.output, retried.retry().output, kept(box)) == ([1, 2], [1, 2], [3])


def test_a_new_plan_is_given_them_again(sandbox, project):
    code = """
        async def flow(run, order):
            paid = await run.signal("paid")
            return [paid, await run.signal("packed"), %d]
    """
    box = sandbox(code % 1, KEYED)
    run = box.run("flow", {"id": 1})
    box.signal("flow", "paid", "paid", key=1)
    box.deploy(project(code % 2, KEYED))
    assert box.signal("flow", "packed", "packed", key=1).status == "quarantined"
    assert (run.replan().output, kept(box)) == (["paid", "packed", 2], [])


def test_a_migration_that_leaves_a_wait_out_loses_no_signal_and_repeats_none(sandbox, project):
    code = """
        async def flow(run, order):
            return [await run.signal("paid") for _ in range(%d)]
    """
    box = sandbox(code % 2, KEYED)
    run = box.run("flow", {"id": 1})
    box.signal("flow", "paid", "read", key=1)
    forget = {"migrations/m.py": "def forget(steps, payload):\n    return []\n"}
    box.deploy(project(code % 1, KEYED, forget))
    assert box.signal("flow", "paid", "unread", key=1).status == "quarantined"
    assert run.migrate("m.forget").output == ["unread"]


def test_a_restarted_run_leaves_them_to_the_one_that_takes_its_place(sandbox):
    code = """
        async def flow(run, order):
            await run.sleep(1)
            return await run.signal("paid")
    """
    box = sandbox(code, "concurrency: {key: id, on_conflict: coalesce, restart: true}\n")
    box.signal("flow", "paid", 1, key=1)
    first, second = box.restart("flow", [{"id": 1}, {"id": 1}])
    assert (first.status, second.output, kept(box)) == ("cancelled", 1, [])


def test_a_crash_test_takes_each_once_at_every_point(sandbox, seen):
    box = sandbox(SHIPS, KEYED)
    for value in 1, 2, 3:
        box.signal("flow", "paid", value, key=1)

    def reset():
        seen()[:] = ["broken"]

    report = box.crash_test("flow", {"id": 1}, observe=seen, reset=reset, retry=seen().clear)
    assert report.outcome == "completes"
    assert "signal paid" in {each.point.step for each in report.crashes}
    assert not report.not_compared
    assert kept(box) == [1, 2, 3]


def test_a_connector_finds_the_key_and_applies_its_condition(sandbox):
    box = sandbox(PAID, KEYED, connector("when: input.amount > 0"))
    run = box.run("flow", {"id": "42"})
    assert box.signal_from("payments", {"order_id": 42, "amount": 0}) == []
    with pytest.raises(UsageError, match=r"order_id finds nothing.*order, amount"):
        box.signal_from("payments", {"order": 42, "amount": 5})
    assert box.signal_from("payments", {"order_id": 42.0, "amount": 5}) == [run]
    assert (run.output["amount"], kept(box)) == (5, [])


@pytest.mark.parametrize(
    ("fields", "files", "cause"),
    [
        ("", connector(), "flow has no concurrency key"),
        (KEYED, connector(signal="paid"), "write `signal: {name: paid"),
        (KEYED, connector(signal="{name: paid}"), "key"),
        (KEYED, connector(signal="{name: paid, key: id, keep_for: 0}"), "keep_for"),
        (KEYED, connector() | connector(name="more"), "already connects flow and shop"),
    ],
)
def test_check_refuses(project, fields, files, cause):
    with pytest.raises(InvalidProject) as refusal:
        load_project(project(PAID, fields, files))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("code", "files", "cause"),
    [
        (PAID, connector(), None),
        (PAID, connector(signal="{name: payed, key: id}"), "never waits for the signal 'payed'"),
        (PAID.replace('"paid"', 'order["name"]'), connector(), None),
        (PAID, connector(signal="{name: paid, key: input.id}"), "takes no prefix"),
        (PAID, connector("when: input.paid") | connector(name="b", signal=""), "add a `when`"),
        (PAID, connector("when: input.a") | connector("when: input.b", name="b", signal=""), None),
    ],
)
def test_check_warns(project, code, files, cause):
    warnings = [str(each) for each in load_project(project(code, KEYED, files)).warnings]
    assert [cause in each for each in warnings] == ([True] if cause else [])
