"""Jaeger as a child process. Go builds it, since conda-forge's release is older than its OTLP."""

import os
import signal
import subprocess
from tempfile import TemporaryDirectory

import httpx

from keylane.local.files import cache_folder, cache_lock
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import Server

RELEASE = "v1.42.0"
PACKAGE = "github.com/jaegertracing/jaeger/cmd/all-in-one"
LISTENERS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.otlp.grpc.host-port",
    "collector.otlp.http.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)


def program():
    built = cache_folder() / f"jaeger-{RELEASE}" / "jaeger"
    with cache_lock(built.parent), TemporaryDirectory() as module:
        commands = (
            ["mod", "init", "build"],
            ["get", f"{PACKAGE}@{RELEASE}"],
            ["build", "-gcflags=all=-N -l", "-ldflags=-s -w", "-o", built, PACKAGE],
        )
        for command in () if built.exists() else commands:
            variables = os.environ | {"CGO_ENABLED": "0"}
            subprocess.run(["go", *command], cwd=module, env=variables, check=True)
    return built


class Jaeger(Server):
    name = "Jaeger"
    stop_signal = orphan_signal = signal.SIGKILL

    def __init__(self, folder):
        super().__init__(folder)
        self._addresses = {name: f"{LOOPBACK}:{free_port()}" for name in LISTENERS}
        self.otlp = f"http://{self._addresses['collector.otlp.http.host-port']}"
        self.url = f"http://{self._addresses['query.http-server.host-port']}"

    def _launch(self):
        options = [f"--{name}={address}" for name, address in self._addresses.items()]
        # It would send traces of itself to the default port.
        variables = {"JAEGER_DISABLED": "true"}
        self._spawn([program(), "--collector.otlp.enabled", *options], env=variables)

    def _is_ready(self):
        return b'"status":"ready"' in self.log.read_bytes()

    def spans(self, trace_id):
        answer = httpx.get(f"{self.url}/api/traces/{trace_id}", timeout=30, trust_env=False)
        return [span for trace in answer.json()["data"] or () for span in trace["spans"]]
