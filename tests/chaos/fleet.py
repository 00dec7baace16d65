"""Keylane's nodes, under a supervisor that notes how and when each process ended."""

import threading
import time
from contextlib import ExitStack, contextmanager

from chaos.proxy import Proxy
from chaos.records import Freeze

# The first is all there is before scaling out and after scaling in.
ROLES = (
    ("router", "scheduler", "worker", "health", "api"),
    ("worker",),
    ("router", "scheduler", "api"),
    ("scheduler", "worker", "health"),
)
# A node that cannot reach a service as it starts says so and exits, for its supervisor to retry.
REFUSALS_TO_START = ("keylane: Cannot reach Kafka", "keylane: PostgreSQL is not available")


class Member:
    """A place in the fleet. Hold `lock` to act on its process."""

    def __init__(self, system, roles, postgres, records):
        self.lock = threading.Lock()
        self.proxy = Proxy(postgres.port)
        self.directory = system.directory
        self.node = None
        self._system, self._roles, self._records = system, roles, records
        self._database = postgres.url.replace(f":{postgres.port}/", f":{self.proxy.port}/")
        self._was_ready = False

    def start(self):
        env = {"KEYLANE_DATABASE_URL": self._database}
        self.node = self._system.start(*self._roles, directory=self.directory, env=env, wait=False)
        self._was_ready = False

    def await_start(self, seconds):
        """Says whether it has been ready. Other faults may keep it from that for longer."""
        deadline = time.monotonic() + seconds
        while not self.supervise() and time.monotonic() < deadline:
            time.sleep(0.1)
        return self._was_ready

    def supervise(self):
        node = self.node
        if node and not node.running:
            last_line = node.log.rstrip().rpartition("\n")[2]
            if self._was_ready or not any(refusal in node.log for refusal in REFUSALS_TO_START):
                self._records.crashes.append(f"{node.log_path.name} ended by itself: {last_line}")
            self.kill()
            self.start()
        elif node and not self._was_ready:
            self._was_ready = node.get("/readyz")[0] == 200
        return self._was_ready

    def kill(self):
        self.node.process.kill()
        self._ended()

    def stop(self):
        self.node.stop()
        self._ended()

    def _ended(self):
        node, self.node = self.node, None
        self._records.exits[node.pid] = time.monotonic_ns()
        node.kill()
        if "Traceback" in node.log:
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
