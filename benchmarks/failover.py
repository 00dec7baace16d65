"""How long keys pause when a role's process is added, stopped or killed. Prints one JSON line.

Timeouts are the defaults. Every key gets an event four times a second, and a figure is the longest
that any of them then took to reach its tool or, for `health`, to get its verdict after its tool.
The tool is read-only: a writing one that was cut off also waits out its `settle` time.
"""

import argparse
import json
import sys
import time
from functools import partial
from typing import NamedTuple

from support.waiting import wait_until

from benchmarks.steady import Feed, add_agent, fresh_system
from keylane.lanes.keys import lane_id
from keylane.store.database import connect
from keylane.streams.output import key_hash

AGENT = "probe"
KEYS = 48
PARTITIONS = 2  # one broker has one by default, and then none could stay while another moves
RATE = 4 * KEYS
LANE_PARTITIONS = {
    f"k{n}": key_hash(lane_id(AGENT, f"k{n}").encode()) % PARTITIONS for n in range(KEYS)
}
GROUPS = {"router": "router", "scheduler": "scheduler", "worker": "intake", "health": "aggregator"}
HAS_RUNS = "select 1 from live join workers on id = owner where name like %s"
TOOLS = """
    import asyncio, time
    from keylane import tool

    @tool(read_only=True)
    async def work(payload: dict, context: dict):
        began = time.monotonic()
        await asyncio.sleep(0.05)
        fields = payload["key"], payload["_kafka"]["partition"], payload["sent"], began
        with open("calls", "a") as log:
            print(payload["n"], context["run_id"], *fields, time.monotonic(), file=log)
"""


class Call(NamedTuple):
    run_id: str
    key: str
    source_partition: int
    sent: float
    began: float
    ended: float


class Probe:
    """Follows each event of the feed to its call and its verdict."""

    def __init__(self, system, feed):
        self._system, self._feed = system, feed
        self._calls = {}  # by the event's number
        self._judged = {}  # by run id: when its last verdict arrived, and in which partition
        self._read = {"calls": 0, "verdicts": 0}

    def watch(self, condition, what):
        def met():
            self._look()
            return condition()

        deadline = time.monotonic() + 120
        while not met():
            assert time.monotonic() < deadline, f"Waited too long for {what}"
            time.sleep(0.02)

    def catch_up(self):
        """Return when everything sent until a second from now has its verdict."""
        count = self._feed.sent + RATE

        def judged(n):
            return n in self._calls and self._calls[n].run_id in self._judged

        self.watch(lambda: all(map(judged, reversed(range(count)))), "events to be judged")

    def settle(self):
        """Wait until the backlog of an earlier pause is gone."""
        for _ in range(10):
            began = time.monotonic()
            self.catch_up()
            if time.monotonic() < began + 2:
                return
        print("The machine is not keeping up, so the figures are too high.", file=sys.stderr)

    def longest(self, role, since, partitions=None):
        """In seconds, of the events that were under way at `since` or came after it."""
        self.catch_up()
        delays = []
        for call in self._calls.values():
            judged, health_partition = self._judged.get(call.run_id, (0, None))
            start, end = (call.ended, judged) if role == "health" else (call.sent, call.began)
            own = {"router": call.source_partition, "health": health_partition}
            partition = own[role] if role in own else LANE_PARTITIONS[call.key]
            if end > since and (partitions is None or partition in partitions):
                delays.append(end - start)
        return round(max(delays), 2)

    def _look(self):
        with (self._system.directory / "calls").open() as log:
            log.seek(self._read["calls"])
            for line in log.read().split("\n")[:-1]:
                self._read["calls"] += len(line) + 1
                n, run_id, key, partition, *times = line.split()
                self._calls[int(n)] = Call(run_id, key, int(partition), *map(float, times))
        for message in self._system.messages("verdicts")[self._read["verdicts"] :]:
            self._read["verdicts"] += 1
            if (record := json.loads(message.value()))["verdict"] == "unverified":
                self._judged.setdefault(record["run_id"], (time.monotonic(), message.partition()))


def shares(system, role):
    """The partitions of each member of the role's group. The router's own topic is left out."""
    group, events = system.settings.topic(GROUPS[role]), system.settings.topic("events")
    members = system.admin.describe_consumer_groups([group])[group].result().members
    return {
        member.member_id: {
            each.partition for each in member.assignment.topic_partitions if each.topic != events
        }
        for member in members
    }


def add(system, probe, role):
    """A second process for the role, and the longest pause of the partitions that stayed."""
    probe.settle()
    [first], since = shares(system, role), time.monotonic()
    node = system.start(role, wait=False)

    def shared():
        now = shares(system, role)
        return len(now) == 2 and all(now.values()) and node.get("/readyz")[0] == 200

    probe.watch(shared, f"the {role} partitions to be shared")
    return node, probe.longest(role, since, shares(system, role)[first])


def remove(probe, role, node, end):
    probe.settle()
    since = time.monotonic()
    end()
    probe.watch(lambda: not node.running, "the process to end")
    return probe.longest(role, since)


def kill(system, role, node):
    """A worker is killed while it has runs, or no lease would have to run out."""
    with connect(system.settings) as db:
        node.freeze()
        while role == "worker" and not db.execute(HAS_RUNS, [f"%:{node.pid}"]).fetchone():
            node.thaw()
            time.sleep(0.02)
            node.freeze()
    node.process.kill()


def measure(roles):
    with fresh_system({"KEYLANE_PARTITIONS": PARTITIONS}) as (system, _):
        system.write({"tools/jobs.py": TOOLS, "calls": ""})
        topic = add_agent(system, AGENT, slots=KEYS, type="tool", tool_name="jobs.work")
        nodes = {role: system.start(role, wait=False) for role in GROUPS}
        for node in nodes.values():
            node.wait_ready()
        wait_until(lambda: all(shares(system, role) for role in GROUPS))

        def event(n):
            return topic, {"key": f"k{n % KEYS}", "n": n, "sent": time.monotonic()}

        report = {"undisturbed_s": {}, "added_stayers_s": {}, "stop_s": {}, "kill_s": {}}
        with Feed(system, RATE, event) as feed:
            probe = Probe(system, feed)
            for role in roles:
                probe.settle()
                report["undisturbed_s"][role] = probe.longest(role, time.monotonic())
                first = nodes[role]
                second, pause = add(system, probe, role)
                report["stop_s"][role] = remove(probe, role, first, first.process.terminate)
                _, again = add(system, probe, role)
                report["kill_s"][role] = remove(
                    probe, role, second, partial(kill, system, role, second)
                )
                report["added_stayers_s"][role] = max(pause, again)
    return {"benchmark": "failover", **report}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", choices=GROUPS, action="append", help="all by default")
    print(json.dumps(measure(parser.parse_args().role or GROUPS)))
