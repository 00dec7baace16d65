"""The faults that take a store's contents, each with the operator's `keylane recover`."""

import json
import threading
import time
from contextlib import ExitStack, contextmanager

from support.backups import delete_topics, dump, restore
from support.waiting import wait_until

LOSABLE = ("lanes", "positions", "commands")
RECOVERY_SECONDS = 300
READY_SECONDS = 5
BACKLOG_SECONDS = 60  # for which a command may wait in its topic while the schedulers are away
# Events still arrive meanwhile, but most of the load and of the other faults meet working nodes.
SLOW = 0.03


class Losses:
    def __init__(self, system, members, records, pace, *, postgres, readers, log):
        """The locks `postgres` and `readers` keep the server up, and the harness out of it."""
        self._system, self._members, self._records, self._pace = system, members, records, pace
        self._postgres, self._readers, self._log = postgres, readers, log
        self._in_turn = threading.Lock()
        self.recoveries = {}

    def restore(self, seconds):
        """Dump PostgreSQL under load, and that much later kill every node and put the dump back."""
        with self.whole_fleet() as running:
            dumped = time.time()
            backup = dump(self._system, self._system.folder / "dump")
            with self._pace.at(1):
                time.sleep(seconds)
                for member in running:
                    member.kill()
            self._records.restores.append(time.monotonic_ns())
            with self._readers:
                together = self._records.together
                together.forgotten.append((dumped, time.time()))
                restore(self._system, backup)
                stale = self._recover("restore").get("stale_states", ())
                together.missed_runs = {each["key"]: each["missed_runs"] for each in stale}

    def delete_topic(self, name):
        """Under running nodes, each of which must then refuse, and name it."""
        with self.whole_fleet() as running:
            began = time.time()
            with self._pace.at(1):
                time.sleep(0.5)
            with self._records.outage(None, gentle=True):
                delete_topics(self._system, name)
                self._records.deleted.append(name)
                for member in running:
                    member.await_refusal(self._system.settings.topic(name))
            self._recover(name)
            if name == "commands":
                self._records.together.commands_lost.append((began - BACKLOG_SECONDS, time.time()))

    @contextmanager
    def whole_fleet(self):
        """Once the other faults have let go of it. Afterwards its nodes are started again."""
        with self._in_turn, self._pace.at(SLOW), ExitStack() as stack:
            for lock in [*(member.lock for member in self._members), self._postgres]:
                stack.enter_context(lock)
            running = [member for member in self._members if member.node]
            for member in running:
                member.await_start(READY_SECONDS)
            yield running
            for member in running:
                member.start()
            for member in running:
                member.await_start(0)

    def _recover(self, loss):
        """Kafka's faults go on, and may cut it off."""

        def recovered():
            options = {"directory": self._members[0].directory, "timeout": RECOVERY_SECONDS}
            done = self._system.cli("recover", "--json", **options)
            self._log(f"recover: {done.stdout}{done.stderr}")
            assert "Traceback" not in done.stderr, done.stderr
            return done.returncode == 0 and json.loads(done.stdout)

        self._records.recoveries.append(time.monotonic_ns())
        report = wait_until(recovered, "a recovery", timeout=RECOVERY_SECONDS)
        self.recoveries[loss] = {k: v for k, v in report.items() if k.startswith("runs_")}
        return report
