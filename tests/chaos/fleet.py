"""Keylane's nodes, under a supervisor that notes how and when each process ended."""

import json
import threading
import time
from contextlib import ExitStack, contextmanager

from chaos.proxy import Proxy
from chaos.records import PIDS, Freeze
from support.waiting import wait_until

# The first is all there is before scaling out and after scaling in.
ROLES = (
    ("router", "scheduler", "worker", "health", "api"),
    ("worker",),
    ("router", "scheduler", "api"),
    ("scheduler", "worker", "health"),
)
LOST = "the worker's process was lost"
OUTLIVING_SECONDS = 10  # after which a process that has outlived its node is a fault

_starting = threading.Lock()  # nodes are numbered as they start


class Member:
    """A place in the fleet. Hold `lock` to act on its process."""

    def __init__(self, system, place, postgres, records):
        self.place = place
        self.lock = threading.Lock()
        self.proxy = Proxy(postgres.port)
        self.directory = system.directory
        self.node = None
        self._system, self._roles, self._records = system, ROLES[place], records
        self._database = postgres.url.replace(f":{postgres.port}/", f":{self.proxy.port}/")
        self._started = False

    def start(self):
        system = self._system
        with _starting:
            self._name = f"node-{len(system.nodes) + 1}"
            env = {
                "KEYLANE_DATABASE_URL": self._database,
                "CHAOS_NODE": f"{self.place} {self._name}",
            }
            self.node = system.start(*self._roles, directory=self.directory, env=env, wait=False)
        self._started = False

    def processes(self):
        """Those of its node's that run the project's code and still live, by pid."""
        known, exits = self._records.processes.copy(), self._records.exits
        return {pid: p for pid, p in known.items() if p.node == self._name and pid not in exits}

    def outage(self, *, gentle=False):
        return self._records.outage(self.place, gentle=gentle)

    def await_start(self, ready_within):
        """Return once its roles run. Other faults may keep it from being ready. Says if it is."""
        wait_until(self.supervise, "a node to start", timeout=120)
        deadline = time.monotonic() + ready_within
        while not (ready := self.node.get("/readyz")[0] == 200) and time.monotonic() < deadline:
            time.sleep(0.2)
        return ready

    def supervise(self):
        """Start the process again if it has ended. Says whether its roles have started."""
        node = self.node
        if node and not node.running:
            last_line = node.log.rstrip().rpartition("\n")[2]
            self._records.node_exits.append(f"{node.log_path.name} ended by itself: {last_line}")
            self.kill()
            self.start()
        elif node and not self._started:
            status, text = node.get("/readyz")
            self._started = bool(status) and "starting" not in text and "stopping" not in text
        return self._started

    def kill(self):
        with self.outage():
            for process in self.processes().values():
                process.killed = True
            self.node.kill()
            self._ended()

    def stop(self):
        with self.outage(gentle=True):
            self.node.stop()
            self._ended()

    def await_refusal(self, topic):
        node = self.node
        wait_until(lambda: not node.running, f"{node.log_path.name} to refuse", timeout=120)
        last_line = node.log.rstrip().rpartition("\n")[2]
        if node.process.returncode != 1 or topic not in last_line:
            self._records.crashes.append(f"{node.log_path.name} did not name {topic}: {last_line}")
        self._ended()

    def _ended(self):
        node, self.node = self.node, None
        node.kill()
        deadline = time.monotonic() + OUTLIVING_SECONDS
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.01)
        if left:
            self._records.crashes.append(f"{node.log_path.name} was outlived by {left}")
        own = self._records.processes.copy().items()
        own = {pid % PIDS: process for pid, process in own if process.node == self._name}
        for pid in (json.loads(line)["pid"] for line in node.log.splitlines() if LOST in line):
            if process := own.get(pid):
                process.reported_lost = True
            else:
                self._records.crashes.append(f"{node.log_path.name} lost its worker {pid}")
        if node.own_tracebacks:
            self._records.crashes.append(f"{node.log_path.name} has a traceback")

    @contextmanager
    def frozen(self):
        now = time.monotonic_ns()
        freezes = [Freeze(pid, now) for pid in self.processes()]
        self._records.freezes += freezes
        with self.outage():
            self.node.freeze()
            try:
                yield
            finally:
                for freeze in freezes:
                    freeze.thawed = time.monotonic_ns()
                self.node.thaw()


@contextmanager
def fleet(system, postgres, records):
    members = [Member(system, place, postgres, records) for place in range(len(ROLES))]
    with ExitStack() as stack:
        for member in members:
            stack.enter_context(member.proxy)
        yield members


def supervise(members):
    for member in members:
        if member.lock.acquire(blocking=False):
            try:
                member.supervise()
            finally:
                member.lock.release()
