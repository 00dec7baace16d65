"""Free ports on loopback."""

import random
import socket

LOOPBACK = "127.0.0.1"

# Below the range that the system gives to outgoing connections, one of which could otherwise
# take a port before its service listens, or while it restarts.
_PORTS = range(10_000, 32_000)
_random = random.SystemRandom()
_given: set[int] = set()


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def free_port(preferred: int | None = None) -> int:
    port = preferred
    while port is None or not is_free(port):
        port = _random.choice([each for each in _PORTS if each not in _given])
    _given.add(port)
    return port
