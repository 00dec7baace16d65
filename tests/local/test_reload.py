"""One real `keylane dev`, whose project is edited under it, and a second in a terminal."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from local.test_dev import descendants, is_alive
from support.nodes import KEYLANE, Node, environ
from support.system import write_files
from support.topics import Reader
from support.waiting import wait_until

from keylane.cli.changes import Changes
from keylane.hash_order import DEFAULT_SEED
from keylane.operations.events import Sender
from keylane.project.sources import read_snapshot
from keylane.settings import ENV_FILE, load_settings

AGENT = "name: {}\ndescription: A test.\ntype: tool\ntool_name: main.answer\n"
TOOL = """
import os, pathlib, time
from prometheus_client import Counter

CALLS = Counter("calls", "It can be registered only once in a process.")

def answer(payload: dict) -> dict:
    if gate := payload.get("gate"):
        pathlib.Path("called").touch()
        while not os.path.exists(gate):
            time.sleep(0.01)
    from helpers.words import WORD
    return {"word": WORD, "pid": os.getppid(), "seed": os.environ["PYTHONHASHSEED"]}
"""
LIFESPAN = """
import fcntl

async def lifespan():
    with open("only-one", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
"""
PROJECT = {
    "agents/one.yaml": AGENT.format("one"),
    "agents/two.yaml": AGENT.format("two"),
    "tools/main.py": TOOL,
    "helpers/words.py": "WORD = 'first'",
    "lifespan.py": LIFESPAN,
}


class Dev:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.settings = load_settings(folder)
        self.sender = Sender(self.settings)
        self.results = Reader(self.settings.kafka_bootstrap_servers, self.settings.topic("results"))
        self.mark = 0

    def close(self):
        self.results.close()

    @property
    def printed(self):
        """Since the last edit."""
        return self.node.log[self.mark :]

    def edit(self, files):
        self.mark = len(self.node.log)
        for name, text in files.items():
            write_files(self.folder, {f"{name}.tmp": text})
            (self.folder / f"{name}.tmp").replace(self.folder / name)
        return self

    def prints(self, text):
        wait_until(lambda: text in self.printed or not self.node.running, what=repr(text))
        assert text in self.printed

    def goes_live(self):
        self.prints(f"Deployment {read_snapshot(self.folder).deployment} is live.")

    def send(self, **payload):
        return self.sender.send("one", json.dumps(payload).encode())

    def output(self, run_id=None):
        run_id = run_id or self.send()
        [result] = wait_until(lambda: [r for r in self.results.values() if r["run_id"] == run_id])
        assert result["status"] == "completed", result
        return result["output"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    write_files(folder, PROJECT)
    variables = {
        "KEYLANE_PARTITIONS": 1,
        "KEYLANE_HTTP_ADDRESS": "127.0.0.1:0",
        "PYTHONHASHSEED": None,
    }
    node = Node(["dev"], directory=folder, variables=variables, log_path=folder / "dev.log")
    try:
        wait_until(lambda: "Ready." in node.log or not node.running, what="dev", timeout=180)
        assert node.running, node.log
        with closing(Dev(node, folder)) as dev:
            node.url = f"http://{dev.settings.http_address}"
            yield dev
    finally:
        node.kill()


@pytest.fixture
def dev(running):
    yield running
    print(running.node.log)


def test_an_invalid_project_leaves_the_last_good_process_at_work(dev):
    [pid] = [p.pid for p in descendants(dev.node) if is_node(p)]
    before = read_snapshot(dev.folder).deployment

    (dev.folder / "helpers/words.py").unlink()  # which nothing has imported yet
    (dev.folder / "helpers").rmdir()
    dev.edit({"tools/main.py": "def answer(:", "agents/two.yaml": "name: [two"})
    dev.prints(f"Not reloaded. Deployment {before} keeps running.")
    assert dev.output() == {"word": "first", "pid": pid, "seed": str(DEFAULT_SEED)}
    assert dev.printed.count("tools/main.py:1: SyntaxError") == 1
    assert dev.printed.count("agents/two.yaml:") == 1

    dev.edit({"tools/main.py": "import os; os._exit(3)"}).prints("exited with status 3")

    (dev.folder / "agents/two.yaml").unlink()
    merged = AGENT.format("one") + "renamed_from: two"
    dev.edit({"tools/main.py": TOOL, "agents/one.yaml": merged}).prints("deployed side by side")

    dev.edit({"tools/main.py": "import time\ntime.sleep(600)"})
    dev.prints("tools/main.py:2: still importing")

    dev.edit(PROJECT).goes_live()
    assert dev.output()["pid"] == pid
    assert [p.pid for p in descendants(dev.node) if is_node(p)] == [pid]


def is_node(process):
    return is_alive(process) and "dev_node()" in " ".join(process.cmdline())


def test_a_call_in_flight_ends_on_its_code_and_an_edit_meanwhile_is_not_lost(dev):
    saved = (dev.folder / ENV_FILE).read_text()
    held = dev.send(gate="open")
    wait_until((dev.folder / "called").exists, what="the call")

    dev.edit({"helpers/words.py": "WORD = 'second'"})
    wait_until(lambda: dev.node.get("/readyz") == (503, "not ready: stopping\n"), what="the stop")
    dev.edit({"helpers/words.py": "WORD = 'third'"})
    (dev.folder / "open").touch()

    dev.goes_live()
    assert dev.output(held)["word"] == "first"
    assert dev.output()["word"] == "third"
    assert "warning: " in dev.printed  # the tool declares nothing
    assert (dev.folder / ENV_FILE).read_text() == saved
    assert dev.node.get("/readyz") == (200, "ready\n")

    dev.edit(PROJECT).goes_live()
    assert dev.output()["word"] == "first"


def test_the_last_good_code_comes_back_after_a_lifespan_that_raises(dev):
    broken = "async def lifespan():\n    raise OSError('no pool')\n    yield"
    dev.edit({"lifespan.py": broken, "helpers/words.py": "WORD = 'unwanted'"})

    dev.prints("keeps running")
    assert dev.output()["word"] == "first"
    assert dev.printed.count("\nOSError: no pool") == 1


def test_nothing_outlives_a_kill_during_a_reload(dev):
    dev.edit({"lifespan.py": "import time\nopen('importing', 'w')\ntime.sleep(600)"})
    wait_until((dev.folder / "importing").exists, what="the import")
    processes = descendants(dev.node)
    assert len(list(filter(is_node, processes))) == 2

    os.kill(dev.node.pid, signal.SIGKILL)

    wait_until(lambda: not any(map(is_alive, processes)), what="every child to end")


# What a shell does for `command &`, and at SIGUSR1 for `fg`.
SHELL = """
import fcntl, os, signal, subprocess, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGUSR1, lambda *_: os.tcsetpgrp(0, job.pid))
job = subprocess.Popen(sys.argv[1:], process_group=0)
sys.exit(job.wait())
"""


class Terminal:
    """A command as a background job of a pseudo-terminal."""

    def __init__(self, command, **options):
        self._fd, theirs = os.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self.shell = subprocess.Popen(
            [sys.executable, "-c", SHELL, *command], start_new_session=True, **streams, **options
        )
        os.close(theirs)
        self.screen = b""

    def close(self):
        print(self.screen.decode(errors="replace"))
        if self.shell.poll() is None:
            for process in descendants(self.shell)[:1]:
                process.kill()
        self.shell.wait()
        os.close(self._fd)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def read(self):
        with suppress(OSError):  # everything that had it open has ended
            while select.select([self._fd], [], [], 0)[0] and (more := os.read(self._fd, 4096)):
                self.screen += more
        return self.screen.decode(errors="replace")

    def shows(self, text, times=1, timeout=60):
        wait_until(lambda: self.read().count(text) >= times, what=repr(text), timeout=timeout)


def test_a_breakpoint_reads_the_terminal_and_ctrl_c_still_stops_everything(tmp_path):
    tool = "def answer(payload):\n    breakpoint()\n    return payload['n']"
    write_files(tmp_path, {"agents/one.yaml": AGENT.format("one"), "tools/main.py": tool})
    variables = {
        "KEYLANE_PARTITIONS": 1,
        "KEYLANE_HTTP_ADDRESS": "127.0.0.1:0",
        "KEYLANE_GRACE_SECONDS": 600,
        "PYTHONBREAKPOINT": None,
    }
    with closing(Terminal([*KEYLANE, "dev"], cwd=tmp_path, env=environ(variables))) as terminal:
        terminal.type("p payload['n'] * 1111\n")  # a background job that read it would be stopped
        terminal.shows("Ready.", timeout=180)
        terminal.shell.send_signal(signal.SIGUSR1)
        with closing(Dev(None, tmp_path)) as dev:
            run_id = dev.send(n=7)
            terminal.shows("(Pdb) 7777")
            terminal.type("payload['n'] = 8\ncontinue\n")
            assert dev.output(run_id) == 8

            dev.send(n=9)
            terminal.shows("(Pdb) ", times=4)
        processes = descendants(terminal.shell)
        terminal.type("\x03")

        wait_until(lambda: terminal.read() and terminal.shell.poll() is not None, what="the end")
        assert terminal.shell.returncode == 0
        assert "BdbQuit" in terminal.read()
        assert not any(map(is_alive, processes))


def test_only_a_change_of_the_deployment_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("keylane.cli.changes.PAUSE_SECONDS", 0)
    monkeypatch.setattr("keylane.cli.changes.MAX_DUTY_CYCLE", float("inf"))
    write_files(tmp_path, PROJECT)
    changes, tool = Changes(tmp_path), tmp_path / "tools/main.py"
    noise = ".keylane/a.py data/a.json tools/.main.py.swp tools/main.py~ tools/#main.py# tools/4913"
    write_files(tmp_path, dict.fromkeys(noise.split(), "x"))
    (tmp_path / "tools/.#main.py").symlink_to("nobody@nowhere")

    tool.rename(tmp_path / "tools/main.py.old")
    assert not changes.pending()
    (tmp_path / "tools/main.py.old").rename(tool)
    assert not any(changes.pending() for _ in range(3))

    tool.write_text("changed = True")
    assert [changes.pending(), changes.pending()] == [False, True]
    assert changes.take().sources["tools/main.py"] == b"changed = True"
    assert not changes.pending()
