"""A child's side: it loads the project, hears its parent, and says why it failed."""

import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import structlog

from keylane.errors import KeylaneError
from keylane.logs import configure_logs
from keylane.processes.channel import FINISHED, Channel, Message
from keylane.processes.launch import DUMP, Launch
from keylane.scrubbing import remember

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
EXIT_SECONDS = 3

log = structlog.get_logger()


class Parent:
    def __init__(self) -> None:
        channel, dump = map(int, sys.argv[1:])
        del sys.argv[1:]
        for descriptor in (channel, dump):
            os.set_inheritable(descriptor, False)
        faulthandler.enable(dump)
        faulthandler.register(DUMP, dump, chain=True)
        self._channel = Channel(socket.socket(fileno=channel))
        self.send, self.send_now = self._channel.send, self._channel.send_now
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.receive = self._inbox.get
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: self._inbox.put(("signalled",)))
        os.register_at_fork(after_in_child=_default_signals)
        threading.Thread(target=self._listen, name="parent", daemon=True).start()
        self.launch: Launch = self.expect("launch")[1]
        sys.path[:] = self.launch.path
        configure_logs(self.launch.log_level)
        remember(os.environ)

    def expect(self, *names: str) -> Message:
        while (message := self.receive())[0] not in names:
            if message[0] == "signalled":
                sys.exit()
        return message

    def follow(self, heard: Callable[[Message], object]) -> None:
        """Pass on every further message, from another thread."""

        def relay() -> None:
            while True:
                with suppress(RuntimeError):  # the loop that it was for has closed
                    heard(self.receive())

        threading.Thread(target=relay, name="messages", daemon=True).start()

    def _listen(self) -> None:
        with suppress(EOFError):
            while True:
                for message in self._channel.receive(None) or ():
                    self._inbox.put(message)
        os._exit(1)

    def serve(self, work: Callable[["Parent"], None]) -> NoReturn:
        status = 1
        try:
            work(self)
            self.send(*FINISHED)
            status = 0
        except KeylaneError as error:
            self.send("failed", type(error).__name__, str(error), status := error.exit_status)
        except Exception:
            log.error("a fault in Keylane", exception=traceback.format_exc())
        finally:
            self._channel.flush(EXIT_SECONDS)
            # Python waits at exit for every thread, and one of a user's tools may never return.
            timer = threading.Timer(EXIT_SECONDS, os._exit, [status])
            timer.daemon = True
            timer.start()
        sys.exit(status)


def _default_signals() -> None:
    """Or `multiprocessing` could not end the processes that a tool has forked."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
