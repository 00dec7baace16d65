"""What a retry or a replan takes on trust, and when it asks."""

from textwrap import dedent

import pytest
from testing.saga import SAGA, TOOLS

from keylane import Happened, NotHappened
from keylane.errors import UsageError


def questions(run):
    open_waits = (wait["detail"] for wait in run.show()["waits"] if wait["state"] == "open")
    return [detail["request"] for detail in open_waits if detail.get("question") == "stands"]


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


@pytest.mark.parametrize("ending", ["raise ValueError('no') from error", "raise ValueError('no')"])
def test_a_saga_that_wraps_its_error_is_asked_no_more(shop, ending):
    code = SAGA.replace("CancelledError):", "CancelledError) as error:").replace("raise", ending)
    shop = shop(code)
    failed = shop.run()
    shop.broken.clear()
    assert failed.retry().resolve(NotHappened()).status == "completed"


def test_a_bug_after_a_fallback_does_not_make_that_a_cleanup(shop):
    code = """
        async def flow(run, payload):
            try:
                await run.call(pay, "a")
            except StepFailed:
                return (await run.call(wallet))["id"]
    """
    again, paid = paying(shop, code)
    assert again.approvals and paid() == ["pay wallet"]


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
        ('"A-1", paid, keep_deposit=True', False),
    ],
)
def test_a_refund_of_something_else_undoes_nothing_unasked(shop, arguments, pairs):
    code = f"""
        def pay(order, amount, context):
            return once(context, "pay")

        @tool(undoes=pay)
        def pay_back(order, payment=None, cents=None, reason=None, keep_deposit=False): ...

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


PAYING = """
    def pay(card, context):
        if card in broken:
            raise PermanentError("declined")
        once(context, f"pay {card}")

    def wallet(context):
        once(context, "pay wallet")

    @tool(read_only=True)
    def works(card):
        return card not in broken
"""


def paying(shop, code):
    """The retry of a run in which the card `a` was declined and shipping failed. Both now work."""
    shop = shop(dedent(PAYING) + dedent(code))
    shop.broken.add("a")
    failed = shop.run()
    shop.broken.clear()
    return failed.retry(), lambda: [call for call in shop.calls() if "pay" in call]


@pytest.mark.parametrize("fallback", ["pay, 'b'", "wallet"])
@pytest.mark.parametrize(
    "ending", ["raise first", "raise ExceptionGroup('both', [first, second])", "raise"]
)
@pytest.mark.parametrize("answer", ["reject", "wait"])
def test_a_retry_that_may_not_repeat_a_declined_call_goes_on_as_before(
    shop, fallback, ending, answer
):
    code = f"""
        async def flow(run, payload):
            await run.call(charge, "deposit")
            try:
                await run.call(pay, "a")
            except StepFailed as first:
                await run.call({fallback})
                try:
                    await run.call(ship)
                except StepFailed as second:
                    {ending}
    """
    again, paid = paying(shop, code)
    assert "may have taken its place" in again.approvals[0]["message"]
    assert (getattr(again, answer)().status, len(paid())) == ("completed", 1)


def test_an_apology_is_no_substitute_for_any_of_the_calls_that_failed(shop):
    code = """
        async def flow(run, payload):
            try:
                await run.call(pay, "a")
            except StepFailed:
                try:
                    await run.call(ship)
                finally:
                    await run.call(charge, "apology")
    """
    again, paid = paying(shop, code)
    assert (again.status, paid()) == ("completed", ["pay a"])


@pytest.mark.parametrize(("answer", "status"), [("reject", "completed"), ("wait", "failed")])
def test_a_write_that_came_after_an_undone_effect_may_be_kept(shop, answer, status):
    code = """
        async def flow(run, payload):
            await run.call(charge, "room")
            if open := await run.call(works, "ship"):
                await run.call(pay, "tip")
            await run.call(wallet)
            if not open:
                await run.call(refund, "room")
                raise ValueError
    """
    shop = shop(dedent(PAYING) + dedent(code))
    failed = shop.run()
    shop.broken.clear()
    again = failed.retry().resolve(NotHappened()).approve()  # the tip
    assert "takes that call's outcome" in again.approvals[0]["message"]
    assert (getattr(again, answer)().status, shop.calls().count("pay wallet")) == (status, 1)


def test_a_failure_that_was_only_reported_is_retried_unasked(shop):
    code = """
        async def flow(run, payload):
            try:
                await run.call(pay, "a")
            finally:
                await run.call(charge, "report")
    """
    again, paid = paying(shop, code)
    assert (again.status, paid()) == ("completed", ["pay a"])


def test_a_retry_that_takes_another_way_asks_once(shop):
    code = """
        async def flow(run, payload):
            await (run.call(pay, "a") if await run.call(works, "a") else run.call(wallet))
            await run.call(ship)
            await run.call(charge, "postage")
    """
    again, paid = paying(shop, code)
    assert paid() == ["pay wallet"]
    assert "workflows.main.wallet" in again.approvals[0]["message"]
    assert again.approve().status == "completed"


def test_a_retry_that_skips_what_is_done_asks_nothing(shop):
    code = """
        async def flow(run, payload):
            if not await run.call(works, "a"):
                await run.call(wallet)
            await run.call(ship)
            await run.call(charge, "postage")
    """
    assert paying(shop, code)[0].status == "completed"


@pytest.mark.parametrize("action", ["retry", "replan"])
def test_a_renamed_tool_is_not_called_again_unasked(shop, project, action):
    code = """
        async def flow(run, payload):
            await run.call(charge, "a")
            await run.sleep(payload["seconds"])
            await run.call(ship)
    """
    shop = shop(code)
    run = shop.run(seconds=60 * (action == "replan"))
    shop.box.deploy(project((TOOLS.format(undoes="") + dedent(code)).replace("charge", "bill")))
    run = run.retry() if action == "retry" else run.wait().replan()
    assert [each["tool"] for each in run.approvals] == ["workflows.main.bill"]


def test_a_refund_that_may_cover_an_unknown_charge_too_is_not_paired(shop):
    code = """
        @tool(idempotent=True)
        def pay(order, cents, context):
            once(context, f"pay {cents}")
            if broken and cents == 70:
                raise TimeoutError

        @tool(undoes=pay)
        def pay_back(order): ...

        async def flow(run, payload):
            try:
                for cents in (30, 70):
                    await run.call(pay, "A-1", cents)
            except StepFailed:
                await run.call(pay_back, "A-1")
                raise
    """
    shop = shop(code)
    failed = shop.run()
    shop.broken.clear()
    again = failed.retry()
    for _ in range(2):
        again.resolve(NotHappened())
    assert (again.status, shop.calls()) == ("completed", ["pay 30", "pay 70"] * 2)


def test_a_reopened_run_does_not_fall_back_on_a_payment_that_it_could_not_repeat(shop):
    code = """
        async def flow(run, payload):
            try:
                await run.call(charge, "a")
            except StepFailed:
                await run.call(wallet)
    """
    check = {"checks/c.py": "def there(output): return False"}
    shop = shop(dedent(PAYING) + dedent(code), False, "health: {deliverable: c.there}", check)
    run = shop.run()
    shop.broken.add("charge")
    assert run.retry().approvals and shop.calls() == ["charge a"]


def test_a_cancel_says_so_if_a_retry_has_not_come_back_to_its_charge(shop):
    code = """
        async def flow(run, payload):
            await run.approval("Go?")
            await run.call(charge, "a")
            await run.call(ship)
    """
    assert "workflows.main.charge" in shop(code).run().approve().retry().cancel().error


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
