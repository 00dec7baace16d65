"""A real `keylane` process under a test's control."""

import os
import signal
import sys
import urllib.error
import urllib.request
from contextlib import suppress

import psutil
from prometheus_client.parser import text_string_to_metric_families

from keylane.hash_order import DEFAULT_SEED
from keylane.local.process import ChildProcess
from support.waiting import wait_until

KEYLANE = (sys.executable, "-m", "keylane")

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environ(variables):
    """This process's environment with only these Keylane settings. None removes a variable."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("KEYLANE_") or name == "KEYLANE_MAVEN_MIRROR"
    }
    # With the seed in place, `deployments preview` need not start itself again.
    merged = inherited | {"PYTHONHASHSEED": DEFAULT_SEED} | variables
    return {name: str(value) for name, value in merged.items() if value is not None}


def name_of(process):
    """That of a psutil process, which may have just ended."""
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


class Metrics(dict):
    """Samples by name, each a list of (labels, value)."""

    def value(self, name, /, **labels):
        """The sum of the samples that have these labels."""
        return sum(value for has, value in self.get(name, ()) if labels.items() <= has.items())

    def has(self, name, /, **labels):
        return any(labels.items() <= its.items() for its, _ in self.get(name, ()))


class Node:
    def __init__(self, arguments, *, directory, variables, log_path, command=KEYLANE):
        self.address = variables.get("KEYLANE_HTTP_ADDRESS")  # which its children have too
        self.url = f"http://{self.address}"
        self.log_path = log_path
        with log_path.open("wb") as log:
            self._child = ChildProcess(
                [*command, *arguments],
                cwd=directory,
                env=environ(variables),
                stdout=log,
                stderr=log,
            )
        self.process = self._child.process
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def own_tracebacks(self):
        """The lines of its log that have a traceback, apart from those of the project's code."""
        lines = self.log.splitlines()
        return [line for line in lines if "Traceback" in line and "users' code raised" not in line]

    @property
    def running(self):
        return self.process.poll() is None

    def get(self, path, token=None):
        """The status and text of the answer; (None, "") if nothing listens."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(self.url + path, headers=headers)
        try:
            with _direct.open(request, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    def wait_ready(self, timeout=90):
        def ready():
            assert self.running, f"The node ended with {self.process.returncode}:\n{self.log}"
            return self.get("/readyz")[0] == 200

        wait_until(ready, what=f"{self.url}/readyz", timeout=timeout)
        return self

    def metrics(self):
        samples = Metrics()
        for family in text_string_to_metric_families(self.get("/metrics")[1]):
            for sample in family.samples:
                samples.setdefault(sample.name, []).append((sample.labels, sample.value))
        return samples

    def wait(self, timeout=60):
        """The exit status, once it has ended by itself."""
        return self.process.wait(timeout)

    def stop(self, timeout=90):
        """SIGTERM; the exit status."""
        return self._child.end(signal.SIGTERM, timeout)

    def kill(self):
        """All its processes, as when its machine is lost."""
        descendants = self.processes[1:] if self.running else []
        self._child.end(signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if name_of(process) != "sh" and "keylane.worker." in " ".join(process.cmdline()):
                    process.kill()
                else:
                    process.resume()  # a frozen watcher has a group to end

    @property
    def processes(self):
        """Itself first, then those that run its project's code, and their watchers."""
        own = psutil.Process(self.pid)
        return [own, *own.children(recursive=True)]

    def pids_of(self, module):
        """Of its descendants that run `service`, `apart_process` or `tool_process`."""
        found = []
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if f"keylane.worker.{module} " in " ".join(process.cmdline()):
                    found.append(process.pid)
        return found

    @property
    def worker_pid(self):
        [pid] = self.pids_of("service")
        return pid

    def freeze(self):
        """All its processes, as when its machine is paused."""
        self.process.send_signal(signal.SIGSTOP)
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        if self.running:
            for process in reversed(self.processes):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
