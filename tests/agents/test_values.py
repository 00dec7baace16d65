"""Values and callables on a real node, across a kill and a start in a new process."""

import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from support.flows import approve, as_sent, flow, signal
from support.values import VALUES
from support.waiting import wait_until
from support.world import World

from keylane.operations import control

CROSS = """
    import pickle
    from support.value_types import same

    @tool(read_only=True)
    def load(number, context):
        return pickle.loads(Path(context["payload"]["folder"], str(number)).read_bytes())

    @tool(read_only=True)
    def differs(value, number, context):
        return not same(value, load(number, context))

    async def flow(run, payload):
        numbers = payload["numbers"]
        values = await asyncio.gather(*(run.call(load, number) for number in numbers))
        wrong = []
        for moment in ("first", "replayed"):
            for number, value in zip(numbers, values):
                if await run.call(differs, value, number):
                    wrong.append([moment, number])
            if moment == "first":
                await run.signal("go")
        return wrong
"""
LOGIN = """
    from pydantic import BaseModel, SecretStr

    class Login(BaseModel):
        password: SecretStr

    async def flow(run, payload: Login):
        await run.signal("go")
"""
TAGS = """
    def tags():
        return {f"tag {number}" for number in range(12)}

    async def flow(run, payload):
        for tag in await run.call(tags):
            await run.call(write, tag)
        return await run.signal("go")
"""
SECRET = """
    from pydantic import BaseModel, SecretStr

    class Login(BaseModel):
        id: str
        password: SecretStr

    def sign_in(login: Login) -> dict:
        return {"token": SecretStr(login.password.get_secret_value() * 2), "page": "x" * 70_000}

    async def flow(run, payload: Login):
        session = await run.call(sign_in, payload)
        await run.signal("go")
        return [len(session["token"].get_secret_value()), session["token"]]
"""
SHOPS = """
    from functools import partial

    class Shop:
        def __init__(self, region):
            self.region = region

        def publish(self, context):
            if self.region == "us":
                refuse_until_open(context)
            return write(self.region, context)

    SHOPS = {"eu": Shop("eu"), "us": Shop("us")}

    async def flow(run, payload):
        await run.call(partial(write, "gated"))
        regions = ["us"] if "retry_of" in run.context else ["eu", "us"]
        return [await run.call(SHOPS[region].publish) for region in regions]
"""
RUNS = 10


def examples():
    found = []
    settings(max_examples=max(settings().max_examples, 300))(
        given(VALUES)(lambda value: found.append(value))
    )()
    return found


@pytest.fixture(scope="module")
def restarted(services, tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    for number, value in enumerate(values := examples()):  # the test's own copies, to compare with
        (folder / str(number)).write_bytes(pickle.dumps(value))
    with World(services, folder, {"PYTHONPATH": Path(__file__).parents[1]}) as world:
        world.write(flow("login", LOGIN, concurrency={"key": "key", "on_conflict": "coalesce"}))
        world.write(flow("cross", CROSS) | flow("tags", TAGS) | flow("secret", SECRET))
        world.write(flow("shops", SHOPS, approval={"tools": ["acts.write"]}))
        world.start("router", "scheduler", wait=False)
        first = world.start("worker", env={"PYTHONHASHSEED": 1})
        runs = {"tags": world.send("tags"), "secret": world.send("secret", password="hunter2")}
        for start in range(RUNS):
            numbers = [*range(start, len(values), RUNS)]
            runs[start] = world.send("cross", folder=str(folder), numbers=numbers)
        for sent in runs.values():
            wait_until(lambda sent=sent: sent.show()["status"] not in ("queued", "running"))
            assert (run := sent.show())["status"] == "waiting", run["error"]
        runs["shops"] = approve(world, world.send("shops"))
        runs["shops"].result()
        first.kill()
        world.start("worker", env={"PYTHONHASHSEED": 2})
        yield world, runs, values


def test_every_value_crosses_both_ways_and_again_after_a_restart(restarted):
    world, runs, values = restarted
    for start in range(RUNS):
        result = signal(world, runs[start]).result()
        assert result["status"] == "completed", result["error"]
        assert [(moment, values[number]) for moment, number in result["output"]] == []


def test_a_set_has_one_order_in_every_worker(restarted):
    world, runs, _ = restarted
    assert signal(world, runs["tags"], value=b"7").result()["output"] == 7


def test_a_secret_is_in_no_command_and_no_result(restarted):
    world, runs, _ = restarted
    sent = signal(world, runs["secret"])
    assert sent.result()["output"] == [14, "**********"]
    [artifact] = sent.show()["artifacts"]
    for command in (["show", sent.run_id], ["artifact", sent.run_id, artifact["sha256"]]):
        shown = world.cli("runs", *command).stdout
        assert "**********" in shown and "hunter2" not in shown


def test_a_secret_is_masked_in_the_payload_of_a_run_that_has_not_started(restarted):
    world, _, _ = restarted
    first = world.send("login", password="hunter2")
    first.reaches("waiting")
    replaced, queued = (world.send("login", key=first.key, password="hunter2") for _ in range(2))
    assert replaced.result()["status"] == "cancelled"
    for sent in (replaced, queued):
        assert sent.show()["payload"]["password"] == "**********"


def test_a_retry_in_another_process_calls_the_object_that_failed(restarted):
    world, runs, _ = restarted
    failed = runs["shops"].open()
    again = as_sent(world, control.retry(world.db, failed.run_id, "ana").run_id, failed)
    again.reaches("waiting")
    world.json("effects", "resolve", failed.log("gated")[0]["operation_id"], "--stands")
    assert again.result()["output"] == ["us"]
    assert [len(failed.log(what)) for what in ("gated", "eu", "us")] == [1, 1, 1]
