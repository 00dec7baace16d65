"""Messages between a parent and its child. Each is a name and its arguments."""

import pickle
import queue
import selectors
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

Message = tuple[Any, ...]
FINISHED = ("finished",)  # a child's last message, if it ends of its own accord
_LENGTH = struct.Struct("!Q")
_CHUNK = 2**18


class Channel:
    """Neither `send` nor `receive` waits for the other end, which may freeze in mid-message."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._received = bytearray()
        self._selector = selectors.PollSelector()
        self._selector.register(end, selectors.EVENT_READ)
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writing = threading.Lock()
        self._sender = threading.Thread(target=self._keep_sending, name="channel", daemon=True)
        self._sender.start()

    def send(self, *message: Any) -> None:
        """From any thread, or a signal's handler."""
        self._outgoing.put(pickle.dumps(message))

    def send_now(self, *message: Any) -> None:
        """It waits, so that the message outlives a crash. It may overtake those of `send`."""
        self._write(pickle.dumps(message))

    def _keep_sending(self) -> None:
        while data := self._outgoing.get():
            self._write(data)

    def _write(self, data: bytes) -> None:
        with self._writing, suppress(OSError):  # `receive` tells of the other's end
            self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, timeout: float | None) -> list[Message] | None:
        """The messages that are whole by now, or None if nothing came. Raises `EOFError`."""
        if not self._selector.select(timeout):
            return None
        try:
            chunk = self._socket.recv(_CHUNK)
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise EOFError
        received, messages = self._received, []
        received += chunk
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(pickle.loads(received[_LENGTH.size : end]))
            del received[:end]
        return messages

    def flush(self, timeout: float) -> None:
        """Send what is waiting, and nothing after it."""
        self._outgoing.put(b"")
        self._sender.join(timeout)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.flush(1)
        self._socket.close()
