"""A seed's schedule of faults, and how each is made. They overlap unless they share a target."""

import os
import random
import re
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

from chaos.agents import LEASE_SECONDS
from chaos.cluster import BROKERS
from chaos.fleet import ROLES
from chaos.losses import LOSABLE

READY_SECONDS = 2  # how long a fault waits for a node that has started to be at work
CALL_SECONDS = 4  # and for a worker to make a call
NODES = range(len(ROLES))
WHOLE_CLUSTER = None
UNDECLARED_CALL = re.compile(r"^begin (\d+) .* undeclared 0$", re.MULTILINE)
NODE_FAULTS = ("kill_node", "freeze_node", "restore", "delete_topic", "deploy", "rename")


class Fault(NamedTuple):
    at: float  # seconds after the load began
    kind: str
    target: int | None = None
    seconds: float = 0
    delay: float = 0


def schedule(seed, seconds, *, brief=False):
    """For a load of that many seconds. A brief schedule has each kind of fault once."""
    chance = random.Random(f"faults {seed}")
    brokers = list(range(BROKERS))
    with_database = [n for n in NODES if {"worker", "api"} & set(ROLES[n])]
    kinds = {  # the targets, and the shortest and the longest time
        "kill_node": (NODES, 0, 1),
        "freeze_node": (NODES, LEASE_SECONDS * 0.6, LEASE_SECONDS * 2),
        "kill_broker": ([chance.choice(brokers)], 0.5, 3),
        "restart_postgres": ([None], 0, LEASE_SECONDS * 1.5),
        "kill_postgres": ([None], 0, 1),
        "cut_kafka": ([*chance.sample(brokers, 2), WHOLE_CLUSTER], 0.1, LEASE_SECONDS * 1.2),
        "delay_kafka": (brokers, 1, 3),
        "cut_postgres": (with_database, 0.1, LEASE_SECONDS * 2),
        "delay_postgres": (with_database[:3], 1, 3),
    }
    faults = [Fault(0, "scale_out"), Fault(seconds * chance.uniform(0.15, 0.35), "deploy")]
    for kind, (targets, shortest, longest) in kinds.items():
        for target in [chance.choice(targets)] if brief else targets:
            at, lasts = seconds * chance.uniform(0.1, 0.75), chance.uniform(shortest, longest)
            delay = chance.uniform(0.02, 0.15) if kind.startswith("delay") else 0
            faults.append(Fault(round(at, 2), kind, target, round(lasts, 2), round(delay, 3)))
    faults += [
        Fault(seconds * chance.uniform(0.1, 0.6), "restore", None, chance.uniform(0.5, 2)),
        Fault(seconds * chance.uniform(0.1, 0.75), "delete_topic", seed % len(LOSABLE)),
        Fault(seconds * chance.uniform(0.4, 0.55), "rename", seed % 2),  # 1: rolling
    ]
    return [*sorted(faults, key=lambda fault: fault.at), Fault(seconds * 0.9, "scale_in")]


class Injector:
    def __init__(self, cluster, members, next_version, destination, records, log, pace):
        self.made, self._records = Counter(), records
        self._cluster, self._members = cluster, members
        self._next_version, self._log = next_version, log
        self._destination, self._pace = destination, pace
        self.locks = defaultdict(threading.Lock)  # by server or proxy
        self._node_faults = []

    def begin(self, pool, faults, losses, rename):
        """Gives a future for each fault. The pool needs a thread for each."""
        self._losses, self._renaming, futures = losses, rename, []
        for fault in faults:
            futures.append(pool.submit(self._make, fault))
            if fault.kind in NODE_FAULTS:
                self._node_faults.append(futures[-1])
        return futures

    def _make(self, fault):
        self._pace.sleep_until(fault.at)
        self._log(f"due {fault}")
        getattr(self, f"_{fault.kind}")(fault)
        self._log(f"over {fault}")
        self.made[fault.kind] += 1

    def _scale_out(self, _):
        for member in self._members[1:]:
            with member.lock:
                member.start()

    def _scale_in(self, _):
        for future in self._node_faults:
            future.result()
        for member in reversed(self._members[1:]):
            with member.lock:
                member.stop()

    def _deploy(self, _):
        for member in self._members:
            with member.lock:
                member.stop()
                if member.directory != self._renaming.directory:  # which is later still
                    member.directory = self._next_version
                member.start()
                member.await_start(0)

    def _rename(self, fault):
        self._renaming.make(rolling=bool(fault.target))

    def _restore(self, fault):
        self._losses.restore(fault.seconds)

    def _delete_topic(self, fault):
        self._losses.delete_topic(LOSABLE[fault.target])

    def _await_work(self, member, fault):
        """A worker is struck as it begins an undeclared call, if one comes soon enough."""
        if "worker" not in ROLES[fault.target]:
            member.await_start(READY_SECONDS)
            return
        member.await_start(0)
        deadline = time.monotonic() + CALL_SECONDS
        with self._destination.open() as record:
            record.seek(0, os.SEEK_END)
            while time.monotonic() < deadline:
                if member.processes().keys() & map(int, UNDECLARED_CALL.findall(record.read())):
                    return
                time.sleep(0.002)

    def _kill_node(self, fault):
        member = self._members[fault.target]
        with member.lock:
            self._await_work(member, fault)
            self._log(f"killing {member.node.log_path.name}, pid {member.node.pid}")
            member.kill()
            time.sleep(fault.seconds)
            member.start()

    def _freeze_node(self, fault):
        member = self._members[fault.target]
        with member.lock:
            self._await_work(member, fault)
            self._log(f"freezing {member.node.log_path.name}, pid {member.node.pid}")
            with member.frozen():
                time.sleep(fault.seconds)

    def _kill_broker(self, fault):
        broker = self._cluster.brokers[fault.target]
        self._restart(broker, broker.kill, fault.seconds)

    def _restart_postgres(self, fault):
        self._restart(self._cluster.postgres, self._cluster.postgres.stop, fault.seconds)

    def _kill_postgres(self, fault):
        self._restart(self._cluster.postgres, self._cluster.postgres.kill, fault.seconds)

    def _restart(self, server, end, seconds):
        outage = self._records.outage(None) if server is self._cluster.postgres else nullcontext()
        with self.locks[server], outage:
            end()
            time.sleep(seconds)
            server.start()

    def _cut_kafka(self, fault):
        proxies = self._cluster.proxies
        self._disturb(proxies if fault.target is WHOLE_CLUSTER else [proxies[fault.target]], fault)

    def _cut_postgres(self, fault):
        member = self._members[fault.target]
        self._disturb([member.proxy], fault, None if fault.delay else member.outage())

    _delay_kafka, _delay_postgres = _cut_kafka, _cut_postgres

    def _disturb(self, proxies, fault, outage=None):
        with ExitStack() as stack:
            for proxy in proxies:
                stack.enter_context(self.locks[proxy])
            stack.enter_context(outage or nullcontext())
            for proxy in proxies:
                stack.enter_context(proxy.delayed(fault.delay) if fault.delay else proxy.cut())
            time.sleep(fault.seconds)
