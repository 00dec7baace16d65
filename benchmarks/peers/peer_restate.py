"""Restate: a Virtual Object keyed by the event's key, fed through one-way /send ingress."""

import asyncio
import http.client
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import support
import workload
from support import HOST

SERVER = "@restatedev/restate-server@1.7.12"
PACKAGES = ["restate-sdk==1.5.5", "granian==2.8.10", "uvloop==0.24.0"]
DURABLE_STEPS = True
PARTITIONS, CONNECTIONS, WORKERS = 1, 500, 1

CONFIG = """
disable-telemetry = true
disable-prometheus = true
log-filter = "warn"
node-name = "bench"
default-num-partitions = {partitions}
listen-mode = "tcp"
bind-ip = "{host}"
advertised-host = "{host}"
bind-address = "{host}:{node}"
advertised-address = "http://{host}:{node}/"

[admin]
bind-address = "{host}:{admin}"
advertised-address = "http://{host}:{admin}/"
disable-web-ui = true

[ingress]
bind-address = "{host}:{ingress}"
advertised-address = "http://{host}:{ingress}/"
"""


def service():
    """The ASGI application, built inside granian's worker."""
    import restate

    steps = int(os.environ["PEERBENCH_STEPS"])
    keyed = restate.VirtualObject("Keyed")

    async def step():
        pass

    @keyed.handler()
    async def handle(ctx, event):
        start_ns = workload.now()
        for _ in range(steps):
            await ctx.run_typed("step", step)
        workload.record(event, start_ns)

    return restate.app([keyed])


def install():
    """Return the server binary, installing it on first use."""
    flags = [
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "--no-package-lock",
        "--no-update-notifier",
    ]
    prefix = support.install(
        "restate-server",
        SERVER,
        lambda path: [["npm", "install", "--prefix", path, *flags, SERVER]],
    )
    for binary in prefix.glob("node_modules/@restatedev/restate-server-*/bin/restate-server"):
        return binary
    raise RuntimeError(f"{SERVER} came without a binary for this platform")


def register(admin_port, service_port):
    connection = http.client.HTTPConnection(HOST, admin_port, timeout=10)
    try:
        body = json.dumps({"uri": f"http://{HOST}:{service_port}"})
        connection.request("POST", "/deployments", body, {"content-type": "application/json"})
        return connection.getresponse().status in (200, 201)
    finally:
        connection.close()


class Ingress:
    """A bare keep-alive HTTP/1.1 client, so that sending takes little CPU from the server."""

    def __init__(self, port):
        self.port = port
        self.connections = []

    async def connect(self, count):
        while len(self.connections) < count:
            self.connections.append(await asyncio.open_connection(HOST, self.port))

    async def request(self, connection, method, path, body=""):
        reader, writer = connection
        writer.write(
            f"{method} {path} HTTP/1.1\r\nhost: {HOST}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
        return int(head.split()[1]), await reader.readexactly(length)

    async def serves_object(self):
        await self.connect(1)
        _, reply = await self.request(self.connections[0], "GET", "/restate/health")
        return b"Keyed" in reply

    async def send(self, pairs):
        """A key keeps to one connection and each send awaits its ack, which fixes the order."""
        lane_of, lanes = {}, defaultdict(list)
        for key, seq in pairs:
            lanes[lane_of.setdefault(key, len(lane_of) % len(self.connections))].append((key, seq))
        async with asyncio.timeout(600):
            await asyncio.gather(*(self.send_lane(self.connections[i], lanes[i]) for i in lanes))

    async def send_lane(self, connection, pairs):
        for key, seq in pairs:
            body = workload.encode(workload.event(key, seq))
            status, reply = await self.request(
                connection, "POST", f"/Keyed/{key}/handle/send", body
            )
            if status != 202:
                raise RuntimeError(f"ingress answered {status}: {reply!r}")

    def close(self):
        for _, writer in self.connections:
            writer.close()


def start(bench, spec):
    import uvloop

    node, admin, ingress_port, service_port = support.free_ports(4)
    config = bench.dir / "restate.toml"
    config.write_text(
        CONFIG.format(
            host=HOST, node=node, admin=admin, ingress=ingress_port, partitions=PARTITIONS
        )
    )
    bench.spawn([install(), "--config-file", config, "--no-logo"])
    bench.spawn(
        [
            sys.executable,
            "-m",
            "granian",
            "--interface",
            "asginl",
            "--http",
            "2",
            "--no-ws",
            "--loop",
            "uvloop",
            "--workers",
            WORKERS,
            "--host",
            HOST,
            "--port",
            service_port,
            "--working-dir",
            Path(__file__).parent,
            "--factory",
            "peer_restate:service",
        ],
        env={"PEERBENCH_STEPS": str(spec.steps)},
    )
    bench.wait_for("the deployment to register", lambda: register(admin, service_port))

    runner = bench.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
    run = runner.get_loop().run_until_complete
    ingress = Ingress(ingress_port)
    bench.callback(ingress.close)
    bench.wait_for("the ingress", lambda: run(asyncio.wait_for(ingress.serves_object(), 10)))
    connections = 1 if spec.rate else min(CONNECTIONS, spec.keys)
    run(ingress.connect(connections))
    settings = {
        "server": SERVER,
        "partitions": PARTITIONS,
        "workers": WORKERS,
        "connections": connections,
    }
    return lambda pairs: run(ingress.send(pairs)), settings
