"""A rolling upgrade under load, from the released commit to today's code: `make upgrade-test`.

Each process gets a successor, works beside it for a while, and is then stopped.
"""

import json
from collections import Counter, defaultdict

import pytest
from support import commits
from support.nodes import KEYLANE
from support.provider import Provider, says
from support.system import LONG_LEASE, System
from support.waiting import wait_until

from benchmarks.steady import Feed, add_agent

ROLES = ["scheduler", "health", "router", "api", "worker"]
EVERY_ROLE = ",".join(ROLES)
ORDERS = {
    "workers last": ROLES,
    "workers first": ROLES[::-1],
    "whole nodes": [EVERY_ROLE, EVERY_ROLE],
}
RATE = 20  # events a second
STRETCH = 60  # results to wait for at each stage
KEYS = 7
PATIENCE = 180
PAGES = ["runs", "agents", "lanes", "deployments", "verdicts", "sessions", "approvals", "effects"]

TOOLS = """
    import json, os, time

    def work(what: str, context: dict) -> str:
        for edge in ("start", "end"):
            event = context["payload"]
            node = os.environ["KEYLANE_HTTP_ADDRESS"]
            call = {"n": event["n"], "what": f"{what} {edge}", "node": node}
            with open(os.environ["CALLS"], "a") as calls:
                calls.write(json.dumps(call) + "\\n")
            time.sleep(0.01)
        return what * (20_000 if event["n"] % 11 == 0 else 1)  # some results are artifacts

    def handle(payload: dict, context: dict) -> int:
        return len(work("first", context))
"""
WORKFLOW = """
    from tools.acts import work

    async def flow(run, payload):
        first = await run.call(work, "first")
        await (run.signal("go") if payload.get("waits") else run.sleep(payload["pause"]))
        await run.call(work, "second")
        return len(first)
"""
ONE_CALL = ["first start", "first end"]
TWO_CALLS = [*ONE_CALL, "second start", "second end"]
FLOW = {"type": "workflow", "workflow": "acts.flow"}
AGENTS = {
    "plain": {"type": "tool", "tool_name": "acts.handle"},
    "flow": FLOW,
    "latest": FLOW | {"concurrency": {"key": "key", "on_conflict": "coalesce"}},
    "single": FLOW | {"concurrency": {"key": "key", "on_conflict": "drop"}},
    "chat": {"model": "scripted/chat", "session": {"key": "input.key"}},
}
CALLS = {"plain": ONE_CALL, "flow": TWO_CALLS, "latest": TWO_CALLS, "single": TWO_CALLS, "chat": []}
MAY_CANCEL = {"latest", "single"}


class Upgrade(System):
    def __init__(self, services, folder, provider):
        self.calls_path = folder / "calls.jsonl"
        self.calls_path.touch()
        env = {"CALLS": self.calls_path, "KEYLANE_PARTITIONS": "4"}
        super().__init__(services, folder, LONG_LEASE | provider.env | env)
        self.model = provider.script("chat", lambda request: says(str(len(request.messages))))
        self.events = []  # the agent and key of each, by its number
        self.serving = []

    def write_project(self):
        self.topics = {
            name: add_agent(self, name, slots=20, partitions=2, **fields)
            for name, fields in AGENTS.items()
        }
        self.outbound = self.topic("out")
        connector = {"type": "kafka", "mode": "outbound", "config": {"topic": self.outbound}}
        self.write(
            {
                "tools/acts.py": TOOLS,
                "workflows/acts.py": WORKFLOW,
                "connectors/out.yaml": json.dumps(connector | {"agents": ["plain"]}),
            }
        )

    def event(self, agent, key, **fields):
        self.events.append((agent, key))
        return self.topics[agent], {"n": len(self.events) - 1, "key": key, **fields}

    def next_event(self, turn):
        agent = list(AGENTS)[turn % len(AGENTS)]
        if agent in MAY_CANCEL:  # few keys and long runs, so that the rule has to act
            return self.event(agent, f"k{turn % 2}", pause=0.4)
        return self.event(agent, f"k{turn % KEYS}", pause=0.02)

    def calls(self):
        lines = self.calls_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def add(self, roles):
        node = self.start(*roles.split(","), wait=False)
        node.roles = roles.split(",")
        self.serving.append(node)
        return node.wait_ready(PATIENCE)

    def retire(self, node):
        self.serving.remove(node)
        assert node.stop() == 0, node.log

    def until(self, condition, what):
        def met():
            for node in self.serving:
                assert node.running, f"A node has ended:\n{node.log}"
            return condition()

        return wait_until(met, what=what, timeout=PATIENCE)

    def work_on(self):
        """Until more runs have ended, and every serving worker and API has had its part."""
        ended, made = len(self.results()), len(self.calls())
        self.until(lambda: len(self.results()) >= ended + STRETCH, "more results")
        workers = {node.address for node in self.serving if "worker" in node.roles}
        self.until(lambda: workers <= {c["node"] for c in self.calls()[made:]}, "their calls")
        for node in self.serving:
            self.until(lambda node=node: node.get("/readyz")[0] == 200, f"{node.roles} to be ready")
            for page in PAGES if "api" in node.roles else ():
                assert node.get(f"/api/v1/{page}", self.token)[0] == 200, page


