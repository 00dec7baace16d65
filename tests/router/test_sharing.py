"""An agent that takes another's place on a connector: each event goes to exactly one of them."""

import json
from contextlib import ExitStack, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from streams.counting import running
from support.waiting import wait_until

from keylane.project.loader import load_project
from keylane.project.renames import Names
from keylane.router import sharing
from keylane.router.position_records import (
    Position,
    PositionKey,
    Reading,
    Start,
    position_record,
    read_positions,
    topology_key,
)
from keylane.router.service import router_services
from keylane.streams import clients, topics


def write(system, agents, inbound=None, outbound=None, config=None):
    """A project folder. `agents`: further fields by name. A connector is (topic, names)."""
    files = {"tools/echo.py": 'def echo(payload):\n    """Echo."""\n    return payload\n'}
    for name, fields in agents.items():
        agent = {"name": name, "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
        files[f"agents/{name}.yaml"] = json.dumps(agent | fields)
    for mode, connector in (("inbound", inbound), ("outbound", outbound)):
        if connector:
            topic, names = connector
            fields = {"mode": mode, "config": {"topic": topic} | (config or {}), "agents": names}
            files[f"connectors/{mode}.yaml"] = json.dumps(fields)
    folder = system.folder / f"project-{len(list(system.folder.glob('project-*')))}"
    system.write(files, folder)
    return folder


@contextmanager
def router(system, folder):
    loops = router_services(system.settings, load_project(folder))
    with ExitStack() as stack:
        outcomes = [stack.enter_context(running(loop)) for loop in loops]
        wait_until(lambda: all(loop.ready for loop in loops) or any(o.done() for o in outcomes))
        for outcome in filter(lambda outcome: outcome.done(), outcomes):
            outcome.result()
        yield


class Orders:
    def __init__(self, system, partitions=2):
        self.system, self.partitions, self.sent = system, partitions, 0
        self.topic = system.topic("orders", partitions)

    def project(self, *names, **options):
        return write(self.system, {name: {} for name in names}, (self.topic, names), **options)

    def send(self, each=2):
        """Some events to every partition. Gives their numbers."""
        first = self.sent
        for partition in range(self.partitions):
            numbers = range(self.sent, self.sent + each)
            self.system.produce(self.topic, [{"n": n} for n in numbers], partition=partition)
            self.sent += each
        return list(range(first, self.sent))

    def routed(self, *names):
        commands = self.system.read("commands")
        return sorted(c["payload"]["n"] for c in commands if c["event"]["agent"] in names)

    def expect(self, names, numbers):
        wait_until(lambda: set(self.routed(*names)) >= set(numbers))
        assert self.routed(*names) == list(numbers)


def test_stop_then_start_loses_nothing_along_a_chain_and_back(system):
    orders = Orders(system)
    orders.send()  # history, which `earliest` must not bring back either
    a, b = orders.project("a"), orders.project("b")
    c = orders.project("c", config={"auto_offset_reset": "earliest"})
    with router(system, a):
        orders.expect("a", expected := orders.send())
    for name, folder in (("b", b), ("c", c), ("a", a)):
        meanwhile = orders.send()
        with router(system, folder):
            orders.expect("abc", expected := expected + meanwhile + orders.send())
        assert set(meanwhile) <= set(orders.routed(name))


def test_partitions_move_both_ways_between_old_and_new_routers(system):
    orders = Orders(system, partitions=4)
    old, new = orders.project("a", "stays"), orders.project("b", "stays")

    def both_route():
        before = len(orders.routed("a")), len(orders.routed("b"))

        def done():
            orders.send(1)
            orders.expect("ab", range(orders.sent))
            return len(orders.routed("a")) > before[0] and len(orders.routed("b")) > before[1]

        wait_until(done)

    with router(system, old):
        orders.expect("a", orders.send())
        with router(system, new):
            both_route()
            orders.send(200)
        orders.send()
        orders.expect("ab", range(orders.sent))
    orders.expect(["stays"], range(orders.sent))


def test_an_agent_that_left_in_an_earlier_deploy_hands_on_no_history(system):
    orders = Orders(system)
    with router(system, orders.project("a")):
        orders.expect("a", orders.send())
    with router(system, write(system, {"other": {}})):
        key = topology_key(system.settings)
        wait_until(
            lambda: read_positions(system.settings, system.admin)[key].topology.agents != ["a"]
        )
    orders.send()
    with router(system, orders.project("b")):
        orders.expect("b", orders.send())


def test_records_as_the_release_wrote_them_tell_who_left_last(system):
    orders = Orders(system, partitions=3)
    orders.send(10)
    topics.ensure_topics(system.settings)
    topic_id = str(topics.describe(system.admin, [orders.topic])[orders.topic].result().topic_id)
    for agent in ("long-gone", "ship"):
        reading = {"role": "router", "topic": orders.topic, "agent": agent}
        start = {"v": 1, "reading": reading, "topic_id": topic_id, "offsets": [0, 0, 8]}
        system.produce("positions", [start], key=agent, partition=0)
    for number in (0, 1):  # no router got as far as the last partition
        position = {"v": 1, "topic_id": topic_id, "offsets": {"long-gone": 2, "ship": 8}}
        system.produce("positions", [position], key=f"router/{orders.topic}/{number}", partition=1)

    with router(system, orders.project("dispatch")):
        orders.expect(["dispatch"], [8, 9, 18, 19, 28, 29])
    # A router of the release knows only `ship`, and goes on from its offset.
    key = PositionKey("router", orders.topic, 0)
    stored = read_positions(system.settings, clients.admin(system.settings))[key]
    assert json.loads(position_record(key, stored)[1]) == {
        "v": 1,
        "topic_id": topic_id,
        "offsets": {"long-gone": 2, "ship": 10, "dispatch": 10},
    }


def test_an_outbound_connector_passes_on_the_results_of_both_names_once(system):
    def report(*run_ids):
        results = [{"run_id": id, "agent_name": id[0], "status": "completed"} for id in run_ids]
        system.produce("results", results, key=lambda result: result["run_id"])
        reported.extend(id for id in run_ids if id[0] != "x")

    def expect_all():
        delivered = system.read(shipped, len(reported))
        assert sorted(result["run_id"] for result in delivered) == sorted(reported)

    shipped, reported = system.topic("shipped"), []
    old = write(system, {"a": {}, "x": {}}, outbound=(shipped, ["a", "x"]))
    new = write(system, {"b": {}, "x": {}}, outbound=(shipped, ["b"]))
    rolled_back = write(system, {"a": {}, "x": {}}, outbound=(shipped, ["a"]))
    with router(system, old):
        report("a1")
        expect_all()
    report("a2", "b1", "x1")  # workers go on while no router runs
    with router(system, new):
        report("a3", "b2", "x2")
        expect_all()
    report("b3")
    with router(system, rolled_back):
        report("a4", "b4")
        expect_all()


def one(*agents, connector="orders"):
    return {agent: {connector} for agent in agents}


@pytest.mark.parametrize(
    ("had", "has", "expected"),
    [
        (one("a"), one("a", "b"), {}),
        (one("a"), one("b", "c"), {"b": {"a"}, "c": {"a"}}),
        (one("a", "b"), one("c"), {"c": {"a", "b"}}),
        (one("a"), one("b", connector="renamed"), {"b": {"a"}}),
        (
            one("a") | one("b", connector="other"),
            one("c") | one("d", connector="other"),
            {"c": {"a"}, "d": {"b"}},
        ),
        (
            one("a", "x") | one("y", connector="other"),
            one("x") | one("y", "b", connector="other"),
            {},
        ),
        (one("old"), one("new", "added"), {"new": {"old"}}),
        (one("old", "a"), one("new", "b"), {"new": {"old"}, "b": {"a"}}),
    ],
)
def test_who_takes_whose_place(had, has, expected):
    names = Names({"old": "old", "new": "old"})
    assert sharing.replacements(had, has, had, names) == expected


@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=1), min_size=2, max_size=8))
def test_sharing_holds_both_ways_and_never_between_agents_deployed_together(deployments):
    shares, started, had = {}, set(), set()
    for has in deployments:
        replaced = sharing.replacements(one(*had), one(*has), started, Names())
        shares = sharing.shares_after(shares, had, has, replaced)
        for joiner in has - had:
            assert all(left in shares[joiner] and joiner in shares[left] for left in had - has)
        assert not any(shares[agent] & has for agent in has)
        # A second router of the same deployment has nothing to add.
        assert sharing.shares_after(shares, has, has, {}) == shares
        started, had = started | has, has


def test_a_start_in_place_of_another_covers_partitions_that_were_added():
    other = Start(reading=Reading("router", "t", "a"), topic_id="id", offsets=[5, 6])
    positions = {PositionKey("router", "t", 3): Position(1, "id", {"a": 9})}
    start = sharing.start_in_place_of(Reading("router", "t", "b"), other, positions)
    assert start.offsets == [5, 6, 0, 9]
