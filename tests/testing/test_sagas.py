"""Retrying, cancelling and reopening runs that undo their work."""

from pathlib import Path
from textwrap import dedent

import pytest

from keylane import Happened, NotHappened
from keylane.errors import Conflict, UsageError
from keylane.testing import Sandbox

TOOLS = """
broken = {{"ship"}}

def once(context, what):
    if what.split()[0] in broken:
        raise PermanentError(f"{{what}} is broken")
    if (what, context["operation_id"]) not in seen:
        seen.append((what, context["operation_id"]))
    return context["operation_id"]

@tool(idempotent=True)
def charge(item, context):
    return once(context, f"charge {{item}}")

@tool(idempotent=True{undoes})
def refund(item, context):
    return once(context, f"refund {{item}}")

@tool(idempotent=True)
def ship(context):
    return once(context, "ship")
"""
SAGA = """
    async def flow(run, payload):
        await run.call(charge, "a")
        try:
            if payload.get("wait"):
                await run.sleep(86400)
            await run.call(ship)
        except (StepFailed, asyncio.CancelledError):
            await run.call(refund, "a")
            raise
"""


class Shop:
    def __init__(self, sandbox, code, declared=False, fields=""):
        tools = TOOLS.format(undoes=", undoes=charge" * declared)
        self.box = sandbox(tools + dedent(code), fields)
        module = self.box.project.agents["flow"].workflow.__globals__
        self.broken, self.seen = module["broken"], module["seen"]

    def run(self, **payload):
        return self.box.run("flow", payload, skip_sleeps=False)

    def calls(self):
        return [what for what, _ in self.seen]

    def reset(self):
        self.seen.clear()
        self.broken.add("ship")

    def crash_test(self, payload=None, **options):
        return self.box.crash_test("flow", payload, observe=self.calls, reset=self.reset, **options)


@pytest.fixture
def shop(sandbox):
    return lambda *arguments, **options: Shop(sandbox, *arguments, **options)


def questions(run):
    open_waits = (wait["detail"] for wait in run.show()["waits"] if wait["state"] == "open")
    return [detail["request"] for detail in open_waits if detail.get("question") == "stands"]


# Retries


@pytest.mark.parametrize(
    ("answer", "then"), [(NotHappened(), ["charge a", "ship"]), (Happened(), ["ship"])]
)
def test_a_retry_asks_whether_an_effect_that_may_be_undone_stands(shop, answer, then):
    shop = shop(SAGA)
    failed = shop.run()
    shop.broken.clear()
    again = failed.retry()
    assert (questions(again), shop.calls()) == ([{"item": "a"}], ["charge a", "refund a"])
    with pytest.raises(UsageError, match="keeps its result"):
        again.resolve(Happened("another"))
    assert again.resolve(answer).status == "completed"
    assert shop.calls() == ["charge a", "refund a", *then]


def test_a_retry_that_would_end_on_an_undone_effect_asks_too(shop):
    code = """
        @tool(read_only=True)
        def in_stock():
            return not broken

        async def flow(run, payload):
            await run.call(charge, "a")
            if not await run.call(in_stock):
                await run.call(refund, "a")
                raise ValueError("sold out")
    """
    shop = shop(code)
    again = shop.run().retry()
    assert (again.status, shop.calls()) == ("failed", ["charge a", "refund a"])
    shop.broken.clear()
    assert again.retry().resolve(NotHappened()).status == "completed"
    assert shop.calls() == ["charge a", "refund a", "charge a"]


def test_a_second_charge_is_not_taken_for_refunded_by_the_first_refund(shop):
    shop = shop(SAGA)
    again = shop.run().retry().resolve(NotHappened())
    assert again.approve().status == "failed"
    assert shop.calls() == ["charge a", "refund a"] * 2


def test_undoes_has_each_retry_charge_again_under_a_new_id(shop):
    shop = shop(SAGA, declared=True)
    again = shop.run().retry()
    shop.broken.clear()
    last = again.retry()
    assert shop.calls() == ["charge a", "refund a"] * 2 + ["charge a", "ship"]
    assert len({id for _, id in shop.seen}) == 6
    assert [effect["standing"] for effect in last.effects].count("undone") == 4


@pytest.mark.parametrize(
    ("refunded", "then"),
    [("ab", ["charge a", "charge b"]), ("b", ["charge b"]), ("c", None)],
)
def test_undoes_pairs_a_refund_with_its_own_charge(shop, refunded, then):
    code = """
        async def flow(run, payload):
            await asyncio.gather(run.call(charge, "a"), run.call(charge, "b"))
            try:
                await run.call(ship)
            except StepFailed:
                for item in payload["refunded"]:
                    await run.call(refund, item)
                raise
    """
    shop = shop(code, declared=True)
    failed = shop.run(refunded=refunded)
    shop.broken.clear()
    shop.seen.clear()
    again = failed.retry()
    assert sorted(shop.calls()) == ([*then, "ship"] if then else [])
    assert len(questions(again)) == (0 if then else 2)


