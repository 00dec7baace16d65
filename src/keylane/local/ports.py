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
    port = preferred if preferred is not None and is_free(preferred) else None
    while port is None:
        chosen = _random.choice([each for each in _PORTS if each not in _given])
        port = chosen if _reserve(chosen) else None
    _given.add(port)
    return port


def _reserve(port: int) -> bool:
    """Keep another process from choosing it in the seconds before its server listens.

    A connection that has just closed holds its port for about a minute, against a plain `bind`.
    Servers bind with SO_REUSEADDR, and get past that.
    """
    with socket.socket() as listener:
        try:
            listener.bind((LOOPBACK, port))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.listen()
        except OSError:
            return False
        with socket.create_connection((LOOPBACK, port)):
            listener.accept()[0].close()
    return True
