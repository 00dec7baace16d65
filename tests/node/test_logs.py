"""An event is one line, whatever a user's text holds."""

import json
import os
import pty
import subprocess
import sys

TEXT = "a\nforged line \x1b[2J"
PROGRAM = f"""
import logging, structlog
from keylane.logs import configure_logs
configure_logs()
structlog.get_logger().info("ours", key={TEXT!r})
logging.getLogger("library").warning({TEXT!r})
try:
    raise ValueError({TEXT!r})
except ValueError:
    structlog.get_logger().exception("failed")
"""


def test_without_a_terminal_each_event_is_a_json_line():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)

    ours, library, failed = map(json.loads, done.stderr.splitlines())
    assert (ours["event"], ours["level"], ours["key"]) == ("ours", "info", TEXT)
    assert (library["event"], library["logger"]) == (TEXT, "library")
    assert f"ValueError: {TEXT}" in failed["exception"]
    assert done.stdout == b""


def test_on_a_terminal_users_text_cannot_clear_it_or_forge_a_line():
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", PROGRAM], stderr=terminal, check=True)
    os.write(terminal, b"the end\n")
    shown = b""
    while b"the end" not in shown:
        shown += os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)

    assert shown.count(b"forged line") == 3
    assert b"\nforged" not in shown
    assert b"\x1b[2J" not in shown