@pytest.mark.parametrize("order", ORDERS)
def test_nothing_is_lost_repeated_or_overlapping(services, tmp_path, order):
    with Provider() as provider, Upgrade(services, tmp_path, provider) as system:
        system.write_project()
        system.command = commits.command_of(commits.RELEASE)
        released = [system.add(roles) for roles in ORDERS[order]]
        # One run waits through the whole upgrade, with another behind it.
        for fields in ({"waits": True}, {"pause": 0}):
            topic, event = system.event("flow", "patient", **fields)
            system.produce(topic, [event], key="patient")
        system.command = KEYLANE

        with Feed(system, RATE, system.next_event):
            system.work_on()
            for old in released:
                system.add(",".join(old.roles))
                system.work_on()
                system.retire(old)
                system.work_on()

        waiting, _ = sorted(run["run_id"] for run in system.json("runs", "list", "--key=patient"))
        system.json("signal", waiting, "go")
        system.until(lambda: len(system.results()) >= len(system.events), "every result")
        check_verdicts(system)
        statuses = check_results(system)
        check_calls(system, statuses)
        check_sessions(system)
        for listing in (["effects"], ["dead-letters"], ["runs", "--status=quarantined"]):
            assert system.json(listing[0], "list", *listing[1:]) == []
        logged = (line for node in system.nodes for line in node.log.splitlines())
        assert [line for line in logged if '"level": "error"' in line] == []
        print(f"\n{order}: {len(system.events)} events, {dict(Counter(statuses.values()))}")


def check_verdicts(system):
    def settled():
        seen = {run_id: each["evidence"]["status"] for run_id, each in system.verdicts().items()}
        return seen == {result["run_id"]: result["status"] for result in system.results()}

    system.until(settled, "every run's last verdict")


def check_results(system):
    """Each event has one result. Returns their statuses, by the events' numbers."""
    sent = Counter(agent for agent, _ in system.events)
    numbers = {
        (topic, message.partition(), message.offset()): json.loads(message.value())["n"]
        for agent, topic in system.topics.items()
        for message in system.messages(topic, sent[agent])
    }
    results = [(numbers[tuple(each["source"].values())], each) for each in system.results()]
    assert sorted(n for n, _ in results) == list(range(len(system.events)))
    outcomes = {(result["agent_name"], result["status"]) for _, result in results}
    assert outcomes == {(a, "completed") for a in AGENTS} | {(a, "cancelled") for a in MAY_CANCEL}

    plain = Counter(result["run_id"] for _, result in results if result["agent_name"] == "plain")
    assert Counter(each["run_id"] for each in system.read(system.outbound, len(plain))) == plain
    statuses = {n: result["status"] for n, result in results}
    newest = {key: n for n, (agent, key) in enumerate(system.events) if agent == "latest"}
    assert {statuses[n] for n in newest.values()} == {"completed"}
    return statuses


def check_calls(system, statuses):
    """A lane's log is the calls of its completed runs: each once, whole, and in their order."""
    made, expected = defaultdict(list), defaultdict(list)
    for call in system.calls():
        made[system.events[call["n"]]].append((call["n"], call["what"]))
    for n, lane in enumerate(system.events):
        if statuses[n] == "completed":
            for what in CALLS[lane[0]]:
                expected[lane].append((n, what))
    assert made == expected


def check_sessions(system):
    """The model is asked once for each event, with all the earlier turns of its key."""
    asked, expected = defaultdict(list), defaultdict(list)
    for request in system.model.requests:
        turns = [json.loads(text) for text in request.texts[::2]]
        asked[turns[-1]["key"]].append([turn["n"] for turn in turns])
    history = defaultdict(list)
    for n, (agent, key) in enumerate(system.events):
        if agent == "chat":
            history[key].append(n)
            expected[key].append(list(history[key]))
    assert asked == expected
