"""Runs that the real 0.1.0 stored with JSON for their typed values go on under today's code."""

import json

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


DEEP = """
    def make(depth):
        value = 0
        for _ in range(depth):
            value = [value]
        return value

    def echo(value):
        return value

    async def flow(run, payload):
        value = await run.call(make, payload["depth"])
        await run.call(echo, value)
        await run.signal("go")
        return value
"""


def test_values_as_deep_as_it_could_store_are_shown_and_resumed(services, tmp_path):
    with System(services, tmp_path) as system:
        system.write(flow("deep", DEEP) | {"tools/acts.py": ""})
        system.command = command_of(RELEASE)
        released = system.start()
        events = [json.dumps({"key": depth, "depth": depth}) for depth in range(900, 1000, 4)]
        system.json("send", "deep", "--file=-", input="\n".join(events))

        def settled():
            runs = system.json("runs", "list")
            busy = any(run["status"] in ("queued", "running") for run in runs)
            return len(runs) == len(events) and not busy and runs

        runs = wait_until(settled)
        assert released.stop() == 0

        system.command = KEYLANE
        node = system.start()
        waiting = {run["run_id"]: int(run["key"]) for run in runs if run["status"] == "waiting"}
        assert max(waiting.values()) >= 960
        for run in runs:
            assert node.get(f"/runs/{run['run_id']}", system.token)[0] == 200
        for run_id in waiting:
            system.json("signal", run_id, "go")
        wait_until(lambda: waiting.keys() <= {result["run_id"] for result in system.results()})
        outputs = {result["run_id"]: json.dumps(result["output"]) for result in system.results()}
        assert {run_id: outputs[run_id].count("[") for run_id in waiting} == waiting
