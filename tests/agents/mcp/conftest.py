import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


class Bank:
    """The test's side of bank_server.py."""

    script = Path(__file__).with_name("bank_server.py")

    def __init__(self, world, port):
        self.world = world
        self.http = {"name": "bank", "url": f"http://127.0.0.1:{port}/mcp"}
        self.stdio = {
            "name": "bank",
            "command": ["python", str(self.script)],
            "env": {"WORLD": str(world)},
        }

    def noted(self, name):
        file = self.world / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def paid(self, account):
        return [entry["amount"] for entry in self.noted(f"{account}.paid")]

    def requests(self, case, method=None):
        return [each for each in self.noted(f"{case}.requests") if method in (None, each["method"])]


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    world = tmp_path_factory.mktemp("bank")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        process = subprocess.Popen(
            [sys.executable, Bank.script, str(listening.fileno())],
            pass_fds=[listening.fileno()],
            env=os.environ | {"WORLD": str(world)},
        )
        port = listening.getsockname()[1]
    yield Bank(world, port)
    process.kill()
    process.wait()
