"""A proxy for PostgreSQL that holds back each answer while a test looks at the stalled client."""

import socket
import threading
from contextlib import suppress

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from keylane.local.ports import LOOPBACK


class StallingProxy:
    """`stalled` is given the port by which the server knows the connection."""

    def __init__(self, url, stalled):
        self.stalled = stalled
        address = conninfo_to_dict(url)
        self._server = address["host"], int(address["port"])
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = make_conninfo(url, host=LOOPBACK, port=self._listener.getsockname()[1])

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(self._server) as server:
            port = server.getsockname()[1]
            asking = threading.Thread(target=_copy, args=[client, server], daemon=True)
            asking.start()
            _copy(server, client, lambda: self.stalled(port))
            asking.join()


def _copy(source, sink, before=lambda: None):
    try:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                before()
                sink.sendall(data)
    finally:
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