@pytest.mark.parametrize(
    ("arguments", "pairs"),
    [
        ('"A-1", paid', True),
        ('"A-1", paid, 100, reason="sold out"', True),
        ('"A-1", reason="sold out"', True),
        ('"A-1", "last month\'s payment"', False),
        ('"A-1", paid, 30', False),
    ],
)
def test_a_refund_of_something_else_undoes_nothing_unasked(shop, arguments, pairs):
    code = f"""
        def pay(order, amount, context):
            return once(context, "pay")

        @tool(undoes=pay)
        def pay_back(order, payment=None, cents=None, reason=None): ...

        async def flow(run, payload):
            paid = await run.call(pay, "A-1", 100)
            try:
                await run.call(ship)
            except StepFailed:
                await run.call(pay_back, {arguments})
                raise
    """
    shop = shop(code)
    again = shop.run().retry()
    assert (shop.calls(), len(questions(again))) == ((["pay"] * 2, 0) if pairs else (["pay"], 1))


@pytest.mark.parametrize(
    ("paid", "refunded", "pairs"),
    [
        ("payload", "payload", True),
        ("{'order': 'A-1'}", "payload", False),
        ("payload", "payload | {'cents': 30}", False),
        ("{'cents': 100}", "{'cents': 30, 'scan': 'x' * 100_000}", False),
        ("{'cents': 100, 'scan': 'x' * 100_000}", "{'cents': 30}", False),
    ],
)
def test_arguments_that_are_stored_elsewhere_are_no_proof_of_a_pair(shop, paid, refunded, pairs):
    code = f"""
        def pay(payload, context):
            once(context, "pay")

        @tool(undoes=pay)
        def pay_back(payload): ...

        async def flow(run, payload):
            await run.call(pay, {paid})
            try:
                await run.call(ship)
            except StepFailed:
                await run.call(pay_back, {refunded})
                raise
    """
    shop = shop(code)
    again = shop.run(cents=100).retry()
    assert (shop.calls(), len(questions(again))) == ((["pay"] * 2, 0) if pairs else (["pay"], 1))


@pytest.mark.parametrize(
    "ending", ["await run.call(pay, 'tip')", "raise ValueError(f'paid late, since {declined}')"]
)
def test_a_caught_failure_is_not_taken_for_the_one_that_ended_the_run(shop, ending):
    code = f"""
        def pay(card, context):
            if broken and card != "b":
                raise PermanentError("declined")
            once(context, f"pay {{card}}")

        async def flow(run, payload):
            try:
                await run.call(pay, "a")
            except StepFailed as error:
                declined = error
                await run.call(pay, "b")
                {ending}
    """
    shop = shop(code)
    failed = shop.run()
    shop.broken.clear()
    again = failed.retry()
    assert shop.calls() == ["pay b"]
    assert "may have taken its place" in again.approvals[0]["message"]


@pytest.mark.parametrize(("cards", "asks"), [("aa", False), ("ab", True)])
def test_a_retry_does_not_pay_with_the_card_that_was_declined_too(shop, cards, asks):
    code = """
        def pay(card, context):
            if "declined" not in broken:
                broken.add("declined")
                raise PermanentError("declined")
            once(context, f"pay {card}")

        async def flow(run, payload):
            for card in payload["cards"]:
                try:
                    await run.call(pay, card)
                    break
                except StepFailed:
                    pass
            await run.call(ship)
    """
    shop = shop(code)
    failed = shop.run(cards=cards)
    shop.broken.remove("ship")
    again = failed.retry()
    if asks:
        assert "may have taken its place" in again.approvals[0]["message"]
        again.reject()
    assert [call for call in shop.calls() if "pay" in call] == [f"pay {cards[1]}"]


def test_a_workflows_own_loop_does_not_repeat_an_unknown_effect_unasked(shop):
    code = """
        @tool(idempotent=True)
        def pay(context):
            once(context, "pay")
            raise TimeoutError

        async def flow(run, payload):
            for _ in range(2):
                try:
                    return await run.call(pay)
                except StepFailed:
                    pass
    """
    shop = shop(code)
    assert "may have happened" in shop.run().approvals[0]["message"]
    assert shop.calls() == ["pay"]


def test_a_cancel_says_so_if_a_replanned_run_has_not_come_back_to_its_charge(shop, project):
    code = SAGA.replace(
        "    await run.call(charge", "    await run.approval('Go?')\n        await run.call(charge"
    )
    shop = shop(code)
    run = shop.run(wait=True).approve()
    shop.box.deploy(project(TOOLS.format(undoes="") + dedent(code.replace("raise", "return"))))
    assert "workflows.main.charge" in run.wait().replan().cancel().error


def test_branches_that_only_run_ahead_raise_no_question(shop):
    code = """
        async def branch(run, items):
            for item in items:
                await run.call(charge, item)

        async def shipping(run):
            await run.call(charge, "z")
            await run.call(ship)

        async def flow(run, payload):
            done = await asyncio.gather(shipping(run), branch(run, "abcd"), return_exceptions=True)
            assert done == [None, None]
    """
    shop = shop(code)
    failed = shop.run()
    shop.broken.clear()
    assert (failed.retry().status, len(shop.calls())) == ("completed", 6)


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


def test_a_lost_field_is_an_error_to_read_until_it_is_supplied(sandbox):
    box = sandbox(CONTEXT.format(reconcile="pass"))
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
