"""Held runs through real schedulers, which are killed, replaced and late."""

import json

import pytest
from support.as_dicts import runs
from support.system import System
from support.waiting import wait_until

from keylane.store.database import connect
from keylane.streams.clients import read_to_end

TOOLS = """
    from keylane import tool

    @tool(read_only=True)
    async def numbers(payload: dict):
        return [event["n"] for event in payload.get("_events", [payload])]
"""
RULES = {
    "patient": {"on_conflict": "collect", "debounce": 3600, "max_events": 4},
    "brief": {"on_conflict": "collect", "debounce": 1},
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
        return [each for each in self.results() if each["key"] == key]

    def ended(self, key, count):
        return wait_until(lambda: len(found := self.of(key)) >= count and found, f"{count} results")

    def answers(self, key, count):
        return [each["output"] for each in self.ended(key, count) if each["status"] == "completed"]

    def stored(self, name):
        return [each.value() for each in read_to_end(self.settings, self.settings.topic(name))]

    def listed(self, key, status):
        with connect(self.settings) as db:
            return [run for run in runs.list_runs(db, status=status) if run["key"] == key]


@pytest.fixture(scope="module")
def chat(services, tmp_path_factory):
    """Its node has no scheduler."""
    with Chat(services, tmp_path_factory.mktemp("bursts")) as chat:
        chat.start("router", "worker")
        yield chat


def test_held_runs_and_their_timers_outlive_a_killed_scheduler(chat):
    first = chat.start("scheduler")
    chat.say("patient", "held", 1, 2)
    chat.ended("held", 1)
    assert any(row.startswith(b"[2,") for row in chat.stored("lanes") if row)
    chat.say("brief", "timed", 1, 2, 3)
    chat.say("latest", "replaced", 1, 2, 3)
    chat.ended("timed", 2)
    first.kill()

    chat.say("brief", "backlog", 1, 2, 3)
    second = chat.start("scheduler")
    assert chat.answers("timed", 3) == chat.answers("backlog", 3) == [[1, 2, 3]]
    assert chat.answers("replaced", 3) == [[3]]

    chat.say("patient", "held", 3, 4, 5)
    assert chat.answers("held", 4) == [[1, 2, 3, 4]]
    *absorbed, answer = chat.of("held")
    assert [it["context"]["collected_into"] for it in absorbed] == [answer["run_id"]] * 3
    wait_until(lambda: f'"continued_in":"{answer["run_id"]}"' in str(chat.stored("health")))
    counted = {"agent": "patient", "outcome": "collected"}
    wait_until(lambda: second.metrics().value("keylane_runs_total", **counted) == 2)
    second.stop()
