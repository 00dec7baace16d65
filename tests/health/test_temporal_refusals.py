"""Temporal's development server checks no key, so a script answers as one that does."""

import socketserver
import ssl
import struct
import threading
from contextlib import contextmanager, suppress

import pytest
import trustme

from keylane.errors import UsageError
from keylane.health.temporal.adapter import TemporalAdapter
from keylane.local.ports import LOOPBACK
from keylane.settings import settings_from

HEADERS, SETTINGS = 1, 4  # kinds of HTTP/2 frame
PREFACE_BYTES = 24
UNAUTHENTICATED, PERMISSION_DENIED = 16, 7


def frame(kind, flags, stream, body=b""):
    return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body


def refusal(stream, status):
    fields = {
        ":status": "200",
        "content-type": "application/grpc",
        "grpc-status": str(status),
        "grpc-message": "Request unauthorized.",
    }
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
    return frame(HEADERS, 5, stream, block.encode())  # the flags end the headers and the stream


@contextmanager
def refusing_server(authority, status):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2"])
    authority.issue_cert(LOOPBACK).configure_cert(context)

    def answer(connection, *_):
        with suppress(OSError), context.wrap_socket(connection, server_side=True) as secure:
            received = secure.makefile("rb")
            received.read(PREFACE_BYTES)
            secure.sendall(frame(SETTINGS, 0, 0) + frame(SETTINGS, 1, 0))
            while head := received.read(9):
                received.read(int.from_bytes(head[:3]))
                if head[3] == HEADERS:
                    secure.sendall(refusal(int.from_bytes(head[5:]), status))

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), answer) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"{LOOPBACK}:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "trusted", "cause"),
    [
        (UNAUTHENTICATED, True, "Request unauthorized"),
        (PERMISSION_DENIED, True, "Request unauthorized"),
        (UNAUTHENTICATED, False, "InvalidCertificate"),
    ],
)
def test_a_wrong_key_or_certificate_ends_the_adapter(system, tmp_path, status, trusted, cause):
    authority = trustme.CA()
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.crt")
    give_up = threading.Event()
    patience = threading.Timer(20, give_up.set)
    patience.start()
    with refusing_server(authority, status) as address:
        variables = {
            "KEYLANE_TEMPORAL_ADDRESS": address,
            "KEYLANE_TEMPORAL_API_KEY": "hush",
            "KEYLANE_TEMPORAL_TLS_CA": str(tmp_path / "ca.crt"),
        }
        adapter = TemporalAdapter(settings_from(system.env | variables, tmp_path))
        with pytest.raises(UsageError, match=f"{cause}.*KEYLANE_TEMPORAL_") as refused:
            adapter.run(give_up)
    patience.cancel()
    assert "hush" not in str(refused.value)
