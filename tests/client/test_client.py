"""The clients and send tokens, against a real node."""

import asyncio
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from urllib.parse import urlsplit

import httpx2
import pytest
from chaos.proxy import Proxy
from pydantic import BaseModel, Field, SecretStr
from support.shop import SENDERS, open_shop
from support.waiting import wait_until

from keylane import AsyncClient, Client
from keylane.client import calls
from keylane.errors import Conflict, NotAllowed, NotFound, StillRunning, Unreachable, UsageError
from keylane.local.ports import free_port
from keylane.web.senders import new_id_for

FILES = {
    "agents/twice.yaml": """
        name: twice
        description: Takes two signals.
        type: workflow
        workflow: calls.twice
        max_concurrent_runs: 20
    """,
    "agents/chat.yaml": """
        name: chat
        description: Answers several messages at once.
        type: workflow
        workflow: calls.chat
        concurrency: {key: order, on_conflict: collect}
    """,
    "agents/long.yaml": "{name: long, description: Long., type: workflow, workflow: calls.long}",
    "workflows/calls.py": """
        async def twice(run, payload):
            return [await run.signal("a/b ?.."), await run.signal("a/b ?..")]

        async def chat(run, payload):
            if payload.get("hold"):
                await run.signal("go")
            return [each["text"] for each in payload["_events"]]

        async def long(run, payload):
            return {"text": "x" * 3_000_000}
    """,
}


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    with open_shop(services, tmp_path_factory.mktemp("shop"), FILES) as shop:
        yield shop
        assert not shop.node.own_tracebacks


@pytest.fixture
def client(shop):
    with Client(shop.url, shop.system.token) as client:
        yield client


class LosesAnswers(httpx2.HTTPTransport):
    """The node gets every request, and the first answer to each POST is lost."""

    lost = 0

    def handle_request(self, request):
        response = super().handle_request(request)
        if request.method == "POST":
            self.lost += 1
            if self.lost % 2:
                response.close()
                raise httpx2.ReadError("reset")
        return response


def test_run_gives_the_typed_result_whatever_its_status(client):
    class Order(BaseModel):
        id: str = Field(alias="order")
        day: date

    result = client.run("ship", Order(order="é", day=date(2026, 1, 2)))
    assert (result.status, result.key, result.output["day"]) == ("completed", "é", "2026-01-02")
    assert client.result(result.run_id) == result
    failed = client.run("ship", {"order": "b", "refused": True})
    assert (failed.status, "the carrier refused b" in failed.error) == ("failed", True)
    assert client.run("long", {}).output == {"text": "x" * 3_000_000}


def test_a_lost_answer_repeats_no_event_signal_or_cancel(shop):
    with Client(shop.url, shop.system.token, transport=LosesAnswers()) as client:
        sent = client.send("twice", {})
        client.signal(sent, "a/b ?..", 1)
        client.signal(sent, "a/b ?..", {"n": 2})
        assert client.result(sent).output == [1, {"n": 2}]
        assert len(shop.get("/runs", agent="twice")["items"]) == 1

        client.signal_key("track", 42, "scanned", "early")
        assert client.run("track", {"order": "42"}).output == "early"
        assert shop.get("/kept-signals")["items"] == []

        waiting = client.send("track", {"order": "cancelled"})
        shop.run(waiting.run_id, "waiting")
        assert client.cancel(waiting).status == "cancelled"


def test_a_key_of_ones_own_makes_one_run(client):
    first, second = (client.run("ship", {"order": "k"}, idempotency_key="№ 1") for _ in "12")
    assert first.run_id == second.run_id
    assert client.run("ship", {"order": "k"}).run_id != first.run_id


@pytest.mark.parametrize("header", ["Idempotency-Key", "idempotency-key"])
def test_a_key_may_be_given_as_the_apis_header(client, header):
    sent = client.send("ship", {"order": "h"}, headers={header: header})
    assert client.send("ship", {"order": "h"}, idempotency_key=header) == sent
    with pytest.raises(UsageError, match="once"):
        client.send("ship", {}, idempotency_key="a", headers={header: "b"})


def test_a_value_that_would_arrive_as_another_is_refused(client):
    class Login(BaseModel):
        password: SecretStr | None = None
        ratio: float = 0

    changed = [
        ({"logins": [Login(password="hunter2")]}, "get_secret_value"),
        ({"password": SecretStr("hunter2")}, "get_secret_value"),
        ({"limit": (1, float("inf"))}, "inf cannot"),
        (Login(ratio=float("nan")), "nan cannot"),
        (b'{"order": "raw"}', "bytes"),
    ]
    for payload, words in changed:
        with pytest.raises(TypeError, match=words):
            client.send("ship", payload)
    payload = {"order": "**********", "login": Login()}
    assert client.run("ship", payload).output["login"] == {"password": None, "ratio": 0}


