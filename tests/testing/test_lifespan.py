"""A project's lifespan in the sandbox."""

import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from keylane.errors import KeylaneError
from keylane.testing import Sandbox

FLOW = """
@tool(read_only=True)
async def look():
    import lifespan
    return lifespan.loop is asyncio.get_running_loop()

async def flow(run, payload):
    return await run.call(look)
"""
LIFESPAN = """
import asyncio
seen, loop = [], None

async def lifespan():
    global loop
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    seen.append("enter")
    yield
    loop = None
    seen.append("exit" if task is asyncio.current_task() else "another task")
"""


@pytest.fixture
def folder(project):
    return lambda code=LIFESPAN: project(FLOW, files={"lifespan.py": code})


def active():
    return sys.modules["lifespan"].seen


def test_it_is_entered_once_for_runs_and_crash_tests(folder):
    with Sandbox(folder()) as box:
        assert active() == []
        box.crash_test("flow")
        assert box.run("flow").output is True
        assert active() == ["enter"]
    box.close()
    assert active() == ["enter", "exit"]


def test_a_deploy_exits_it_unless_the_deploy_is_refused(folder):
    with Sandbox(folder()) as box:
        box.run("flow")
        old = active()
        with pytest.raises(KeylaneError):
            box.deploy(folder("broken("))
        assert box.run("flow").output is True

        box.deploy(folder())

        assert (old, active()) == (["enter", "exit"], [])
        assert box.run("flow").output is True


def test_sandboxes_that_are_alive_together_each_find_it_open(folder):
    shared = folder()
    boxes = [Sandbox(shared), Sandbox(shared), Sandbox(folder()), Sandbox(shared)]
    assert [box.run("flow").output for box in boxes[:2]] == [True, True]
    assert active() == ["enter"]

    while boxes:
        assert all(box.run("flow").output is True for box in boxes)
        boxes.pop(0).close()


def test_a_failure_to_enter_is_raised_with_its_traceback(folder):
    box = Sandbox(folder("async def lifespan():\n    raise SystemExit('no')\n    yield"))

    with pytest.raises(KeylaneError, match=r'call last\):\n  File ".*/lifespan.py", line 2'):
        box.run("flow")


@pytest.mark.parametrize(
    ("last_line", "logged"),
    [("1 / 0", "failed to exit"), ("await asyncio.sleep(600)", "did not exit in time")],
)
def test_a_failure_to_exit_is_logged(folder, monkeypatch, last_line, logged):
    monkeypatch.setattr("keylane.engine.lifespan.EXIT_SECONDS", 0.5)
    with capture_logs() as logs, Sandbox(folder(f"{LIFESPAN}    {last_line}")) as box:
        box.run("flow")

    assert [each["event"] for each in logs] == [f"the lifespan {logged}"]


def test_the_interpreters_exit_ends_it_and_so_its_threads(folder):
    code = """
        import asyncio, threading
        loop = None

        async def lifespan():
            done = threading.Event()
            threading.Thread(target=done.wait, daemon=False).start()
            yield
            await asyncio.to_thread(done.set)
            print("closed")
    """
    program = "from keylane.testing import Sandbox; Sandbox().run('flow')"

    printed = subprocess.check_output([sys.executable, "-c", program], cwd=folder(code), timeout=60)

    assert printed == b"closed\n"
