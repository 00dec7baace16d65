"""An HTTP server on loopback that a test can take away and bring back."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import SHUT_RDWR

from keylane.local.ports import LOOPBACK, free_port


class Handler(BaseHTTPRequestHandler):
    """`self.server.owner` is the `LoopbackServer`."""

    disable_nagle_algorithm = True

    def handle(self):
        connections = self.server.owner._connections
        connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        connections.discard(self.connection)

    def send(self, status, data, content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class LoopbackServer:
    """It keeps its port through `stop` and `start`."""

    def __init__(self, handler, tls=None):
        self._handler, self._tls, self._port = handler, tls, free_port()
        self._server = None
        self._connections = set()
        self.url = f"http{'s' if tls else ''}://{LOOPBACK}:{self._port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server = server = ThreadingHTTPServer((LOOPBACK, self._port), self._handler)
        server.owner = self
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            for connection in list(self._connections):
                with suppress(OSError):
                    connection.shutdown(SHUT_RDWR)
            server.server_close()
