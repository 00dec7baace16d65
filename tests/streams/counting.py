"""A small stage for the loop's tests. Run as a script, it is a node with only that stage."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec

from keylane.errors import KeylaneError
from keylane.settings import load_settings
from keylane.streams.loop import Loop
from keylane.streams.stage import Stage


class Count(msgspec.Struct):
    seen: int = 0


class Counting:
    """Writes each record's number with how many its key has had, so a repeat or a gap shows."""

    def __init__(self, settings):
        self._results = settings.topic("results")

    def handle(self, messages, table, out, now):
        for message in messages:
            key, order = message.key().decode(), msgspec.json.decode(message.value())
            if "n" not in order:
                out.dead_letter(message, "no n", [("keylane-agent", b"counter")])
                continue
            row = table.get(key) or Count()
            row.seen += 1
            table.put(key, row, order.get("due"))
            self._write(out, key, n=order["n"], seen=row.seen, owned=out.owns(message.key()))

    def wake(self, keys, table, out, now):
        for key in keys:
            self._write(out, key, woken=now, seen=table.get(key).seen)
            table.delete(key)

    def _write(self, out, key, **fields):
        value = msgspec.json.encode({"key": key, "pid": os.getpid(), **fields})
        out.send(self._results, key.encode(), value)


def counting_stage(settings, handler=None, **options):
    handler = handler or Counting(settings)
    topics = settings.topic("commands"), settings.topic("lanes")
    return Loop(settings, "counter", Stage(settings, *topics, Count, handler, **options))


@contextmanager
def running(service):
    """Run a service on a thread. The future holds its failure."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(service.run, stop)
        try:
            yield outcome
        finally:
            stop.set()


def send(system, numbers, keys=100):
    system.produce("commands", [{"n": n} for n in numbers], key=lambda v: str(v["n"] % keys))


def assert_counted_once(results, total, keys=100):
    assert sorted(result["n"] for result in results) == list(range(total))
    assert all(result["seen"] == result["n"] // keys + 1 for result in results)


def main():
    stage = counting_stage(load_settings(Path(sys.argv[1])), memory_limit=20_000)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        stage.run(stop)
    except KeylaneError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
