"""However a booking fails and is retried, an operator who answers truly has it paid for once."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.system import write_files

from keylane import Happened, NotHappened
from keylane.testing import Sandbox

CODE = """
from keylane import PermanentError, StepFailed, tool

broken = set()
stands = {}  # what is in force, by operation id
seen = set()

def act(what, context):
    if what in broken:
        raise (ValueError if context["payload"]["plain_errors"] else PermanentError)("refused")
    if (id := context["operation_id"]) not in seen:
        seen.add(id)
        stands[id] = what
    if what + " late" in broken:
        raise TimeoutError
    return id

@tool(idempotent=True)
def hold(context):
    return act("hold", context)

@tool(idempotent=True)
def pay(card, context):
    return act(f"pay {card}", context)

@tool(idempotent=True)
def wallet(context):
    return act("pay wallet", context)

@tool(read_only=True)
def works(card):
    return f"pay {card}" not in broken

@tool(idempotent=True)
def confirm(context):
    act("confirm", context)

@tool(idempotent=True)
def alert(): ...

@tool(idempotent=True)
def take_back(id):
    stands.pop(id, None)

@tool(idempotent=True, undoes=[hold, pay, wallet])
def undo(id):
    stands.pop(id, None)

async def flow(run, payload):
    made, errors = [], []
    other = (wallet,) if payload["other"] == "wallet" else (pay, "b")
    try:
        if payload["holds"]:
            made.append(await run.call(hold))
        if payload["looks_first"] and not await run.call(works, "a"):
            made.append(await run.call(*other))
        else:
            try:
                made.append(await run.call(pay, "a"))
            except StepFailed as declined:
                errors.append(declined)
                made.append(await run.call(*other))
        await run.call(confirm)
    except Exception as error:
        for id in reversed(made[: payload["undoes_first"]]) if payload["undoes"] else ():
            await run.call(undo if payload["undoes"] == "declared" else take_back, id)
        if payload["alerts"]:
            await run.call(alert)
        if payload["raises"] == "wrapped":
            raise ValueError(f"{errors}, {error}") from error
        raise [*errors, error][0 if payload["raises"] == "first" else -1]
"""
BOOKINGS = st.fixed_dictionaries(
    {
        "holds": st.booleans(),
        "looks_first": st.booleans(),
        "other": st.sampled_from(["card", "wallet"]),
        "undoes": st.sampled_from([None, "declared", "undeclared"]),
        "undoes_first": st.integers(1, 2),
        "plain_errors": st.booleans(),
        "alerts": st.booleans(),
        "raises": st.sampled_from(["first", "last", "wrapped"]),
    }
)
# Confirming fails in each run but the last, so that there is always something to retry.
FAULTS = st.sets(st.sampled_from(["hold", "pay a", "pay b", "pay wallet", "confirm late"]))


@pytest.fixture(scope="module")
def box():
    agent = "{name: flow, description: x, type: workflow, workflow: main.flow}"
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), {"agents/flow.yaml": agent, "workflows/main.py": CODE})
        with Sandbox(folder) as box:
            yield box


PLAIN = {"other": "card", "undoes": None, "undoes_first": 1, "raises": "last"} | dict.fromkeys(
    ("holds", "looks_first", "plain_errors", "alerts"), False
)
HELD = PLAIN | {"holds": True, "undoes": "undeclared"}


@settings(max_examples=300)
@example(booking=PLAIN, faults=[{"pay a"}, {"pay a"}])
@example(booking=PLAIN | {"looks_first": True}, faults=[set(), {"pay a", "pay b"}, {"pay a"}])
@example(booking=PLAIN | {"plain_errors": True}, faults=[{"pay a"}])
@example(booking=HELD, faults=[{"pay a"}])
@example(booking=HELD, faults=[{"pay a"}, {"pay a", "pay b"}])
@example(booking=HELD | {"plain_errors": True}, faults=[{"pay a"}])
@example(booking=HELD | {"plain_errors": True}, faults=[{"pay a"}, set(), {"pay a"}])
@example(booking=HELD | {"plain_errors": True}, faults=[{"pay a", "pay b"}, {"pay a"}, {"pay a"}])
@example(
    booking=PLAIN | {"holds": True, "looks_first": True, "other": "wallet", "undoes": "declared"},
    faults=[{"pay a"}, {"hold"}],
)
@given(booking=BOOKINGS, faults=st.lists(FAULTS, min_size=1, max_size=3))
def test_a_booking_is_never_paid_twice_or_confirmed_unpaid(box, booking, faults):
    world = box.project.agents["flow"].workflow.__globals__
    broken, stands = world["broken"], world["stands"]
    stands.clear()

    def paid():
        return [what for what in stands.values() if what.startswith("pay")]

    run = None
    for now in [*(each if "confirm late" in each else each | {"confirm"} for each in faults), ()]:
        broken.clear()
        broken.update(now)
        run = run.retry() if run else box.run("flow", booking)
        while run.status == "waiting":
            assert len(paid()) <= 1
            if asked := run.approvals:
                tool, card = asked[0]["tool"], asked[0]["arguments"].get("card", "wallet")
                harmless = f"pay {card}" in broken - {*paid()}  # it will only be declined
                pays = tool.endswith(("pay", "wallet")) and not harmless
                run.reject() if pays and paid() else run.approve()
            else:
                waits = (it for it in run.show()["waits"] if it["state"] == "open")
                token = next(waits)["resume_token"]
                id = run.record.steps[run.record.waits[token].opened.step].asked.operation_id
                run.resolve(Happened() if id in stands else NotHappened(), token)
        assert len(paid()) <= 1
    if run.status == "completed":
        assert len(paid()) == 1 and ("hold" in stands.values()) == booking["holds"]
    else:
        assert booking["looks_first"] and "rejected" in run.error  # it chose another way to pay
