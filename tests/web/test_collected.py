"""A collected run as its senders and an operator see it, and erasing a person from one."""

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.chats import Chats, Held
from support.delivery import call
from support.provider import says
from support.system import LONG_LEASE
from support.waiting import wait_until

from keylane.operations.erasure import erasing
from keylane.operations.erasure.finishing import finish
from keylane.operations.retention import sweep
from keylane.store.sql import SQL

# Only a full run starts, so no test depends on how soon its events come.
RULE = {"key": "room", "on_conflict": "collect", "debounce": 600, "max_events": 4}
TEXTS = ["hi", "my parcel", "is late", "number 5"]
TOOL = """
    from keylane import tool

    @tool(read_only=True)
    def texts(payload: dict):
        return [each["text"] for each in payload["_events"]]
"""
JSON = {"Content-Type": "application/json"}


def echo(request):
    return says(" | ".join(each["text"] for each in json.loads(request.texts[-1])["_events"]))


@pytest.fixture(scope="module")
def chats(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("collected")) as chats:
        chats.write({"tools/t.py": TOOL})
        chats.llm("support", concurrency=RULE, subject="who", session={"key": "input.room"})
        chats.script("support", echo)
        chats.agent("apart", "", tool_name="t.texts", concurrency=RULE, isolation="process")
        restarting = {"key": "room", "on_conflict": "collect", "restart": True}
        chats.llm("eager", concurrency=restarting)
        chats.start(env=LONG_LEASE)
        yield chats


class Room:
    def __init__(self, chats):
        self._chats, self.name = chats, secrets.token_hex(6)

    def says(self, *people):
        """Each person's text is their name. Returns once the events are in their runs."""
        sent = [self._chats.ask("support", room=self.name, who=it, text=it) for it in people]
        for each in sent:
            each.show()
        return sent


@pytest.fixture
def room(chats):
    return Room(chats)


def people(count):
    return [f"person-{secrets.token_hex(6)}" for _ in range(count)]


def stored(chats, text):
    query = (
        "select body from journal where strpos(body, %(text)s) > 0 "
        "union all select body from session_turns where strpos(body, %(text)s) > 0"
    )
    return chats.db.execute(query, {"text": text}).fetchall()


def erase(chats, person):
    erased = erasing.erase(chats.settings, chats.db, person, "ana", patience=60)
    assert erased.ok, erased.message
    assert stored(chats, person) == []
    return erased


def page(chats, run_id):
    status, text = chats.nodes[0].get(f"/runs/{run_id}", chats.token)
    assert status == 200
    return text


def test_every_sender_gets_the_one_answer(chats):
    events = "\n".join(json.dumps({"room": "r", "text": text}) for text in TEXTS)
    answers = chats.json("send", "support", "--file", "-", "--wait", input=events)
    assert [each["output"] for each in answers] == [" | ".join(TEXTS)] * 4
    [run_id] = {each["run_id"] for each in answers}

    first, *absorbed = [each["run_id"] for each in chats.json("runs", "show", run_id)["events"]]
    assert (first, len(absorbed)) == (run_id, 3)
    assert all(f'href="/runs/{each}"' in page(chats, run_id) for each in absorbed)
    assert f'href="/runs/{run_id}"' in page(chats, absorbed[0]).partition("Collected into")[2][:200]
    results = {each["run_id"]: each for each in chats.results(4)}
    assert [results[each]["context"]["collected_into"] for each in absorbed] == [run_id] * 3

    def verdicts():
        return [chats.verdicts().get(each, {}).get("verdict") for each in (run_id, *absorbed)]

    wait_until(lambda: verdicts() == ["unverified", *["cancelled"] * 3], "their verdicts")
    found = call(chats, "GET", "/search/payloads?text=parcel&since=1h")[1]["runs"]
    paths = {each["run_id"]: each["path"] for each in found}
    assert paths == {run_id: "_events.1.text", absorbed[0]: "text"}


def test_requests_that_wait_get_the_answer_of_an_isolated_tool(chats):
    def send(text):
        return call(chats, "POST", "/agents/apart/events?wait=80", {"room": 1, "text": text}, JSON)

    with ThreadPoolExecutor(4) as pool:
        (status, answer), *others = pool.map(send, TEXTS)
    assert (status, sorted(answer["output"])) == (200, sorted(TEXTS))
    assert others == [(status, answer)] * 3


def test_the_sender_of_a_restarted_run_gets_the_answer_of_the_next(chats):
    slow = Held(says("stale"))
    chats.script("eager", [slow, echo])

    def send(text):
        return call(chats, "POST", "/agents/eager/events?wait=80", {"room": 1, "text": text}, JSON)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(send, "hi")
        slow.asked()
        status, answer = send("my parcel")
        slow.release()
    assert (status, answer["output"]) == (200, "hi | my parcel")
    assert first.result() == (status, answer)


def test_a_person_leaves_a_run_that_waits_and_the_others_are_answered(chats, room):
    ana, ben, cem, dia = people(4)
    first, *_ = room.says(ana, ben, cem)
    wait_until(lambda: len(first.show()["events"]) == 3)
    assert erase(chats, ben).runs == 1
    room.says(dia)
    assert first.result()["output"] == f"{ana} | {cem} | {dia}"


def test_other_peoples_events_outlive_the_run_of_an_erased_person(chats, room):
    ana, ben, cem = people(3)
    first, second, third = room.says(ana, ben, cem)
    third.reaches("cancelled")
    erase(chats, ana)
    heir = second.show()["collected_into"]
    assert heir != first.run_id
    [result] = wait_until(lambda: [each for each in chats.results() if each["run_id"] == heir])
    assert result["output"] == f"{ben} | {cem}"


def test_a_run_that_has_read_a_persons_event_is_erased_with_its_retry(chats, room):
    everybody = people(4)
    first, *_ = room.says(*everybody)
    first.reaches("completed")
    linked = call(chats, "POST", f"/runs/{first.run_id}/reopen")[1]["run_id"]
    wait_until(lambda: call(chats, "GET", f"/runs/{linked}")[1].get("status") == "completed")
    assert erase(chats, everybody[1]).runs == 3


@pytest.mark.parametrize("count", [3, 4])
def test_an_event_that_was_on_its_way_is_followed_into_its_run(chats, room, count):
    everybody = people(count)
    first, second, *_ = room.says(*everybody)
    second.reaches("cancelled")
    first.reaches("completed" if count == 4 else "queued")
    chats.db.execute(SQL["begin_erasure"], {"by": "ana", "topics": "[]", "ids": [second.run_id]})
    wait_until(lambda: finish(chats.db, chats.artifacts) or not stored(chats, everybody[1]))
    assert call(chats, "GET", f"/runs/{first.run_id}")[0] == (404 if count == 4 else 200)


def test_each_person_of_a_turn_is_found_after_retention(chats, room):
    everybody = people(4)
    first, *_ = room.says(*everybody)
    first.judged("unverified")

    def swept():
        sweep(chats.db, chats.artifacts, 0, threading.Event())
        return len(stored(chats, everybody[2])) == 1

    wait_until(swept, "only the session's turn to be left")
    erase(chats, everybody[2])
