"""Undoing on a real node: cancels at each moment, retries, reopening, and decisions that race."""

import pytest
from support.flows import as_sent, called, flow, signal
from support.waiting import wait_until
from support.world import World

from keylane.errors import Conflict
from keylane.operations import control, waits

TOOLS = """
    def act(what, context):
        if what == context["payload"].get("slow"):
            slow_write(what, context)
        else:
            write(what, context)

    @tool(idempotent=True, settle=0)
    def charge(context):
        act("charge", context)

    @tool(idempotent=True, settle=0, undoes=UNDOES)
    def refund(context):
        act("refund", context)

    def release(context):
        act("release", context)

    def ship(context):
        if context["payload"].get("broken"):
            refuse_until_open(context)
        act("ship", context)
"""
SAGA = """
    async def flow(run, payload):
        await run.call(charge)
        try:
            if payload.get("wait"):
                await run.signal("go")
            await run.call(ship)
        except (StepFailed, asyncio.CancelledError):
            await run.call(refund)
            if payload.get("ask"):
                await run.approval("Release?")
            await run.call(release)
            raise
"""
FINALLY = """
    async def flow(run, payload):
        try:
            await run.call(ship)
        finally:
            await run.call(release)
"""
TIMED = """
    async def flow(run, payload):
        try:
            await asyncio.wait_for(run.call(charge), 600)
            try:
                await asyncio.wait_for(run.signal("go"), 600)
            except asyncio.CancelledError:
                await asyncio.wait_for(run.call(refund), 60)
                raise
        finally:
            await asyncio.wait_for(run.call(release), 60)
"""
RACE = """
    async def flow(run, payload):
        wait = run.approval("Go?") if payload["kind"] == "approval" else run.signal("go")
        decision = asyncio.ensure_future(wait)
        slow = asyncio.ensure_future(run.call(slow_write, "slow"))
        done, _ = await asyncio.wait([decision, slow], return_when=asyncio.FIRST_COMPLETED)
        decision.cancel()
        return await run.call(write, "decided" if decision in done else "undecided")
"""
EITHER = """
    async def flow(run, payload):
        await run.call(slow_write, "slow")
        taken = []
        for _ in range(2):
            waiting = [asyncio.ensure_future(run.signal(name)) for name in "ab"]
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            taken.append(done.pop().result())
            for task in waiting:
                task.cancel()
        try:
            taken.append(await asyncio.wait_for(run.signal("b"), 0.1))
        except TimeoutError:  # after a replay, which must not find either signal again
            await run.sleep(0.1)
        return sorted(taken)
"""
CONTEXT = """
    import decimal

    def pay(context) -> decimal.Decimal:
        slow_write("pay", context)
        context["receipt"] = "its own"
        return decimal.Decimal(1)

    async def flow(run, payload):
        return [await run.call(pay) * 3, run.context.get("receipt")]
"""


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("sagas")) as world:
        assert world.cli("init", ".").returncode == 0
        (world.directory / "connectors/orders.yaml").unlink()
        plain, declared = (TOOLS.replace("UNDOES", each) for each in ("()", "charge"))
        world.write(flow("saga", plain + SAGA) | flow("declared", declared + SAGA))
        world.write(flow("hurried", plain + SAGA, cancel_timeout=1) | flow("last", plain + FINALLY))
        world.write(flow("timed", plain + TIMED))
        world.write(flow("race", RACE) | flow("either", EITHER) | flow("context", CONTEXT))
        world.start("router", "scheduler", "health", wait=False)
        world.start("worker")
        yield world


def calls(sent):
    every = (call for what in ("charge", "ship", "refund", "release") for call in sent.log(what))
    return [call["what"] for call in sorted(every, key=lambda call: call["at"])]


def cancel(world, sent, *stages):
    control.cancel(world.db, sent.run_id, "ana")
    for stage in stages:
        wait_until(lambda stage=stage: stage in str(sent.show()["history"]), what=stage)
    return sent


def test_a_waiting_saga_is_undone_before_its_key_is_released(world):
    sent = world.send("saga", wait=True, slow="refund")
    sent.reaches("waiting")
    behind = world.send("saga", key=sent.key)
    world.json("runs", "cancel", sent.run_id)
    called(sent, "refund")
    assert behind.show()["behind"] == sent.run_id
    assert cancel(world, sent).open().result()["status"] == "cancelled"
    assert calls(sent) == ["charge", "refund", "release"]
    assert called(behind, "charge")[0]["at"] > sent.log("release")[0]["at"]
    sent.judged("cancelled")


@pytest.mark.parametrize(
    ("agent", "slow", "then"),
    [
        ("saga", "charge", ["refund", "release"]),
        ("timed", "charge", ["refund", "release"]),
        ("last", "ship", ["release"]),
    ],
)
def test_a_write_in_flight_finishes_and_is_undone(world, agent, slow, then):
    sent = world.send(agent, slow=slow, wait=True)
    called(sent, slow)
    result = cancel(world, sent, "stopping").open().result()
    assert (result["status"], result["error"], calls(sent)) == ("cancelled", None, [slow, *then])


def test_a_write_that_the_handlers_never_heard_of_needs_a_person(world):
    sent = world.send("saga", slow="ship")
    called(sent, "ship")
    error = cancel(world, sent, "stopping").open().result()["error"]
    assert "saga.ship took effect as the run was cancelled" in error
    sent.judged("uncertain")


