"""Orders that wait for their payments. One topic has both."""

import json

from support.waiting import wait_until
from support.world import World

from keylane.operations import waits
from keylane.operations.signals.listing import list_kept

WORKFLOW = """
    import os, pathlib, time
    from keylane import PermanentError, tool

    @tool(idempotent=True)
    def gate(name):
        folder = pathlib.Path(os.environ["WORLD"])
        (folder / f"{name}.reached").touch()
        while not (folder / f"{name}.open").exists():
            time.sleep(0.02)
        if (folder / f"{name}.open").read_text():
            raise PermanentError("it is broken")

    async def fulfil(run, order):
        if "before" in order:
            await run.call(gate, order["before"])
        paid = [await run.signal("paid") for _ in range(order.get("payments", 1))]
        if "after" in order:
            await run.call(gate, order["after"])
        return [each["n"] for each in paid]
"""
AGENT = """
    name: order
    description: Waits for its payments.
    type: workflow
    workflow: orders.fulfil
    max_concurrent_runs: 50
    concurrency: {key: id}
"""


class Orders(World):
    def __init__(self, services, folder):
        super().__init__(services, folder)
        self.shop = self.topic("shop", partitions=1)
        source = f"mode: inbound\nconfig: {{topic: {self.shop}, auto_offset_reset: earliest}}\n"
        source += "agents: [order]\nevent_id: event\n"
        self.write(
            {
                "workflows/orders.py": WORKFLOW,
                "agents/order.yaml": AGENT,
                "connectors/orders.yaml": source + "when: input.type == 'placed'",
                "connectors/payments.yaml": source
                + "when: input.type == 'paid'\nsignal: {name: paid, key: order_id}",
            }
        )

    def place(self, key, **fields):
        self.produce(self.shop, [{"type": "placed", "id": key, **fields}])

    def pay(self, key, *numbers):
        events = ({"type": "paid", "order_id": key, "n": n, "event": f"e{n}"} for n in numbers)
        self.produce(self.shop, events)

    def ends(self, key, count=1):
        def found():
            own = [each for each in self.results() if each["key"] == str(key)]
            return len(own) >= count and own

        return wait_until(found, what=f"{count} results of {key}")

    def outputs(self, key, count=1):
        return [each["output"] for each in self.ends(key, count)]

    def awaiting(self, key):
        def found():
            return [each for each in waits.list_signals(self.db, limit=1000) if each.key == key]

        return wait_until(found, what=f"the wait of {key}")[0].run_id

    def kept(self, key, count):
        """Once there are just so many."""

        def found():
            return list_kept(self.db, agent="order", key=str(key))

        wait_until(lambda: len(found()) == count, what=f"{count} kept signals of {key}")
        return found()

    def reached(self, gate):
        wait_until((self.world / f"{gate}.reached").exists, what=gate)

    def open_gate(self, gate, broken=False):
        (self.world / "gate").write_text("broken" * broken)
        (self.world / "gate").rename(self.world / f"{gate}.open")

    def letters(self, count):
        """The reason and the value of each."""
        return [
            (dict(each.headers())["keylane-reason"].decode(), json.loads(each.value()))
            for each in self.messages("dead-letters", count)
        ]
