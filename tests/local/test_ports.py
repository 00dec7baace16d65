"""Ports that are chosen some seconds before their servers listen."""

import socket
import subprocess
import sys

from keylane.local.ports import LOOPBACK, free_port

CHOOSE = """
import sys
from keylane.local import ports
ports._PORTS = [int(each) for each in sys.argv[1:]]
print(ports.free_port())
"""


def test_another_process_does_not_choose_a_port_that_was_just_given_out():
    given = [free_port() for _ in range(50)]
    other = next(port for port in range(9999, 9000, -1) if is_unused(port))
    chosen = subprocess.check_output([sys.executable, "-c", CHOOSE, *map(str, [*given, other])])
    assert int(chosen) == other


def test_a_server_can_listen_on_it_and_have_it_again():
    port = free_port()
    with socket.create_server((LOOPBACK, port)):
        assert free_port(port) != port
    assert free_port(port) == port


def is_unused(port):
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
