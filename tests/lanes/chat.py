"""A project whose agents answer a burst with the numbers of its events."""

import json

from support.as_dicts import runs
from support.system import System
from support.waiting import wait_until

from keylane.store.database import connect
from keylane.streams.clients import read_to_end

TOOLS = """
    import asyncio
    from keylane import tool

    @tool(read_only=True)
    async def numbers(payload: dict):
        while payload["n"] == "slow":
            await asyncio.sleep(0.05)
        return [event["n"] for event in payload.get("_events", [payload])]
"""
RULES = {
    "patient": {"on_conflict": "collect", "debounce": 3600, "max_events": 4},
    "brief": {"on_conflict": "collect", "debounce": 1},
    "eager": {"on_conflict": "collect", "restart": True},
    "latest": {"on_conflict": "coalesce", "debounce": 1},
}


class Chat(System):
    def __init__(self, services, folder):
        super().__init__(services, folder)
        self.write({"tools/chat.py": TOOLS})
        self.sources = {name: self.topic(name) for name in RULES}
        for name, rule in RULES.items():
            agent = {"name": name, "description": name, "type": "tool", "tool_name": "chat.numbers"}
            agent |= {"concurrency": {"key": "k"} | rule, "subject": "from"}
            connector = {"type": "kafka", "mode": "inbound", "agents": [name]}
            connector["config"] = {"topic": self.sources[name]}
            self.write({f"agents/{name}.yaml": json.dumps(agent)})
            self.write({f"connectors/{name}.yaml": json.dumps(connector)})

    def say(self, agent, key, *numbers, by="ann"):
        events = [{"k": key, "n": n, "from": by} for n in numbers]
        self.produce(self.sources[agent], events, partition=0)

    def of(self, key):
        return [each for each in map(json.loads, self.stored("results")) if each["key"] == key]

    def ended(self, key, count):
        return wait_until(lambda: len(found := self.of(key)) >= count and found, f"{count} results")

    def answers(self, key, count):
        return [each["output"] for each in self.ended(key, count) if each["status"] == "completed"]

    def stored(self, name):
        return [each.value() for each in read_to_end(self.settings, self.settings.topic(name))]

    def await_runs(self, key, status, count=1):
        """As PostgreSQL has them."""

        def listed():
            with connect(self.settings) as db:
                found = [run for run in runs.list_runs(db, status=status) if run["key"] == key]
            return len(found) >= count and found

        return wait_until(listed, f"{count} runs of {key} that are {status}")