def test_forks_and_event_loops_share_no_connection(shop):
    program = """
import asyncio, multiprocessing, sys
from keylane import AsyncClient, Client

client, awaited = Client(*sys.argv[1:]), AsyncClient(*sys.argv[1:])

def ship(order):
    assert client.run("ship", {"order": order}).key == order
    assert asyncio.run(awaited.run("ship", {"order": order})).key == order

ship("before")
ship("again")
with multiprocessing.get_context("fork").Pool(4) as pool:
    pool.map(ship, "abcdefgh", 1)
ship("after")
"""
    arguments = [sys.executable, "-c", program, shop.url, shop.system.token]
    subprocess.run(arguments, check=True, timeout=120)


def test_a_proxys_404_in_an_outage_ends_no_call_that_is_under_way(shop):
    script = iter(["lost", 404, "passed", 404, 521])

    class Ingress(httpx2.HTTPTransport):
        def handle_request(self, request):
            if isinstance(step := next(script, "passed"), int):
                return httpx2.Response(step, text="no backend")
            if step == "lost":
                raise httpx2.ReadError("reset")
            return super().handle_request(request)

    with Client(shop.url, shop.system.token, transport=Ingress()) as client:
        assert client.run("ship", {"order": "ingress"}).status == "completed"


def test_a_wait_outlasts_many_requests_and_an_outage(shop, client, monkeypatch):
    monkeypatch.setattr(calls, "POLL_SECONDS", 0.05)
    polls, failed = [], threading.Event()

    class Watched(httpx2.HTTPTransport):
        def handle_request(self, request):
            polls.append(request)
            try:
                return super().handle_request(request)
            except httpx2.TransportError:
                failed.set()
                raise

    with Proxy(urlsplit(shop.url).port) as proxy, ThreadPoolExecutor() as pool:
        far = Client(f"127.0.0.1:{proxy.port}", shop.system.token, retry_for=0, transport=Watched())
        result = pool.submit(far.run, "track", {"order": "far"}, timeout=90)
        wait_until(lambda: len(polls) > 4, what="several requests")
        with proxy.cut():
            assert failed.wait(60)
        [run] = shop.get("/runs", key="far")["items"]
        client.signal(run["run_id"], "scanned", "north")
        assert result.result().output == "north"
        far.close()


def test_a_timeout_names_the_run_which_goes_on(client):
    with pytest.raises(TimeoutError) as late:
        client.run("track", {"order": "late"}, timeout=0.05)
    run_id = pickle.loads(pickle.dumps(late.value)).run_id
    client.signal(run_id, "scanned")
    assert client.result(run_id).status == "completed"


def test_an_event_that_is_on_its_way_is_waited_for_and_an_unknown_id_is_not(shop, client):
    run_id = new_id_for(shop.system.environment, "operator")
    with pytest.raises(StillRunning):
        client.result(run_id, timeout=0)
    impatient = Client(shop.url, shop.system.token, retry_for=0.05)
    with impatient, pytest.raises(Unreachable, match="not been admitted"):
        impatient.signal(run_id, "scanned")
    unknown = new_id_for("another-environment", "operator")
    for call in (client.result, client.cancel, lambda run: client.signal(run, "x")):
        with pytest.raises(NotFound, match="No run has the id"):
            call(unknown)


def test_an_erased_runs_result_says_so(shop, client):
    run_id = client.run("ship", {"order": "forget-me"}).run_id
    assert shop.post("/erasures", json={"key": "forget-me", "agents": ["ship"]}).json()["ok"]
    assert client.result(run_id, timeout=0).error == "the run was erased"


