"""Runs that the real 0.1.0 stored with JSON for their typed values go on under today's code."""

from support.commits import RELEASE, command_of
from support.flows import flow
from support.nodes import KEYLANE
from support.system import System
from support.waiting import wait_until

CODE = """
    import datetime, decimal, functools, pydantic

    class Payout(pydantic.BaseModel):
        amount: decimal.Decimal
        currency_code: str = pydantic.Field("USD", alias="currencyCode")

    class Shop:
        def publish(self, sku):
            return sku

    def logged(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    @logged
    def greet(name):
        return name

    def quote(on: datetime.date, pair) -> Payout:
        return Payout(amount=900, currencyCode="JPY")

    def echo(value, more=None):
        return value

    async def flow(run, payload):
        payout = await run.call(quote, datetime.date(2026, 3, 1), (1, 2))
        await run.call(echo, payout)
        await run.call(functools.partial(echo, more=1), decimal.Decimal(2))
        await run.call(Shop().publish, "a")
        await run.call(greet, name="ann")
        await run.signal("go")
        return payout["currency_code"]
"""
TYPED = CODE.replace('payout["currency_code"]', "payout.currency_code")


def project(changed):
    files = flow("kept", CODE) | flow("changed", changed)
    return files | {"tools/acts.py": ""}


def test_they_resume_unchanged_and_after_the_upgrade_step(services, tmp_path):
    with System(services, tmp_path) as system:
        system.write(project(CODE))
        system.command = command_of(RELEASE)
        released = system.start()
        ids = [
            system.json("send", name, '{"key": "k"}')[0]["run_id"] for name in ("kept", "changed")
        ]
        wait_until(lambda: len(system.json("runs", "list", "--status=waiting")) == 2)
        assert released.stop() == 0

        system.command = KEYLANE
        system.write(project(TYPED))
        system.start()
        found = {it["agent_name"]: it["reasons"] for it in system.json("deployments", "preview")}
        assert found["kept"] == [] and "still fit" in found["changed"][-1], found
        system.json("runs", "migrate", "--agent=changed")
        for run_id in ids:
            system.json("signal", run_id, "go")
        assert [result["output"] for result in system.results(2)] == ["JPY"] * 2
