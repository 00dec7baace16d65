"""Follows the processes that load the project: whose each is, and when and how it ends."""

import os
import select
import threading
import time
from contextlib import contextmanager

from chaos.agents import ORIGINALS
from chaos.records import PIDS, Handed, Process, Strike

POLL_MILLISECONDS = 10


@contextmanager
def watching(path, records):
    """`path` is the file to which the project's `destination.note` appends."""
    path.touch()
    stop = threading.Event()
    with path.open() as file:
        thread = threading.Thread(target=_Watch(file, records).run, args=[stop])
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class _Watch:
    """A process's end is the last moment at which it was known to live, noted once it is dead."""

    def __init__(self, file, records):
        self._file, self._records, self._rest = file, records, ""
        self._poll = select.poll()
        self._living = {}  # by descriptor: the pid, and when it last lived

    def run(self, stop):
        while not stop.is_set():
            now = time.monotonic_ns()
            dead = [descriptor for descriptor, _ in self._poll.poll(POLL_MILLISECONDS)]
            ends = [self._living.pop(descriptor) for descriptor in dead]
            self._living = {each: (pid, now) for each, (pid, _) in self._living.items()}
            self._read()  # their last words come before their ends
            self._records.exits.update(ends)
            for descriptor in dead:
                self._poll.unregister(descriptor)
                os.close(descriptor)
        self._read()
        for descriptor in self._living:
            os.close(descriptor)

    def _read(self):
        *lines, self._rest = (self._rest + self._file.read()).split("\n")
        for line in lines:
            what, pid, at, *more = line.split()
            getattr(self, f"_{what}")(int(pid), int(at), *more)

    def _start(self, pid, at, kind, parent, place, node):
        self._records.processes[pid] = Process(kind, int(parent), int(place), node)
        try:
            descriptor = os.pidfd_open(pid % PIDS)
        except ProcessLookupError:
            self._records.exits[pid] = at
        else:
            self._living[descriptor] = pid, at
            self._poll.register(descriptor, select.POLLIN)

    def _exit(self, pid, _):
        self._records.processes[pid].exited = True

    def _handed(self, _, at, run_id, agent, key, newest, *events):
        agent, events = ORIGINALS.get(agent, agent), tuple(map(int, events))
        self._records.handed.append(Handed(at, run_id, agent, key, events, int(newest)))

    def _strike(self, pid, at, agent, key, n):
        self._records.strikes.append(Strike(pid, at, agent, key, int(n)))
