"""A careless project, on a real node: no secret gets out, and no payload reaches the log."""

import json
import urllib.request

import pytest
from support.chats import Chats
from support.provider import calls, says
from support.waiting import wait_until

API_KEY = "sk-4f9a1c77e02b"
PASSWORD, ENCODED = "r3d/is p@ss", "r3d%2Fis%20p%40ss"
DECLARED = "77-open-sesame"
SECRETS = (API_KEY, PASSWORD, ENCODED, DECLARED)
VARIABLES = {
    "SHOP_API_KEY": API_KEY,
    "REDIS_URL": f"redis://:{ENCODED}@cache.invalid:6379/0",
    "DOOR": DECLARED,
    "POSTGRES_PASSWORD": "postgres",
    "SORT_KEY": "customer_id",
}
CARD = "4111-1111-1111-1111"

TOOLS = """
    import asyncio, gc, logging, os, sys, threading, traceback, warnings
    from concurrent.futures import Future
    from urllib.parse import unquote, urlsplit
    from keylane import PermanentError, progress

    URL = os.environ["REDIS_URL"]
    ALL = " ".join(
        [os.environ["SHOP_API_KEY"], os.environ["DOOR"], URL, unquote(urlsplit(URL).password)]
    )

    def fail(payload, *_):
        raise ValueError(f"{payload} {ALL}")

    async def fail_later(payload):
        fail(payload)

    async def forget(payload):
        asyncio.ensure_future(fail_later(payload))
        asyncio.get_running_loop().call_soon(fail, payload)
        await asyncio.sleep(0.01)

    class Doomed:
        def __init__(self, payload):
            self.payload = payload

        def __del__(self):
            fail(self.payload)

    async def escape(payload):
        await forget(payload)
        await asyncio.to_thread(asyncio.run, forget(payload))
        thread = threading.Thread(target=fail, args=[payload])
        thread.start()
        thread.join()
        Doomed(payload)
        future = Future()
        future.add_done_callback(lambda _: fail(payload))
        future.set_result(None)
        gc.collect()

    def chatter(payload):
        warnings.warn(f"warned {ALL}")
        logging.getLogger("library").error("logged %s", ALL)
        own = logging.getLogger("own")
        own.addHandler(logging.StreamHandler())
        own.propagate = False
        own.error("handled %s", ALL)
        print("printed", ALL, flush=True)
        try:
            fail("traced")
        except ValueError:
            traceback.print_exc()
            logging.exception("caught")

    def connect(payload):
        progress(f"at {URL}", 1)
        raise ConnectionError(f"postgres has no customer_id: {ALL}")

    def look_up() -> str:
        raise PermanentError(ALL)

    def echo(payload):
        return payload
"""
CHECKS = """
    import os
    from keylane import Checked

    def stored(output, context):
        return Checked(True, os.environ["REDIS_URL"])
"""


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("leaks")) as world:
        world.env |= VARIABLES
        world.llm("asker", tools=["careless.look_up"])
        world.write({"tools/careless.py": TOOLS, "checks/careless.py": CHECKS})
        for name in ("escape", "chatter", "connect"):
            world.agent(name, "", tool_name=f"careless.{name}")
        health = {"deliverable": "careless.stored"}
        world.agent("echo", "", tool_name="careless.echo", secrets=["DOOR"], health=health)
        world.start()
        yield world


def leaked(text):
    return [secret for secret in SECRETS if secret in str(text)]


def test_an_exception_that_nobody_catches_is_logged_by_its_type_and_place(world):
    assert world.send("escape", card=CARD).result()["status"] == "completed"

    log = world.nodes[0].log
    assert CARD not in log and not leaked(log)
    traces = [json.loads(line).get("exception", "") for line in log.splitlines()]
    ours = [trace for trace in traces if 'careless.py", line' in trace]
    assert len(ours) == 7 and all(trace.endswith("ValueError") for trace in ours)


def test_what_a_tool_logs_or_prints_is_kept_without_its_secrets(world):
    world.send("chatter").result()

    log = world.nodes[0].log
    assert not leaked(log)
    for how in ("warned", "logged", "handled", "printed", "traced"):
        assert f"{how} [SHOP_API_KEY] [DOOR] redis://:[REDIS_URL]@cache.invalid:6379/0" in log


def test_a_tools_error_is_stored_published_and_shown_without_its_secrets(world):
    sent = world.send("connect")
    error = sent.result()["error"]
    wait_until(lambda: sent.receipts("progress"), what="its progress")
    request = urllib.request.Request(
        f"{world.nodes[0].url}/api/v1/runs/{sent.run_id}",
        headers={"Authorization": f"Bearer {world.token}"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        answer = response.read().decode()
    stored = [world.db.execute(f"table {t}").fetchall() for t in ("journal", "ended", "waits")]

    for text in (error, answer, stored, world.cli("runs", "show", sent.run_id).stdout):
        assert not leaked(text)
        assert "postgres has no customer_id: [SHOP_API_KEY]" in str(text)
    assert not leaked(sent.receipts())


def test_a_model_is_told_of_a_tools_error_without_its_secrets(world):
    model = world.script("asker", [calls(("look_up", {})), says("sorry")])

    assert world.answer("asker") == "sorry"
    assert "[REDIS_URL]" in str(model.requests[1].body) and not leaked(model.requests[1].body)


def test_data_is_left_alone_but_evidence_is_not(world):
    sent = world.send("echo", link="ftp://ana:her-own-word@files.invalid/?token=1234567890")

    assert sent.result()["output"]["link"] == sent.payload["link"]
    [receipt] = wait_until(lambda: sent.receipts("deliverable"), what="its check")
    assert receipt["evidence"] == "redis://:[REDIS_URL]@cache.invalid:6379/0"


def test_a_command_hides_the_secrets_in_a_projects_failure(world, tmp_path):
    files = {
        "agents/echo.yaml": (world.directory / "agents/echo.yaml").read_text(),
        "checks/careless.py": CHECKS,
        "tools/careless.py": TOOLS + "\n    warnings.warn(ALL)\n    fail('x' * 228 + ALL * 9)\n",
    }
    world.write(files, tmp_path)

    done = world.cli("check", directory=tmp_path)

    assert done.returncode == 2 and "ValueError: xxx" in done.stderr
    assert not leaked(done.stdout + done.stderr) and API_KEY[:6] not in done.stderr
