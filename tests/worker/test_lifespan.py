"""A project's lifespan in real workers."""

import signal

from support.waiting import wait_until

from keylane.node import Node
from keylane.service import Role
from keylane.store.database import open_connection

PROJECT = {
    "agents/a.yaml": "name: a\ndescription: A test.\ntype: tool\ntool_name: t.call",
    "tools/t.py": """
        import asyncio
        import lifespan

        async def call(payload: dict) -> bool:
            lifespan.note("call")
            await lifespan.until("may-return")
            lifespan.note("return")
            return lifespan.loop is asyncio.get_running_loop()
    """,
}
HEAD = """
import asyncio, contextlib, os, pathlib
HERE = pathlib.Path(__file__).parent

def note(word):
    with (HERE / "notes").open("a") as notes:
        print(word, file=notes)

async def until(name):
    while not (HERE / name).exists():
        await asyncio.sleep(0.01)

@contextlib.asynccontextmanager
async def lifespan():
"""
GATED = """
    global loop
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    note("enter")
    try:
        await until("may-enter")
        yield
    finally:
        note("exit" if task is asyncio.current_task() else "another-task")
"""


def write(system, body):
    system.write(PROJECT | {"lifespan.py": HEAD + body, "notes": ""})
    return lambda: (system.directory / "notes").read_text().split()


def embedded(system, *roles):
    return Node(system.settings.model_copy(update={"http_address": "127.0.0.1:0"}), roles)


def test_it_spans_every_lease_and_call_of_a_worker(system):
    notes = write(system, GATED)
    node = system.start(wait=False)
    wait_until(notes, what="the lifespan")
    assert node.get("/readyz")[0] == 503
    (system.directory / "may-enter").touch()
    node.wait_ready()
    with open_connection(system.settings) as db:
        db.execute("select release_workers(array(select id from workers))")
    wait_until(lambda: node.log.count("worker started") == 2, what="a second lease")

    system.json("send", "a", "{}")
    wait_until(lambda: "call" in notes(), what="the call")
    node.process.send_signal(signal.SIGTERM)
    wait_until(lambda: node.get("/readyz") == (503, "not ready: stopping\n"), what="the stop")
    (system.directory / "may-return").touch()

    assert node.wait() == 0
    assert notes() == ["enter", "call", "return", "exit"]
    [run] = system.json("runs", "list")
    assert system.json("runs", "show", run["run_id"])["output"] is True


def test_a_stop_cancels_one_that_is_still_entering(system):
    notes = write(system, GATED)
    node = system.start("worker", wait=False)
    wait_until(notes, what="the lifespan")

    assert node.stop() == 0
    assert notes() == ["enter", "exit"]
    assert "error" not in node.log


def test_a_failure_to_enter_ends_the_node_with_a_scrubbed_traceback(system):
    write(system, "    raise OSError(os.environ['SHOP_TOKEN'])\n    yield")

    node = system.start(env={"SHOP_TOKEN": "s3cr3t-0123456789"}, wait=False)

    assert node.wait() == 1
    assert "keylane: lifespan() in lifespan.py failed to start:\nTraceback" in node.log
    assert node.log.endswith("OSError: [SHOP_TOKEN]\n")
    assert node.log.count('  File "') == 1


def test_an_embedded_node_enters_it_only_for_a_worker_and_again_if_it_ends(system):
    body = """
    async def fail():
        await until("may-fail")
        raise OSError("the feed broke")

    note("enter")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(fail())
        yield
    """
    notes = write(system, body)
    with embedded(system, Role.ROUTER) as node:
        node.wait_ready(60)
    assert notes() == []

    with embedded(system, Role.WORKER) as node:
        assert notes() == ["enter"]
        (system.directory / "may-fail").touch()
        wait_until(lambda: notes()[:2] == ["enter"] * 2, what="another worker")
        (system.directory / "may-fail").unlink()
        node.wait_ready(60)
