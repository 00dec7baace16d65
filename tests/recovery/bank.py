"""A project whose every effect is a line in a file, so that a repeat shows."""

import json
import os
from collections import Counter

from support.as_dicts import runs, waits
from support.system import System
from support.waiting import wait_until

from keylane.artifacts.store import Artifacts
from keylane.operations import agents
from keylane.store.database import connect
from keylane.streams.clients import read_to_end

TOOLS = """
    import json, os, time
    from pathlib import Path
    from keylane import Happened, NotHappened, tool

    LEDGER = Path(os.environ["LEDGER"])

    def _write(name, context):
        payload = context["payload"]
        with LEDGER.open("a") as file:
            file.write(json.dumps([name, context["operation_id"]]) + "\\n")
        while payload.get("hangs") and not LEDGER.with_name("go").exists():
            time.sleep(0.02)
        if payload.get("raises"):
            raise ValueError("the line dropped")
        return name

    def _lines():
        return [json.loads(line) for line in LEDGER.read_text().splitlines()]

    def _by_name(payload):
        return Happened(payload["id"]) if payload["id"] in dict(_lines()) else NotHappened()

    def _by_operation(payload, context):
        found = any(line[1] == context.get("operation_id") for line in _lines())
        return Happened(payload["id"]) if found else NotHappened()

    def pay(payload, context):
        return _write(payload["id"], context)

    @tool(idempotent=True, settle=0)
    def put(payload, context):
        return _write(payload["id"], context)

    @tool(reconcile=_by_name, settle=0)
    def book(payload, context):
        return _write(payload["id"], context)

    @tool(reconcile=_by_operation, settle=0)
    def post(payload, context):
        return _write(payload["id"], context)

    @tool(read_only=True)
    def look(payload):
        return payload["id"]

    def part(name, context):
        return _write(name, context)
"""
WORKFLOW = """
    from tools import bank

    async def instalments(run, payload):
        await run.call(bank.part, name=payload["id"] + "-1")
        await run.signal("next", timeout=3600)
        await run.call(bank.part, name=payload["id"] + "-2")
        await run.signal("last", timeout=3600)
        return payload["id"]
"""
KINDS = ("pay", "put", "book", "post", "look")


class Bank(System):
    """Events on `orders` go to the agent that their `to` names."""

    def __init__(self, services, folder, start_at="latest"):
        self.ledger = folder / "ledger"
        self.ledger.touch()
        super().__init__(services, folder, {"LEDGER": self.ledger})
        self.orders, self.receipts = self.topic("orders"), self.topic("receipts")
        self.write({"tools/bank.py": TOOLS, "workflows/bank.py": WORKFLOW})
        specs = {name: {"type": "tool", "tool_name": f"bank.{name}"} for name in KINDS}
        specs["latest"] = specs["pay"] | {"concurrency": {"key": "key", "on_conflict": "coalesce"}}
        specs["instalments"] = {"type": "workflow", "workflow": "bank.instalments"}
        for name, spec in specs.items():
            agent = {"name": name, "description": name, "concurrency": {"key": "key"}} | spec
            connector = {
                "type": "kafka",
                "mode": "inbound",
                "config": {"topic": self.orders, "auto_offset_reset": start_at},
                "agents": [name],
                "when": f"input.to == '{name}'",
            } | ({} if name == "latest" else {"event_id": "id"})
            self._write_json(f"agents/{name}.yaml", agent | {"max_concurrent_runs": 20})
            self._write_json(f"connectors/{name}.yaml", connector)
        out = {"type": "kafka", "mode": "outbound", "config": {"topic": self.receipts}}
        self._write_json("connectors/out.yaml", out | {"agents": ["pay"]})

    def _write_json(self, path, value):
        self.write({path: json.dumps(value)})

    def order(self, to, *ids, key=None, **fields):
        events = [{"to": to, "id": id, "key": key or id, **fields} for id in ids]
        self.produce(self.orders, events, key=lambda event: event["key"])
        return list(ids)

    def effects(self):
        return [json.loads(line)[0] for line in self.ledger.read_text().splitlines()]

    def let_go(self):
        self.ledger.with_name("go").touch()

    def act(self, operation, *arguments, **options):
        with connect(self.settings) as db:
            return operation(db, *arguments, **options)

    def pause(self, *names, paused=True):
        for name in names:
            self.act(agents.set_paused, name, paused, "test")

    def runs(self, status=None, count=0):
        def listed():
            found = self.act(runs.list_runs, status=status, limit=10_000)
            return len(found) >= count and [found]

        return wait_until(listed, what=f"{count} runs that are {status}")[0]

    def signal(self, run_id, name):
        self.act(waits.signal, Artifacts(self.settings), run_id, name, None, "test")

    def doubts(self, count):
        """The unknown effects, by the name that each would write, once there are that many."""

        def listed():
            found = self.act(waits.list_effects, limit=10_000)
            return len(found) >= count and [found]

        found = wait_until(listed, what=f"{count} unknown effects")[0]
        return {_name(effect): effect for effect in found}

    def settle(self, doubts):
        """As an operator would, by looking at the destination."""
        for name, effect in doubts.items():
            arguments = effect["operation_id"], name in self.effects(), b'"%b"' % name.encode()
            self.act(waits.resolve_effect, Artifacts(self.settings), *arguments, "test")

    def stored(self, name):
        """A topic as it is now. `read` follows a topic, and cannot follow it through a loss."""
        topic = name if self.environment in name else self.settings.topic(name)
        found = (each.value() for each in read_to_end(self.settings, topic))
        return [json.loads(value) for value in found if value]

    def ended(self, count, name="results"):
        found = wait_until(lambda: len(s := self.stored(name)) >= count and s, what=f"{count} ends")
        assert max(Counter(each["run_id"] for each in found).values()) == 1
        return found

    def judged(self, verdicts):
        """Wait until the runs' verdicts are just these, with their counts."""

        def counts():
            return Counter({v["run_id"]: v["verdict"] for v in self.stored("verdicts")}.values())

        try:
            wait_until(lambda: counts() == verdicts)
        except AssertionError:
            assert counts() == verdicts

    def refusal(self, *roles, **options):
        """The last line of a node that must not start."""
        node = self.start(*roles, wait=False, **options)
        assert node.wait() == 1, node.log
        return last_line(node)

    def with_hook(self, code):
        """The variables with which a process runs this first."""
        self.write({"sitecustomize.py": code}, folder := self.folder / "hook")
        paths = str(folder), os.environ.get("PYTHONPATH")
        return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def recover(self, *options):
        [report] = self.json("recover", *options)
        return report


def last_line(node):
    assert "Traceback" not in node.log
    line = node.log.splitlines()[-1]
    assert "keylane recover" in line, node.log
    return line


def names(prefix, count):
    return [f"{prefix}{number:03}" for number in range(count)]


def _name(effect):
    request = effect["request"] or {"name": effect["operation_id"]}
    return request["payload"]["id"] if "payload" in request else request["name"]
