"""Cancelling and reopening runs that undo their work."""

from pathlib import Path
from textwrap import dedent

import pytest
from testing.saga import SAGA, TOOLS

from keylane import Happened, NotHappened
from keylane.errors import Conflict
from keylane.testing import Sandbox

# Cancels


def test_a_cancel_runs_the_handlers_unless_it_is_forced(shop):
    shop = shop(SAGA)
    run = shop.run(wait=True).cancel()
    assert (run.status, run.error, shop.calls()) == ("cancelled", None, ["charge a", "refund a"])
    assert shop.run(wait=True).cancel(force=True).status == "cancelled"
    assert shop.calls()[2:] == ["charge a"]


def test_every_branch_finishes_its_handlers(shop):
    code = """
        async def hold(run, item, steps):
            try:
                await run.signal("never")
            finally:
                for number in range(steps):
                    await run.sleep(1)
                await run.call(refund, item)

        async def flow(run, payload):
            aside = asyncio.create_task(hold(run, "c", 3))
            await asyncio.gather(hold(run, "a", 0), hold(run, "b", 2))
    """
    shop = shop(code)
    run = shop.run().cancel()
    assert (run.error, shop.calls()) == (None, ["refund a", "refund b", "refund c"])
    assert not [wait for wait in run.show()["waits"] if wait["state"] == "open"]


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        ("await run.approval('Refund?')", "may not wait for a person"),
        ("await run.signal('go')", "may not wait for a person"),
        ("await run.sleep(61)", "longer than the cancel_timeout of 60 s"),
        ("await run.call(ship)", "ship is broken"),
        ("await asyncio.gather(run.call(ship), return_exceptions=True)", "ship is broken"),
        ("payload['charge']", "KeyError: 'charge'"),
    ],
)
def test_compensation_that_is_left_unfinished_is_reported(shop, handler, cause):
    code = f"""
        async def flow(run, payload):
            try:
                await run.signal("never")
            except asyncio.CancelledError:
                {handler}
    """
    run = shop(code, fields="cancel_timeout: 60").run().cancel()
    assert run.status == "cancelled" and cause in run.error
    assert not run.approvals
    [check] = [receipt for receipt in run.receipts if receipt["kind"] == "deliverable"]
    assert (check["check"], check["passed"]) == ("compensation", False)


@pytest.mark.parametrize(
    ("handler", "finishes"),
    [
        ("await undo(run, 6)", True),
        ("await asyncio.shield(undo(run, 6))", True),
        ("await asyncio.wait_for(undo(run, 6), 3600)", True),
        ("await undo(run, 3600)", False),
    ],
)
def test_a_cancel_lets_compensation_finish_or_says_that_it_did_not(shop, handler, finishes):
    code = f"""
        async def undo(run, seconds):
            await run.sleep(seconds)
            await run.call(refund, "a")

        async def onward(run):
            await run.sleep(3)
            await run.call(charge, "after the cancel")

        async def flow(run, payload):
            aside = asyncio.gather(onward(run), run.approval("More?"))
            try:
                await run.call(ship)
            except StepFailed:
                {handler}
                raise
    """
    shop = shop(code)
    run = shop.run().cancel()
    assert (run.status, shop.calls()) == ("cancelled", ["refund a"] * finishes)
    assert (run.error is None) == finishes


def test_a_task_that_a_handler_starts_is_waited_for(shop):
    code = """
        async def flow(run, payload):
            try:
                await run.signal("never")
            finally:
                asyncio.create_task(run.call(refund, "a"))
    """
    shop = shop(code)
    assert (shop.run().cancel().error, shop.calls()) == (None, ["refund a"])


def test_a_quarantined_saga_is_not_cancelled_without_its_handlers(shop, project):
    shop = shop(SAGA)
    run = shop.run(wait=True)
    shop.box.deploy(project(TOOLS.format(undoes="") + dedent(SAGA.replace("raise", "return"))))
    assert run.cancel().status == "quarantined"
    for refused in (run.cancel, run.replan):
        with pytest.raises(Conflict, match="Migrate it"):
            refused()
    assert run.migrate().status == "cancelled"
    assert run.effects[-1]["target"] == "workflows.main.refund"


# Crash tests


