"""The proxy through which all of a run's pages connect, and which refuses private addresses.

Playwright's routing does not see redirects, and a check before the request could not stop a name
from resolving differently a moment later. Over SOCKS 5, Chromium hands over the name of every
connection, whatever asked for it. The proxy resolves it once and connects to what it has checked.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Iterable
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

CONNECT_SECONDS = 5  # for each of a host's addresses
FAILURES_KEPT = 5

_NO_AUTHENTICATION = b"\x05\x00"
_CONNECT_BY_NAME = b"\x05\x01\x00\x03"  # Chromium sends an IP address as a name too
_GRANTED = b"\x05\x00\x00\x01" + bytes(6)
_DENIED = b"\x05\x02\x00\x01" + bytes(6)

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")  # how a network without IPv4 reaches it
# `is_global` passes these in some or all versions of Python.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's platform services
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "224.0.0.0/4",  # multicast
        "2001::/23",  # protocol assignments, Teredo among them
        "2002::/16",  # 6to4, which can wrap any IPv4 address
        "3fff::/20",  # documentation
    )
]

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _NotConnected(Exception):
    """Its text is for the model, so it names the host and never what that resolves to."""


class EgressProxy:
    def __init__(self, allow_hosts: Iterable[str]) -> None:
        self._allowed = set(map(canonical, allow_hosts))
        self._connections: set[asyncio.Task[None]] = set()
        self._failures: deque[str] = deque(maxlen=FAILURES_KEPT)
        self._server: asyncio.Server | None = None

    async def start(self) -> str:
        """Listen on loopback, and give the proxy's URL."""
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        return f"socks5://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._connections:
            connection.cancel()

    def take_failures(self) -> list[str]:
        """Why the latest connections were not made. Chromium reports them all as one error."""
        failures = list(self._failures)
        self._failures.clear()
        return failures

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            host, port = await _destination(reader, writer)
            try:
                far_reader, far_writer = await self._connect(host, port)
            except _NotConnected as failure:
                if str(failure) not in self._failures:
                    self._failures.append(str(failure))
                writer.write(_DENIED)
                return
            with closing(far_writer):
                writer.write(_GRANTED)
                await asyncio.gather(_relay(reader, far_writer), _relay(far_reader, writer))

    async def _connect(self, host: str, port: int) -> Streams:
        try:
            addresses = await resolve(host)
        except (OSError, ValueError):
            raise _NotConnected(f"{host} was not found") from None
        if canonical(host) not in self._allowed and not all(map(is_public, addresses)):
            raise _NotConnected(
                f"{host} is not a public address, nor in the agent's browser.allow_hosts"
            )
        for address in addresses:
            with suppress(OSError):
                async with asyncio.timeout(CONNECT_SECONDS):
                    return await asyncio.open_connection(address, port)
        raise _NotConnected(f"{host} does not answer on port {port}")


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


async def _destination(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> tuple[str, int]:
    _, methods = await reader.readexactly(2)
    await reader.readexactly(methods)
    writer.write(_NO_AUTHENTICATION)
    if await reader.readexactly(4) != _CONNECT_BY_NAME:
        raise EOFError
    [length] = await reader.readexactly(1)
    host = (await reader.readexactly(length)).decode(errors="replace")
    return host, int.from_bytes(await reader.readexactly(2))


async def _relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while (data := await source.read(65536)) and not sink.is_closing():
            sink.write(data)
            await sink.drain()


def is_public(text: str) -> bool:
    """Whether an IP address is on the internet, rather than this machine or a network beside it."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def canonical(host: str) -> str:
    """One spelling for a host, so that `allow_hosts` matches what the browser asks for."""
    try:
        return str(ip_address(host))
    except ValueError:
        labels = host.lower().removesuffix(".").split(".")
        return ".".join(
            label if label.isascii() else f"xn--{label.encode('punycode').decode()}"
            for label in labels
        )
