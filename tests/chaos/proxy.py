"""A TCP proxy on loopback whose connections can be cut and delayed."""

import asyncio
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import cache

import uvloop

from keylane.local.ports import LOOPBACK, free_port

# A cut begins by losing answers only, so that clients cannot know what became of their requests.
ANSWERS_LOST_SECONDS = 0.15


@cache
def _loop():
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="proxies", daemon=True).start()
    return loop


def _wait_for(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.port = free_port()
        self.delay = 0.0
        self.refusing = self.losing_answers = False
        self.ends = set()

    def __enter__(self):
        async def listen():
            return await _loop().create_server(lambda: _ClientEnd(self), LOOPBACK, self.port)

        self._server = _wait_for(listen())
        return self

    def __exit__(self, *_):
        _loop().call_soon_threadsafe(self._server.close)
        _wait_for(self._reset())

    @contextmanager
    def delayed(self, seconds):
        """Everything takes this much longer, each way."""
        self.delay = seconds
        try:
            yield
        finally:
            self.delay = 0.0

    @contextmanager
    def cut(self):
        self.losing_answers = True
        time.sleep(ANSWERS_LOST_SECONDS)
        self.refusing = True
        _wait_for(self._reset())
        self.losing_answers = False
        try:
            yield
        finally:
            self.refusing = False

    async def _reset(self):
        for end in list(self.ends):
            end.transport.abort()


class _End(asyncio.Protocol):
    """Passes what it receives, and its own closing, to its peer, in order."""

    def __init__(self, proxy, peer=None):
        self.proxy, self.peer = proxy, peer
        self._held = deque()  # (when it is due, bytes or None for the close)

    def connection_made(self, transport):
        self.transport = transport
        self.proxy.ends.add(self)

    def connection_lost(self, _):
        self.proxy.ends.discard(self)
        self._forward(None)

    def _forward(self, data):
        self._held.append((time.monotonic() + self.proxy.delay, data))
        if len(self._held) == 1:
            self.release()

    def release(self):
        while self._held and self.peer:
            due, data = self._held[0]
            if (early := due - time.monotonic()) > 0:
                _loop().call_later(max(early, 0.001), self.release)
                return
            self._held.popleft()
            if data is None:
                self.peer.transport.close()
            elif not self.peer.transport.is_closing():
                self.peer.transport.write(data)


class _ServerEnd(_End):
    def data_received(self, data):
        if not self.proxy.losing_answers:
            self._forward(data)


class _ClientEnd(_End):
    def connection_made(self, transport):
        super().connection_made(transport)
        if self.proxy.refusing:
            transport.abort()
        else:
            self._connecting = _loop().create_task(self._connect())

    def data_received(self, data):
        self._forward(data)

    async def _connect(self):
        try:
            _, self.peer = await _loop().create_connection(
                lambda: _ServerEnd(self.proxy, self), LOOPBACK, self.proxy.target_port
            )
        except OSError:
            self.transport.abort()
        self.release()