def test_the_crash_test_covers_compensation_cancel_and_retry(shop):
    declared = shop(SAGA, declared=True)
    report = declared.crash_test({"wait": True}, cancel=True)
    assert report.outcome == "is cancelled"
    assert {"(the cancel)", "workflows.main.refund"} < {c.point.step for c in report.crashes}
    report = declared.crash_test(retry=declared.broken.clear)
    assert report.outcome == "completes"
    assert ("workflows.main.charge", 2) in {(c.point.step, c.point.time) for c in report.crashes}
    assert "(not reached)" not in str(report)

    plain = shop(SAGA)
    with pytest.raises(AssertionError, match="Declare `undoes`, or give stands="):
        plain.crash_test(retry=plain.broken.clear)
    report = plain.crash_test(retry=plain.broken.clear, stands=lambda it: "ship" in it["target"])
    assert report.outcome == "completes"


def test_the_crash_test_finds_a_refund_that_repeats(shop):
    code = (
        SAGA
        + """
    @tool(idempotent=True)
    def refund(item):
        seen.append(("refund", None))
    """
    )
    with pytest.raises(AssertionError, match="refund is declared idempotent"):
        shop(code).crash_test({"wait": True}, cancel=True)


# Reopening

INVOICE = """
def found(context):
    return Happened() if "invoice" in seen else NotHappened()

@tool({declaration})
def write(context):
    seen.extend(["invoice", context["operation_id"]])
    return "written"

async def flow(run, payload):
    return await run.call(write)
"""
CHECK = "from workflows.main import seen\ndef there(output): return 'invoice' in seen"


@pytest.mark.parametrize("declaration", ["idempotent=True", "reconcile=found", ""])
def test_after_a_failed_check_and_only_then_a_reopened_run_repairs(sandbox, seen, declaration):
    code, fields = INVOICE.format(declaration=declaration), "health: {deliverable: c.there}"
    run = sandbox(code, fields, {"checks/c.py": CHECK}).run("flow").retry()
    [_, operation_id] = seen()
    seen().clear()
    assert run.recheck().delivered is False
    again = run.retry()
    if not declaration:
        assert not seen()
        again.resolve(NotHappened())
    assert (again.delivered, seen()) == (True, ["invoice", operation_id])


@pytest.mark.parametrize("declaration", ["reconcile=found", ""])
def test_an_effect_that_is_there_after_all_keeps_its_result(sandbox, seen, declaration):
    code, fields = INVOICE.format(declaration=declaration), "health: {deliverable: c.there}"
    box = sandbox(code, fields, {"checks/c.py": "def there(output): return False"})
    again = box.run("flow", effects=Happened()).retry().retry()
    assert (again.output, len(seen())) == ("written", 2)


# A supplied result's context

CONTEXT = """
def found(context):
    {reconcile}
    return Happened("paid")

@tool(reconcile=found)
def pay(context):
    context["early"] = 1
    if not seen:
        raise OSError("the line dropped")
    context["receipt"] = "r-1"

async def flow(run, payload):
    await run.call(pay)
    return [run.context["early"], run.context.get("receipt"), run.context.get("other")]
"""


def test_reconcile_may_set_the_context(sandbox):
    box = sandbox(CONTEXT.format(reconcile="context.update(early=1, receipt='r-2')"))
    assert box.run("flow").output == [1, "r-2", None]
    assert not box.project.warnings


@pytest.mark.parametrize("setter", ['context["receipt"] = "r-1"', 'context |= {"receipt": "r-1"}'])
def test_a_lost_field_is_an_error_to_read_until_it_is_supplied(sandbox, setter):
    box = sandbox(CONTEXT.format(reconcile="pass").replace('context["receipt"] = "r-1"', setter))
    assert "sets early, receipt in its context" in str(box.project.warnings)
    run = box.run("flow")
    assert "the context's receipt was lost with the result of workflows.main.pay" in run.error
    assert "receipt was lost" in run.logs[0]["text"]
    again = run.retry().resolve(Happened(), context={"receipt": "r-3"})
    assert again.output == [1, "r-3", None]


def test_a_retry_asks_for_a_lost_field_whatever_the_workflow_made_of_the_error(sandbox):
    wrapped = """
inner = flow

async def flow(run, payload):
    with contextlib.suppress(RuntimeError):
        return await inner(run, payload)
    await run.sleep(60)
    raise ValueError("something went wrong")
"""
    code = "import contextlib" + CONTEXT.format(reconcile="pass") + wrapped
    again = sandbox(code).run("flow").retry()
    assert again.resolve(Happened(), context={"receipt": "r-3"}).output == [1, "r-3", None]


def test_the_manuals_saga_runs(project):
    page = (Path(__file__).parents[2] / "docs/sagas.md").read_text()
    code = page.split("```python\n")[1].split("```")[0] + "flow = fulfil"
    box = Sandbox(project(code))
    assert box.crash_test("flow", {"order": "A-1"}, cancel=True).outcome == "is cancelled"
    assert box.run("flow", {"order": "A-1"}).signal("packed").status == "completed"
