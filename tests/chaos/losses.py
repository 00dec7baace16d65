"""The faults that take a store's contents, each with the operator's `keylane recover`."""

import time
from contextlib import ExitStack, contextmanager

from support.backups import delete_topics, dump, restore
from support.waiting import wait_until

LOSABLE = ("lanes", "positions", "commands")
RECOVERY_SECONDS = 300


class Losses:
    def __init__(self, system, members, records, pace, *, postgres, readers, log):
        """The locks `postgres` and `readers` keep the server up, and the harness out of it."""
        self._system, self._members, self._records, self._pace = system, members, records, pace
        self._postgres, self._readers, self._log = postgres, readers, log

    def restore(self, seconds):
        """Dump PostgreSQL under load, and that much later kill every node and put the dump back."""
        with self._postgres:
            backup = dump(self._system, self._system.folder / "dump")
        self._pace.sleep_until(self._pace.now() + seconds)
        with self._standstill() as running:
            for member in running:
                member.kill()
            self._records.restores.append(time.monotonic_ns())
            with self._postgres, self._readers:
                restore(self._system, backup)
                self._recover()

    def delete_topic(self, name):
        """Under running nodes, each of which must then refuse, and name it."""
        with self._standstill() as running:
            delete_topics(self._system, name)
            for member in running:
                member.await_refusal(self._system.settings.topic(name))
            with self._postgres:
                self._recover()

    @contextmanager
    def _standstill(self):
        with ExitStack() as stack:
            for member in self._members:
                stack.enter_context(member.lock)
            stack.enter_context(self._pace.slowed())
            running = [member for member in self._members if member.node]
            yield running
            for member in running:
                member.start()
            for member in running:
                member.await_start(0)

    def _recover(self):
        """Kafka's faults go on, and may cut it off."""

        def recovered():
            options = {"directory": self._members[0].directory, "timeout": RECOVERY_SECONDS}
            done = self._system.cli("recover", "--json", **options)
            self._log(f"recover: {done.stdout}{done.stderr}")
            assert "Traceback" not in done.stderr, done.stderr
            return done.returncode == 0

        wait_until(recovered, "a recovery", timeout=RECOVERY_SECONDS)
