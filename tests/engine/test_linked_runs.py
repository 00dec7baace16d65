"""Retries that inherit a ledger, and sequences of agents."""

import pytest
from support.flows import approve, as_sent, called, flow, signal, tokens
from support.waiting import wait_until
from support.world import World

from keylane.errors import Conflict
from keylane.operations import agents, control, verdicts, waits
from keylane.operations.bulk import previews
from keylane.operations.finding import counts
from keylane.operations.finding.filters import RunFilter

ORDER = """
    async def flow(run, payload):
        await run.call(write, "charge")
        if payload.get("varies"):
            await run.call(write, f"mail {run.id}")
        await run.call(refuse_until_open)
        return await run.call(ship)

    def ship(context):
        return write("ship", context)
"""
SHAKY = """
    async def flow(run, payload):
        return await run.call(send)

    def send(context):
        write("send", context)
        if not opened(context):
            raise OSError("the line dropped")
"""
FIRST = """
    async def flow(run, payload):
        await run.call(write, "first")
        return {"id": payload["id"], "from": await run.signal("go")}
"""
SECOND = """
    async def flow(run, payload):
        await run.call(write, "second")
        await run.approval("Go?")
        return payload["from"] + "!"
"""
THIRD = "async def flow(run, payload):\n    return payload\n"


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("linked")) as world:
        world.write(flow("order", ORDER) | flow("bulk", ORDER) | flow("shaky", SHAKY))
        world.write(flow("undone", ORDER))
        members = {"first": FIRST, "second": SECOND, "third": THIRD}
        for name, code in members.items():
            world.write(flow(name, code, concurrency=None))
        chain = "{name: chain, description: x, type: sequential, agents: [first, second, third]}"
        world.write({"agents/chain.yaml": chain})
        world.start("router", "scheduler", "worker", "health")
        yield world


def retry(world, sent, link=control.retry):
    return as_sent(world, link(world.db, sent.run_id, "ana").run_id, sent)


def test_a_retry_takes_stored_results_and_so_does_its_own_retry(world):
    failed = world.send("order")
    assert failed.result()["status"] == "failed"
    again = retry(world, failed)
    assert again.result()["context"]["retry_of"] == failed.run_id
    with pytest.raises(Conflict, match=f"already retried, as {again.run_id}"):
        retry(world, failed)

    last = retry(world, again.open())
    assert last.result()["output"] == "ship"
    [charge] = failed.log("charge")
    inherited = last.show()["effects"][0]
    assert (inherited["operation_id"], inherited["inherited_from"]) == (
        charge["operation_id"],
        failed.run_id,
    )

    assert retry(world, last, control.reopen).result()["output"] == "ship"
    assert len(failed.log("charge")) == len(failed.log("ship")) == 1


def test_a_new_call_to_a_tool_that_was_used_needs_approval_and_holds_the_lane(world):
    failed = world.send("order", varies=True)
    failed.result()
    again = retry(world, failed.open())
    [charge] = failed.log("charge")
    again.judged("uncertain_effect")  # the earlier mail is a write that may have undone the charge
    waits.resolve_effect(world.db, world.artifacts, charge["operation_id"], True, None, "ana")
    tokens(again)
    behind = world.send("order", key=failed.key).open()
    assert behind.show()["behind"] == again.run_id
    assert not failed.log(f"mail {again.run_id}")
    assert approve(world, again).result()["status"] == "completed"
    assert len(failed.log(f"mail {again.run_id}")) == len(failed.log("charge")) == 1


def test_a_failure_can_be_retried_again_once_its_retry_is_cancelled(world):
    failed = world.send("undone", varies=True)
    failed.result()
    [charge] = failed.log("charge")
    its_key = RunFilter(key=failed.key)

    def retriable():
        [group] = counts.list_failures(world.db, agent="undone", offset=0, limit=9).groups
        linked = verdicts.run_state(world.db, failed.run_id).retried_as
        return previews.dry_run(world.db, its_key, "retry").applies, linked, group.retried

    started = retry(world, failed.open())
    started.reaches("waiting")  # it is asked about the charge
    assert retriable() == (0, started.run_id, 1)
    control.cancel(world.db, started.run_id, "ana", force=True)
    started.result()
    agents.set_paused(world.db, "undone", True, "ana")
    unstarted = retry(world, failed)
    unstarted.reaches("queued")
    control.cancel(world.db, unstarted.run_id, "ana")
    unstarted.result()
    agents.set_paused(world.db, "undone", False, "ana")
    assert retriable() == (1, None, 0)

    last = retry(world, failed)
    last.judged("uncertain_effect")
    with pytest.raises(Conflict, match=f"already retried, as {last.run_id}"):
        retry(world, failed)
    waits.resolve_effect(world.db, world.artifacts, charge["operation_id"], True, None, "ana")
    assert approve(world, last).result()["status"] == "completed"
    assert failed.log("charge") == [charge]
    wait_until(lambda: failed.show()["resolved_by"] == last.run_id, what="the resolution")


def test_failed_runs_are_retried_in_bulk_each_once(world):
    failed = [world.send("bulk") for _ in range(3)]
    for sent in failed:
        sent.result()
        sent.open()
    command = "runs", "retry", "--agent=bulk", "--since=1h"
    linked = {each["retry_of"]: each["run_id"] for each in world.json(*command)}
    for sent in failed:
        assert as_sent(world, linked[sent.run_id], sent).result()["output"] == "ship"
        assert len(sent.log("charge")) == 1
    assert world.json(*command) == []


@pytest.mark.parametrize(("happened", "sends"), [(True, 1), (False, 2)])
def test_a_retry_does_not_repeat_an_unknown_effect(world, happened, sends):
    failed = world.send("shaky")
    failed.judged("uncertain_effect")
    again = retry(world, failed.open())
    again.reaches("waiting")
    again.judged("uncertain_effect")
    [call] = failed.log("send")
    waits.resolve_effect(world.db, world.artifacts, call["operation_id"], happened, None, "ana")
    assert again.result()["status"] == "completed"
    assert [each["operation_id"] for each in failed.log("send")] == [call["operation_id"]] * sends
    again.judged("unverified")
    failed.judged("failed")


def test_a_sequence_passes_outputs_on_and_resumes_within_a_member(world):
    sent = world.send("chain")
    sent.reaches("waiting")
    called(signal(world, sent, value=b'"hello"'), "second")
    assert approve(world, sent).result()["output"] == {"message": "hello!"}
    assert len(sent.log("first")) == len(sent.log("second")) == 1
