"""The rules of a rewind, and rewinds through kills, renames and recoveries."""

import json
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.backups import delete_topics, dump, restore
from support.system import System, write_files
from support.waiting import wait_until

from keylane.lanes import rules
from keylane.messages.commands import Event, Submit
from keylane.operations.connectors import rewinding
from keylane.project.loader import load_project
from keylane.router.position_records import Position, Rewind
from keylane.router.rewinds import Reruns, rewound_key

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
OFFSETS = st.integers(0, 30)
STEPS = st.lists(st.tuples(st.sampled_from(["rewind", "read", "crash", "recover"]), OFFSETS))


@given(STEPS)
def test_a_rewind_is_applied_once_and_no_new_record_is_skipped_or_repeated(steps):
    """Every step begins with a restore. What a step that crashes has done is not stored."""
    rewinds, saved, at = [], None, {"a": 0, "b": 0}
    new, again = {"a": [], "b": []}, Counter()
    for step, number in [*steps, ("read", 100)]:
        if step == "rewind":
            asked = {"offsets": {0: number}, "left_out": {"a": {0: [7]}}}
            rewinds.append(("t", Rewind(id=str(len(rewinds)), topic_id="x", agents=["a"], **asked)))
            continue
        reruns = Reruns(rewound_key("t", 0), "x", saved, {"a": {"old"}, "b": set()})
        moved = reruns.apply(rewinds, at, 0)
        assert moved["a"] <= at["a"] and moved["b"] == at["b"]
        if step == "crash":
            continue
        for agent, offset in moved.items():
            reached = reruns.reached(agent, offset)
            if step == "recover" and offset < reached:
                new[agent] += range(reached, number)
                reruns.resume_at(agent, number)
                continue
            for each in range(offset, number):
                if agent in (wanted := reruns.wanted(each, [agent])):
                    again.update([(wanted[agent], each)] if wanted[agent] else [])
                    new[agent] += [] if wanted[agent] else [each]
            moved[agent] = max(offset, number)
        at = moved
        if record := reruns.record():
            saved = msgspec.json.decode(record[1], type=Position)
    assert new == {"a": list(range(100)), "b": list(range(100))}
    assert set(again.values()) <= {1} and all(offset != 7 for _, offset in again)
    assert Reruns(rewound_key("t", 0), "x", saved, {"a": set()}).apply(rewinds, at, 0) == at


def test_a_rewind_of_a_topic_that_was_created_again_moves_nothing():
    rewind = Rewind(id="1", topic_id="old", agents=["a"], offsets={0: 0}, left_out={})
    reruns = Reruns(rewound_key("t", 0), "new", None, {"a": set()})
    assert reruns.apply([("t", rewind)], {"a": 5}, 0) == {"a": 5}


class Rows(dict):
    def put(self, key, row, due=None):
        self[key] = row


def test_history_is_deduplicated_by_its_own_times():
    def runs(at, written_at=None):
        """In seconds. An id is remembered for 10."""
        again = {} if written_at is None else {"rewind": "1", "written_at": written_at * 1000}
        event = Event(run_id=str(len(rows)), agent="a", lane="l", at=at * 1_000_000, **again)
        submit = Submit(event=event, payload=msgspec.Raw(b"{}"), event_id="e", dedupe_for=10)
        return isinstance(rules.submit(rows, submit, event.at), rules.Admission)

    rows = Rows()
    assert [runs(100, 0), runs(100, 9), runs(100, 10), runs(101)] == [True, False, True, True]
    rows = Rows()  # it was read late, so its id is still remembered
    assert [runs(95), runs(100, 0), runs(104), runs(105)] == [True, True, False, True]


def test_an_event_is_a_duplicate_within_its_rewind_and_afterwards_but_not_across_it():
    def runs(rewind):
        event = Event(run_id=str(len(rows)), agent="a", lane="l", at=0, rewind=rewind)
        submit = Submit(event=event, payload=msgspec.Raw(b"{}"), event_id="e")
        return isinstance(rules.submit(rows, submit, 0), rules.Admission)

    rows = Rows()
    assert [*map(runs, (None, None, "1", "1", None, "2"))] == [
        True,
        False,
        True,
        False,
        False,
        True,
    ]
    rows = Rows()  # its history had been skipped
    assert [*map(runs, ("1", None))] == [True, False]


@pytest.mark.parametrize(("mode", "drops"), [("coalesce", True), ("collect", False)])
def test_a_preview_warns_of_dropped_runs_only_where_that_happens(tmp_path, mode, drops):
    rule = f"concurrency: {{key: id, on_conflict: {mode}}}"
    write_files(tmp_path, {"agents/a.yaml": f"name: a\ndescription: A\nmodel: openai/gpt\n{rule}"})
    history = SimpleNamespace(counts={"a": Counter(runs=1)})
    _, warning = rewinding._effects(load_project(tmp_path), history, False)
    assert ("dropped" in warning) == drops


