"""Keylane's nodes, under a supervisor that notes how and when each process ended."""

import threading
import time
from contextlib import ExitStack, contextmanager

from chaos.proxy import Proxy
from chaos.records import Freeze
from support.waiting import wait_until

# The first is all there is before scaling out and after scaling in.
ROLES = (
    ("router", "scheduler", "worker", "health", "api"),
    ("worker",),
    ("router", "scheduler", "api"),
    ("scheduler", "worker", "health"),
)


class Member:
    """A place in the fleet. Hold `lock` to act on its process."""

    def __init__(self, system, roles, postgres, records):
        self.lock = threading.Lock()
        self.proxy = Proxy(postgres.port)
        self.directory = system.directory
        self.node = None
        self._system, self._roles, self._records = system, roles, records
        self._database = postgres.url.replace(f":{postgres.port}/", f":{self.proxy.port}/")
        self._started = False

    def start(self):
        env = {"KEYLANE_DATABASE_URL": self._database}
        self.node = self._system.start(*self._roles, directory=self.directory, env=env, wait=False)
        self._started = False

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
            self._records.crashes.append(f"{node.log_path.name} ended by itself: {last_line}")
            self.kill()
            self.start()
        elif node and not self._started:
            status, text = node.get("/readyz")
            self._started = bool(status) and "starting" not in text and "stopping" not in text
        return self._started

    def kill(self):
        self.node.process.kill()
        self._ended()

    def stop(self):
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
        self._records.exits[node.pid] = time.monotonic_ns()
        node.kill()
        if node.own_tracebacks:
            self._records.crashes.append(f"{node.log_path.name} has a traceback")

    @contextmanager
    def frozen(self):
        freeze = Freeze(self.node.pid, time.monotonic_ns())
        self._records.freezes.append(freeze)
        self.node.freeze()
        try:
            yield
        finally:
            freeze.thawed = time.monotonic_ns()
            self.node.thaw()


@contextmanager
def fleet(system, postgres, records):
    members = [Member(system, roles, postgres, records) for roles in ROLES]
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
