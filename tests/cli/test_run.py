"""`keylane run` as a real process."""

import signal
import socket
import subprocess
import sys

import pytest
from support.waiting import wait_until

from keylane.local.ports import LOOPBACK

STUCK = {
    "agents/stuck.yaml": """
        name: stuck
        description: Never returns.
        type: tool
        tool_name: stuck.wait
    """,
    "tools/stuck.py": """
        import pathlib, threading

        def wait(payload: dict) -> None:
            pathlib.Path("called").touch()
            threading.Event().wait()
    """,
}


def test_the_health_role_needs_no_database_or_project_and_stops_cleanly(system):
    node = system.start("health", env={"KEYLANE_DATABASE_URL": None})

    assert node.get("/healthz") == (200, "ok\n")
    assert node.metrics().value("python_info") == 1
    assert node.get("/")[0] == 404
    node.freeze()
    assert node.stop() == 0
    assert "Traceback" not in node.log


def test_a_second_signal_does_not_wait_for_calls_in_flight(system):
    system.write(STUCK)
    node = system.start(env={"KEYLANE_GRACE_SECONDS": "600"})
    system.json("send", "stuck", "{}")
    wait_until((system.directory / "called").exists, what="the call")

    node.process.send_signal(signal.SIGTERM)
    wait_until(lambda: node.get("/readyz") == (503, "not ready: stopping\n"), what="the stop")
    node.process.send_signal(signal.SIGINT)

    assert node.wait() == 128 + signal.SIGINT


@pytest.mark.parametrize("module", ["keylane.logs", "keylane.node"])
def test_a_signal_during_start_up_is_a_clean_stop(module):
    program = f"""if True:
        import signal, sys
        from keylane.cli.main import main

        def stop(event, arguments):
            if event == "import" and arguments[0] == {module!r}:
                signal.raise_signal(signal.SIGTERM)

        sys.addaudithook(stop)
        main()
    """
    done = subprocess.run([sys.executable, "-c", program, "run"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_taken_port_is_named(system):
    with socket.create_server((LOOPBACK, 0)) as taken:
        address = f"{LOOPBACK}:{taken.getsockname()[1]}"
        done = system.cli("run", "--role=health", env={"KEYLANE_HTTP_ADDRESS": address})

    assert done.returncode == 1
    assert done.stderr.startswith(f"keylane: {address} is in use.")


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["--role=cook"], {}, "cook"),
        (["nowhere"], {}, "nowhere"),
        (["--role=health"], {"KEYLANE_KAFKA_BOOTSTRAP_SERVERS": None}, "SERVERS is not set"),
        (["--role=api"], {"KEYLANE_DATABASE_URL": None}, "KEYLANE_DATABASE_URL is not set"),
        (["--role=health"], {"KEYLANE_HTTP_ADDRESS": f"{LOOPBACK}:99999"}, "KEYLANE_HTTP_ADDRESS"),
    ],
)
def test_wrong_usage_gets_a_short_message(system, arguments, variables, cause):
    done = system.cli("run", *arguments, env=variables)

    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("unlucky", ["Unlucky()", "in_a_wait()"])
def test_a_signal_that_lands_in_a_finaliser_or_a_lock_still_stops_the_process(unlucky):
    program = f"""
import signal, threading, time
from keylane.cli.run import _until_signalled, typer

class Unlucky:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def in_a_wait():
    event = threading.Event()
    event._cond._release_save = lambda: (event._cond.release(), signal.raise_signal(signal.SIGTERM))
    event.wait()

try:
    with _until_signalled():
        {unlucky}
        time.sleep(60)
except typer.Exit:
    print("stopped")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("stopped\n", "")