def write(system, topic, agents, folder=None, **more):
    files = {
        "tools/echo.py": 'def echo(payload):\n    """Echo."""\n    return payload["n"]\n',
        "connectors/orders.yaml": json.dumps(
            {"mode": "inbound", "config": {"topic": topic}, "agents": agents, "event_id": "n"}
        ),
    }
    for name in agents:
        agent = {"name": name, "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
        files[f"agents/{name}.yaml"] = json.dumps(agent | more)
    system.write(files, folder)


def rewind(system, *agents, folder=None):
    project = load_project(folder or system.directory)
    planned = rewinding.plan(system.settings, project, "orders", LONG_AGO, agents)
    return rewinding.rewind(system.settings, planned)


def send(system, topic, numbers):
    system.produce(topic, [{"n": n} for n in numbers], key=lambda value: str(value["n"] % 16))


def routed(system, count):
    """No scheduler runs, so `commands` keeps them."""
    commands = system.read("commands", count)
    return Counter(
        (c["event"]["agent"], "rewind" in c["event"], c["payload"]["n"]) for c in commands
    )


def once(agent, again, numbers):
    return Counter((agent, again, number) for number in numbers)


@pytest.mark.outage
def test_a_rewind_beside_two_routers_is_applied_once_through_their_kills(system):
    topic, history = system.topic("orders", partitions=4), range(20_000)
    write(system, topic, ["ship", "bill"])
    nodes = [system.start("router"), system.start("router")]
    send(system, topic, history)
    system.read("commands", 2 * len(history))

    assert rewind(system, "ship").agents[0].runs == len(history)
    system.read("commands", 2 * len(history) + 1)
    for node in nodes:
        node.kill()
    node = system.start("router")
    system.read("commands", 3 * len(history))
    node.kill()
    send(system, topic, last := range(20_000, 20_016))
    system.start("router")
    every = [*history, *last]
    expected = once("ship", False, every) + once("bill", False, every) + once("ship", True, history)
    assert routed(system, expected.total()) == expected


@pytest.mark.outage
def test_a_rewind_holds_for_the_names_that_share_a_position(system):
    topic, renamed = system.topic("orders"), system.folder / "renamed"
    write(system, topic, ["ship"])
    write(system, topic, ["dispatch"], renamed, renamed_from="ship")
    node = system.start("router")
    send(system, topic, range(16))
    system.read("commands", 16)
    node.stop()

    rewind(system)  # under its old name, and applied under its new one
    node = system.start("router", directory=renamed)
    system.read("commands", 32)
    node.stop()
    rewind(system, folder=renamed)  # and the other way round, in a rollback
    node = system.start("router")
    system.read("commands", 48)
    node.stop()
    send(system, topic, range(16, 32))
    system.start("router", directory=renamed)
    expected = once("ship", False, range(16)) + once("ship", True, range(16))
    expected += once("dispatch", True, range(16)) + once("dispatch", False, range(16, 32))
    assert routed(system, 64) == expected


@pytest.mark.outage
def test_a_recovery_neither_repeats_a_rewind_nor_loses_one(services, tmp_path):
    def recover_and_expect(numbers, *options):
        system.json("recover", *options)
        node = system.start()
        wait_until(lambda: system.json("connectors", "list")[0]["state"] == "current")
        assert Counter(each["output"] for each in system.results(len(numbers))) == Counter(numbers)
        assert len(system.json("runs", "list")) == len(numbers)
        return node

    with System(services, tmp_path) as system:
        topic = system.topic("orders")
        write(system, topic, ["ship"])
        node = system.start()
        send(system, topic, range(8))
        system.results(8)
        node.stop()

        rewind(system)  # it is yet to be applied
        send(system, topic, range(8, 12))
        recover_and_expect([*range(12), *range(8)], "--not-restored").stop()

        node = system.start("router")
        rewind(system)  # its events are routed, but are not yet scheduled
        wait_until(lambda: node.metrics().value("keylane_events_total", outcome="routed") == 12)
        node.stop()
        recover_and_expect([*range(12), *range(8), *range(12)], "--not-restored").stop()

        send(system, topic, [12])
        recover_and_expect([*range(13), *range(8), *range(12)], "--not-restored")


@pytest.mark.outage
def test_a_rewind_is_not_repeated_after_a_restored_dump_or_lost_positions(system, tmp_path):
    def go_on(number, expected):
        system.json("recover")
        node = system.start()
        send(system, topic, [number])
        wait_until(lambda: number in [each["output"] for each in system.results()])
        assert Counter(each["output"] for each in system.results()) == Counter(expected)
        assert len(system.json("runs", "list")) == len(expected)
        node.stop()

    topic = system.topic("orders")
    write(system, topic, ["ship"])
    node = system.start()
    send(system, topic, range(8))
    system.results(8)
    backup = dump(system, tmp_path / "dump")
    rewind(system)
    system.results(16)
    node.stop()

    restore(system, backup)
    go_on(8, [*range(8), *range(9)])
    delete_topics(system, "positions")
    go_on(9, [*range(8), *range(10)])
