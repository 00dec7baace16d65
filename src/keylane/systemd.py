"""Feeds systemd's watchdog while the node is well."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

FEEDS_A_PERIOD = 4


class Watchdog:
    """A `Service`. It does nothing unless the unit has `WatchdogSec`."""

    name = "watchdog"
    ready = True

    def __init__(self, unwell: Callable[[], list[str]]) -> None:
        self._unwell = unwell

    def run(self, stop: threading.Event) -> None:
        address, period = os.environ.get("NOTIFY_SOCKET"), os.environ.get("WATCHDOG_USEC", "")
        if not (address and period.isdigit()):
            stop.wait()
            return
        address = f"\0{address[1:]}" if address.startswith("@") else address
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.setblocking(False)
            while not stop.is_set():
                if not self._unwell():
                    with suppress(OSError):
                        systemd.sendto(b"WATCHDOG=1", address)
                stop.wait(int(period) / 1e6 / FEEDS_A_PERIOD)