def test_a_cancel_does_not_cut_compensation_that_has_begun(world):
    sent = world.send("saga", slow="refund", broken=True)
    called(sent, "refund")
    assert cancel(world, sent, "deferred").open().result()["error"] is None
    assert calls(sent) == ["charge", "refund", "release"]


def test_handlers_that_would_wait_for_a_person_need_one(world):
    sent = world.send("saga", wait=True, ask=True)
    sent.reaches("waiting")
    assert "may not wait for a person" in cancel(world, sent).result()["error"]
    assert "compensation is unfinished" in sent.judged("uncertain")["reason"]


@pytest.mark.parametrize("agent", ["hurried", "saga"])
def test_handlers_end_at_their_limit_or_by_force(world, agent):
    sent = world.send(agent, wait=True, slow="refund")
    sent.reaches("waiting")
    called(cancel(world, sent), "refund")
    if agent == "saga":
        world.json("runs", "cancel", sent.run_id, "--force")
    sent.reaches("waiting")  # its write keeps the key
    assert ("cancel_timeout" in sent.open().result()["error"]) == (agent == "hurried")
    assert calls(sent) == ["charge", "refund"]
    sent.judged("uncertain")


def test_force_skips_the_handlers(world):
    sent = world.send("saga", wait=True)
    sent.reaches("waiting")
    assert world.json("runs", "cancel", sent.run_id, "--force")[0]["status"] == "cancelled"
    assert calls(sent) == ["charge"]


@pytest.mark.parametrize("agent", ["saga", "declared"])
def test_a_retry_does_not_ship_unpaid(world, agent):
    failed = world.send(agent, broken=True)
    failed.result()
    again = as_sent(world, control.retry(world.db, failed.open().run_id, "ana").run_id, failed)
    if agent == "saga":
        again.judged("uncertain_effect")
        [listed] = world.json("effects", "list", "--agent=saga")
        assert (listed["question"], listed["run_id"]) == ("stands", again.run_id)
        assert calls(failed) == ["charge", "refund", "release"]
        world.json("effects", "resolve", listed["operation_id"], "--undone")
    again.judged("unverified")
    assert calls(failed) == ["charge", "refund", "release", "charge", "ship"]
    assert len({call["operation_id"] for call in failed.log("charge")}) == 2


def test_reopening_repairs_a_tool_agent_whose_check_failed(world):
    sent = world.send("orders", order={"id": "A-1", "items": [{"price": 4, "quantity": 3}]})
    sent.judged("healthy_complete")
    (invoice := world.directory / "invoices/A-1.json").unlink()
    control.recheck(world.db, sent.run_id, "ana")
    sent.judged("false_success")
    again = as_sent(world, control.reopen(world.db, sent.run_id, "ana").run_id, sent)
    again.judged("healthy_complete")
    assert invoice.exists()
    assert again.show()["effects"][0]["operation_id"] == sent.show()["effects"][0]["operation_id"]


@pytest.mark.parametrize("kind", ["approval", "signal"])
def test_a_decision_that_the_worker_has_not_heard_of_is_not_dropped(world, kind):
    """The row is decided with no notification, as in the moment before one arrives."""
    sent = world.send("race", kind=kind)
    called(sent, "slow")
    outcome = "approved" if kind == "approval" else "signalled"
    decide = "update waits set decision = %s where run_id = %s and decision is null"
    assert world.db.execute(decide, [f'{{"v":1,"outcome":"{outcome}"}}', sent.run_id]).rowcount
    assert sent.open().result()["output"] == "decided"
    assert not sent.log("undecided")


def test_a_decision_after_its_wait_was_dropped_is_refused(world):
    sent = world.send("race", kind="approval")
    called(sent, "slow")
    [wait] = sent.show()["waits"]
    called(sent.open(), "undecided")
    with pytest.raises(Conflict, match="no longer waited for"):
        waits.decide_approval(world.db, wait["resume_token"], True, "ana")


def test_a_signal_that_lost_to_another_is_kept_for_the_next_wait(world):
    sent = world.send("either")
    called(sent, "slow")
    signal(world, signal(world, sent, "a", b'"a"'), "b", b'"b"')
    assert sent.open().result()["output"] == ["a", "b"]


def test_after_a_kill_handlers_go_on_and_an_operator_supplies_the_context(world):
    saga = world.send("saga", wait=True, slow="refund")
    saga.reaches("waiting")
    called(cancel(world, saga), "refund")
    supplied, lost = world.send("context"), world.send("context")
    ids = [called(sent, "pay")[0]["operation_id"] for sent in (supplied, lost)]
    world.nodes[-1].kill()
    world.start("worker")

    assert saga.open().result()["error"] is None
    assert calls(saga) == ["charge", "refund", "refund", "release"]
    assert len({call["operation_id"] for call in saga.log("refund")}) == 1

    for sent in (supplied, lost):
        sent.judged("uncertain_effect")
        sent.reaches("waiting")
    assert world.json("effects", "list", "--agent=context")[0]["context_fields"] == ["receipt"]
    world.json("effects", "resolve", ids[0], "--happened", '"25"', '--context={"receipt": "r-1"}')
    world.json("effects", "resolve", ids[1], "--happened", '"25"')
    assert supplied.result()["output"] == ["75", "r-1"]
    assert "the context's receipt was lost" in lost.result()["error"]