def test_each_mistake_has_its_message(shop, client):
    done = client.run("ship", {"order": "done"})
    mistakes = [
        (lambda: client.send("shop", {}), NotFound, "Did you mean 'ship'"),
        (lambda: client.send("ship", "x" * 2_000_000), UsageError, "larger than"),
        (lambda: client.send("ship", object()), TypeError, "cannot be sent as JSON"),
        (lambda: client.send("ship", {}, idempotency_key="a\n"), UsageError, "idempotency key"),
        (lambda: client.cancel(f"{done.run_id}/signals/x"), UsageError, "id of a run"),
        (lambda: client.result(".."), NotFound, "No run has the id"),
        (lambda: client.cancel(done), Conflict, "is completed"),
        (lambda: client.signal(done, "x"), Conflict, "takes no signal"),
        (lambda: Client(shop.url, "wrong").send("ship", {}), NotAllowed, "not valid"),
        (lambda: Client(shop.url, " "), UsageError, "no token"),
        (lambda: Client("kafka://broker", "t"), UsageError, "address"),
        (lambda: Client(f"{shop.url}/runs", shop.system.token).result("x"), UsageError, "address"),
    ]
    for call, kind, words in mistakes:
        with pytest.raises(kind, match=words):
            call()


def test_with_no_node_a_call_gives_up_and_names_its_key():
    with Client(f"127.0.0.1:{free_port()}", "token", retry_for=0.05) as client:
        with pytest.raises(Unreachable, match="did not answer") as failure:
            client.run("ship", {})
        assert failure.value.idempotency_key in str(failure.value)
        with pytest.raises(Unreachable):
            client.result("0" * 32)


def test_the_async_client_sends_while_many_calls_wait(shop):
    async def main():
        async with AsyncClient(f"{shop.url}/api/v1/", f"{shop.system.token}\n") as client:
            sent = await client.send("track", {"order": "async"})
            waiting = [asyncio.create_task(client.result(sent)) for _ in range(110)]
            shipped = await client.run("ship", {"order": "async"})
            await client.signal(sent, "scanned", shipped.key)
            other = await client.send("track", {"order": "other"})
            await client.cancel(other)
            assert (await client.result(other)).status == "cancelled"
            return {result.output for result in await asyncio.gather(*waiting)}

    assert asyncio.run(main()) == {"async"}


def test_it_finds_the_folders_node_and_imports_none_of_the_runtime(shop, tmp_path):
    (tmp_path / ".keylane").mkdir()
    (tmp_path / ".keylane/env").write_text(
        f"KEYLANE_HTTP_ADDRESS={urlsplit(shop.url).netloc}\nKEYLANE_API_TOKEN={shop.system.token}\n"
    )
    program = """
import sys
from keylane import AsyncClient, Client
print(Client().run("ship", {"order": "own"}).status, *sys.modules)
"""
    status, *modules = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env={}, text=True
    ).split()
    assert status == "completed"
    runtime = "confluent_kafka psycopg fastapi pydantic_ai keylane.engine keylane.journal"
    assert not {*runtime.split(), "keylane.store", "keylane.agents"} & {*modules}


def test_a_send_token_reaches_the_runs_that_it_sent_and_no_others(shop, client):
    with Client(shop.url, SENDERS["web"]) as web, Client(shop.url, SENDERS["app"]) as app:
        event = {"order": "shared"}
        ours, theirs = (each.send("archive", event, idempotency_key=1) for each in (web, app))
        assert len({ours, theirs, client.send("archive", event, idempotency_key=1)}) == 3
        assert web.send("archive", event, idempotency_key=1) == ours
        [found] = shop.get("/search", text="sender/web/1")["runs"]["items"]
        assert found["run_id"] == ours.run_id
        for call in (web.result, lambda run: web.signal(run, "go")):
            with pytest.raises(NotFound, match="sent no run"):
                call(theirs)
        with pytest.raises(NotAllowed):
            web.cancel(ours)

        tracked = web.send("track", {"order": "web"})
        web.signal(tracked, "scanned", 7)
        result = web.result(tracked)
        assert (result.output, result.context["sent_by"]) == (7, "web")
        assert shop.client(SENDERS["web"]).get(f"/api/v1/runs/{tracked.run_id}").status_code == 200


def test_a_send_token_gets_the_answer_of_a_collecting_run_only_if_it_sent_that(shop):
    with Client(shop.url, SENDERS["web"]) as web, Client(shop.url, SENDERS["app"]) as app:
        busy = web.send("chat", {"order": "c", "text": "wait", "hold": True})
        shop.run(busy.run_id, "waiting")
        web.send("chat", {"order": "c", "text": "1"})
        second = web.send("chat", {"order": "c", "text": "2"})
        third = app.send("chat", {"order": "c", "text": "3"})
        web.signal(busy, "go")
        assert web.result(second).output == ["1", "2", "3"]
        theirs = app.result(third)
        assert (theirs.status, theirs.output) == ("cancelled", None)
