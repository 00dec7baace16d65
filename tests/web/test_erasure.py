"""Erasing a person: a marker is planted, and then looked for in every store."""

import json
import os
import pty
import re
import secrets
import subprocess
import threading
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect
from psycopg import sql
from support.backups import delete_topics
from support.chromium import card, press
from support.nodes import environ
from support.provider import Provider, calls, says
from support.shop import OWNERS, PROJECT, Shop
from support.system import LONG_LEASE, System
from support.waiting import wait_until, wait_until_blocking

from keylane.artifacts.store import Artifacts
from keylane.lanes.keys import lane_id
from keylane.operations.erasure import erasing
from keylane.operations.erasure.finishing import sweep_erased
from keylane.operations.letters import settling
from keylane.operations.letters.settling import Choice
from keylane.operations.letters.topic import records, stored_letters
from keylane.operations.retention import sweep
from keylane.store.database import connect
from keylane.store.sql import SQL
from keylane.streams import clients, topics

FILES = {
    "agents/crm/_defaults.yaml": "subject: customer.id\nmax_concurrent_runs: 5",
    "agents/crm/note.yaml": """
        name: note
        description: Files a note.
        type: tool
        tool_name: crm.note
        concurrency: {key: order}
        health: {deliverable: crm.filed}
    """,
    "agents/crm/slow.yaml": "name: slow\ndescription: Waits.\ntype: tool\ntool_name: crm.slow",
    "agents/crm/chat.yaml": """
        name: chat
        description: Has a conversation for each ticket.
        model: scripted/echo
        concurrency: {key: order}
        session: {key: input.order}
    """,
    "agents/crm/lobby.yaml": """
        name: lobby
        description: Has one conversation with everybody.
        model: scripted/echo
        session: true
        context_compression: {session_history: {interval: 3, keep_recent_runs: 1}}
    """,
    "agents/crm/teller.yaml": """
        name: teller
        description: Refunds, in conversations that customers share.
        model: scripted/teller
        tools: [crm.repay]
        session: {key: input.order}
        context_compression: {session_history: {interval: 3, keep_recent_runs: 1}}
    """,
    "agents/room.yaml": """
        name: room
        description: Has two keys, and no subject.
        model: scripted/echo
        concurrency: {key: customer.id}
        session: {key: input.order}
    """,
    **{
        f"agents/crm/{name}.yaml": f"name: {name}\ndescription: Helps.\nmodel: scripted/echo\n"
        "session: {scope: shop, key: input.order}"
        for name in ("front", "back")
    },
    "agents/crm/big.yaml": "name: big\ndescription: Files.\ntype: tool\ntool_name: crm.note",
    "agents/memo.yaml": """
        name: memo
        description: Has a session's key, and no other.
        model: scripted/echo
        session: {key: input.order}
    """,
    **{
        f"agents/{name}.yaml": f"name: {name}\ndescription: Helps.\nmodel: scripted/echo\n"
        "session: {scope: desk, key: input.order}"
        for name in ("triage", "expert")
    },
    "agents/desk.yaml": "name: desk\ndescription: All\ntype: sequential\nagents: [triage, expert]",
    "agents/hold.yaml": """
        name: hold
        description: Reserves, and gives that back.
        type: workflow
        workflow: crm.hold
        concurrency: {key: order}
    """,
    "agents/old.yaml": "name: old\ndescription: Has no key.\ntype: tool\ntool_name: crm.note",
    "agents/gone.yaml": """
        name: gone
        description: Will be removed.
        type: tool
        tool_name: crm.note
        concurrency: {key: order}
    """,
    "tools/crm.py": """
        import logging, pathlib, time
        from keylane import PermanentError, progress

        def note(payload: dict) -> dict:
            logging.warning("the project's own line: %s", payload["text"])
            progress(payload["text"], 1)
            if payload.get("refused"):
                raise PermanentError(payload["text"])
            return {"text": payload["text"], "pages": payload["text"] * payload.get("pages", 1)}

        def slow(payload: dict) -> str:
            pathlib.Path(payload["gate"] + ".reached").touch()
            while not pathlib.Path(payload["gate"]).exists():
                time.sleep(0.05)
            return payload["text"] * 10_000

        def repay(file: str, text: str) -> None:
            "Pays back."
            with open(file, "a") as calls:
                print(text, file=calls)
            raise RuntimeError("the line went dead")

        def release(gate: str) -> None:
            pathlib.Path(gate).touch()
    """,
    "workflows/crm.py": """
        from tools.crm import release

        async def hold(run, payload):
            try:
                await run.signal("paid")
            finally:
                await run.call(release, gate=payload["gate"])
    """,
    "checks/crm.py": """
        def filed(output, context):
            return {"passed": "lost" not in context["payload"], "evidence": output["text"]}
    """,
}


def echo(request):
    return says(" ".join(re.findall(r"said-\w+", json.dumps(request.messages[-1:]))) or "Hello.")


GATES = {}  # by a word of the message that waits: whether it has come, and may go on


def teller(request):
    last = json.dumps(request.messages[-1])
    for word, (reached, opened) in GATES.items():
        if word in last:
            reached.set()
            opened.wait(60)
    if "Summarise" in last:
        return echo(request)
    if request.roles[-1] == "user" and (asked := re.search(r"repay (\S+) (said-\w+)", last)):
        name = request.body["tools"][0]["function"]["name"]
        return calls((name, {"file": asked[1], "text": asked[2]}))
    return says("Noted.")


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    env = {"KEYLANE_API_TOKEN_ANA": OWNERS["ana"]} | LONG_LEASE
    folder = tmp_path_factory.mktemp("erasure")
    with Provider() as provider, System(services, folder, env | provider.env) as system:
        for model in ("support", "echo"):
            provider.script(model, echo)
        provider.script("teller", teller)
        system.big = system.topic("big", partitions=1)
        big = f"""
            name: big
            mode: inbound
            config: {{topic: {system.big}, auto_offset_reset: earliest}}
            agents: [big]
            when: input.amount > 0
        """
        system.write({"connectors/big.yaml": big})
        system.notes = system.topic("notes", partitions=1)
        connector = f"""
            name: notes
            mode: inbound
            config: {{topic: {system.notes}, auto_offset_reset: earliest}}
            agents: [note]
            event_id: id
        """
        system.write(PROJECT | FILES | {"connectors/notes.yaml": connector})
        yield Shop(system, system.start())
        assert not any(node.own_tracebacks for node in system.nodes)


@pytest.fixture
def db(shop):
    with connect(shop.system.settings) as db:
        yield db


class Person:
    def __init__(self, id=None):
        self.id = id or f"who-{secrets.token_hex(6)}"
        self.text = f"said-{secrets.token_hex(6)}"

    def says(self, **more):
        return {"customer": {"id": self.id}, "text": self.text, **more}


def tables_with(db, text):
    """From the catalogue, so that a new table is searched too. A row shows its bytes in hex."""
    found = set()
    for (table,) in db.execute(
        "select tablename from pg_tables where schemaname = current_schema()"
    ):
        query = sql.SQL("select from {} t where strpos(t::text, %s) + strpos(t::text, %s) > 0")
        if db.execute(query.format(sql.Identifier(table)), (text, text.encode().hex())).rowcount:
            found.add(table)
    return found


def stores_with(shop, db, text):
    files = (each for each in (shop.system.folder / "artifacts").rglob("*") if each.is_file())
    stored = any(text.encode() in each.read_bytes() for each in files)
    return tables_with(db, text) | ({"artifacts"} if stored else set())


def topics_with(shop, *texts):
    settings = shop.system.settings
    return {
        topic
        for topic in map(settings.topic, topics.REQUIRED)
        for each in clients.read_to_end(settings, topic)
        if any(text in repr((each.key(), each.value(), each.headers())) for text in texts)
    }


def everything_shown(shop, run_ids):
    """Every page and route that needs no more than a run's id."""
    paths = {"/", "/inbox", "/dead-letters", "/erase", "/metrics"}
    paths.update(
        re.findall(r'href="(/[\w/-]*)"', shop.api.get("/").text + shop.api.get("/inbox").text)
    )
    for path, methods in shop.api.get("/api/openapi.json").json()["paths"].items():
        if "get" in methods and set(re.findall(r"{\w+}", path)) <= {"{run_id}"}:
            paths.update(path.replace("{run_id}", run_id) for run_id in run_ids)
    paths.update(f"/runs/{run_id}" for run_id in run_ids)
    paths.update(f"/sessions/{each['session_id']}" for each in shop.get("/sessions")["items"])
    answers = {path: shop.api.get(path) for path in paths}
    assert not {path for path, answer in answers.items() if answer.status_code >= 500}
    return "".join(answer.text for answer in answers.values())


def preview(shop, key, **more):
    answer = shop.post("/erasures/preview", json={"key": key, **more})
    assert answer.status_code == 200, answer.text
    return {each.pop("agent_name"): each for each in answer.json()["agents"]}


def erase(shop, key, **more):
    answer = shop.post("/erasures", json={"key": key, **more})
    assert answer.status_code == 200, answer.text
    return answer.json()


def done(shop, agent, order, status="completed", **payload):
    return shop.run(shop.send(agent, order, **payload), status)["run_id"]


def runs_of(db, text):
    query = "select distinct run_id from journal where strpos(body, %s) > 0 order by 1"
    return [run_id for (run_id,) in db.execute(query, (text,))]


def plant(shop, person):
    """Every kind of thing that Keylane stores. Some agents name the person by key."""
    system, id, text = shop.system, person.id, person.text
    noted = [
        person.says(id=f"{id}-1", order=f"{id}-a", pages=10_000),
        person.says(id=f"{id}-2", order=f"{id}-b", lost=True),
        json.dumps(person.says(id=f"{id}-3"))[:-1].encode(),
    ]
    system.produce(system.notes, noted, key=id)
    failed = shop.send("note", f"{id}-c", **person.says(refused=True))
    waiting, queued = (shop.send("refund", id, text=text) for _ in range(2))
    tracked = [shop.send("track", id, text=text) for _ in range(3)]
    doubted = shop.send("charge", id, text=text)
    chats = [shop.send(agent, id, text=text) for agent in ("support", "memo")]
    chats.append(shop.send("chat", f"ticket-{text}", **person.says()))
    shop.run(failed, "failed")
    shop.run(shop.post(f"/runs/{failed}/retry").json()["run_id"], "failed")
    shop.run(waiting, "waiting"), shop.run(queued, "queued"), shop.run(tracked[1], "cancelled")
    for value in (text, text * 5000):
        assert shop.post(f"/runs/{queued}/signals/early", json=value).status_code == 200
    for run_id in chats:
        shop.run(run_id, "completed")
    shop.verdict(doubted, "uncertain_effect")
    wait_until(lambda: text in str(shop.get("/verdicts", verdict="false_success")), "the check")
    wait_until(lambda: text in str(shop.get("/dead-letters")), "the letter")
    return doubted


def test_a_marker_is_left_only_in_the_topics_that_the_report_names(shop, db):
    ana, ben = Person(), Person()
    doubted, _ = plant(shop, ana), plant(shop, ben)
    everywhere = {
        "journal",
        "ended",
        "signals",
        "session_turns",
        "verdicts",
        "letters",
        "artifacts",
    }
    assert stores_with(shop, db, ana.text) >= everywhere
    assert stores_with(shop, db, ana.id) >= {"live", "ended", "waits", "sessions"}
    run_ids, bens_runs = runs_of(db, ana.text), runs_of(db, ben.text)
    bens_stores = stores_with(shop, db, ben.text)

    found = preview(shop, f" {ana.id}\n")
    counts = {agent: (each["runs"], each["open_runs"]) for agent, each in found.items()}
    assert counts == {
        "note": (4, 0),
        "refund": (2, 2),
        "track": (3, 2),
        "charge": (1, 1),
        **dict.fromkeys(("support", "memo", "chat"), (1, 0)),
    }
    note = found["note"]
    assert (note["matched_by"], note["dead_letters"]) == ("subject customer.id", 1)
    assert note["artifacts"]

    [report] = shop.system.json("erase", "--key", ana.id, "--all-agents", "--yes")
    numbers = "ok", "runs", "cancelled", "sessions", "dead_letters", "unknown_effects"
    assert [report[name] for name in numbers] == [True, 13, 5, 3, 1, 1]
    assert stores_with(shop, db, ana.text) == stores_with(shop, db, ana.id) == set()
    assert not tables_with(db, lane_id("refund", ana.id))
    wait_until(lambda: len([id for id in run_ids if "verdicts" in tables_with(db, id)]) == 1)
    ids_left = {table for id in run_ids if id != doubted for table in tables_with(db, id)}
    assert ids_left <= {"erased_runs", "outbox"}
    shown = everything_shown(shop, [run_ids[0], doubted])
    assert ana.text not in shown
    assert ana.id not in shown
    assert ben.text in shown
    logged = [line for line in shop.node.log.splitlines() if ana.text in line or ana.id in line]
    assert all("the project's own line" in line or "users' code" in line for line in logged)
    assert (stores_with(shop, db, ben.text), runs_of(db, ben.text)) == (bens_stores, bens_runs)

    until = {each["topic"]: datetime.fromisoformat(each["until"]) for each in report["topics"]}
    topic = shop.system.settings.topic
    assert (
        {topic("results"), topic("dead-letters")} <= topics_with(shop, ana.text, ana.id) <= {*until}
    )
    wait = until[topic("results")] - datetime.now(UTC)
    assert timedelta(days=30) < wait < timedelta(days=30, hours=2)
    # The compacted topics end with records that do not have it.
    for name in ("evidence", "verdicts", "lanes"):
        records = clients.read_to_end(shop.system.settings, topic(name))
        latest = repr({each.key(): each.value() for each in records})
        assert ana.text not in latest
        assert ana.id not in latest

    [line] = [it for it in shop.get("/erasures")["items"] if it["runs"] == 13]
    assert line.items() <= report.items()
    assert "was erased" in shop.api.get(f"/api/v1/runs/{run_ids[0]}").text
    assert erase(shop, ana.id, all_agents=True)["erasure_id"] is None

    # Its lanes are free, and a duplicate is still a duplicate.
    again = [ana.says(id=f"{ana.id}-{number}", order=f"{ana.id}-a") for number in (1, 4)]
    shop.system.produce(shop.system.notes, again)
    (
        shop.run(shop.send("track", ana.id), "waiting"),
        shop.run(shop.send("refund", ana.id), "waiting"),
    )
    [only] = wait_until(lambda: runs_of(db, ana.text))
    assert shop.run(only, "completed")["payload"]["id"] == f"{ana.id}-4"


def test_a_sender_who_waits_for_a_duplicate_hears_of_the_erasure(shop):
    ana = Person()
    event = {"json": {"order": ana.id}, "headers": {"idempotency-key": "once"}}
    first = shop.post("/agents/ship/events?wait=60", **event).json()
    erase(shop, ana.id)
    again = shop.post("/agents/ship/events?wait=60", **event).json()
    assert (again["run_id"], again["error"]) == (first["run_id"], "the run was erased")


def test_the_page_erases_what_it_showed_and_an_unknown_effect_can_be_settled(shop, db, page):
    ana = Person()
    doubted, shipped = shop.send("charge", ana.id), done(shop, "ship", ana.id)
    operation = shop.listed("/effects", doubted)["operation_id"]
    page.goto(f"/runs/{doubted}")
    page.get_by_role("link", name="Erase").click()
    expect(page.get_by_label("Key or subject")).to_have_value(ana.id)
    expect(page.locator("#found tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Look in every agent").click()
    expect(page.get_by_text("Several agents have this key")).to_be_visible()
    expect(page.locator("#preview .topics")).to_contain_text(
        re.compile(r"results.*\d{4}-\d\d-\d\d", re.S)
    )
    unseen = done(shop, "label", ana.id)
    press(page, "Erase in all of them")
    page.wait_for_url("**/erase")
    latest = page.locator("#erasures article").first
    expect(latest).to_contain_text("2, 1 cancelled")
    expect(latest.locator(".topics")).to_be_visible()
    assert ana.id not in page.content()
    assert (runs_of(db, ana.id), shop.get("/verdicts", run_id=shipped)["items"]) == ([unseen], [])

    effect = shop.listed("/effects", doubted)
    assert (effect["operation_id"], effect["request"]) == (operation, None)
    shop.verdict(doubted, "uncertain_effect")
    for path in ("/", "/verdicts", "/inbox"):
        assert page.goto(path).ok
    expect(card(page, doubted)).to_contain_text("charge_card")
    press(card(page, doubted), "It did not happen")
    wait_until(lambda: not shop.get("/verdicts", run_id=doubted)["items"], "its verdict to go")
    sweep_erased(db, Artifacts(shop.system.settings), 0)
    assert tables_with(db, doubted) <= {"erased_runs", "outbox"}


def on_a_terminal(system, answer, *arguments):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    try:
        options = {"cwd": system.directory, "env": environ(system.env), "stdin": theirs}
        command = [*system.command, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
    finally:
        os.close(ours), os.close(theirs)


def test_customer_42_is_not_order_42(shop, db):
    system, customer = shop.system, Person(42)
    order = done(shop, "ship", 42)
    note = done(shop, "note", "42", **Person(7).says())
    theirs = [done(shop, "note", "n", **each.says()) for each in (customer, Person("42"))]
    for number in ("4.2e1", "42.0", '"\\u00342"', "420", "42.5"):
        event = f'{{"customer": {{"id": {number}}}, "text": "{customer.text}"}}'
        run_id = shop.post("/agents/note/events", content=event).json()["run_id"]
        theirs += [shop.run(run_id, "completed")["run_id"]]
    *theirs, larger, fraction = theirs

    refused = system.cli("erase", "--key", "42", "--yes")
    assert (refused.returncode, "note, ship" in refused.stderr) == (2, True)
    assert shop.post("/erasures", json={"key": 42}).status_code == 409
    piped = system.cli("erase", "--key", "42", "--agent", "note", input="y\n")
    assert (piped.returncode, "--yes" in piped.stderr) == (2, True)
    assert "subject customer.id" in piped.stdout
    assert on_a_terminal(system, b"\n", "erase", "--key", "42", "--agent", "note").returncode == 1
    [shown] = system.json("erase", "--key", "42", "--dry-run", "--yes")
    assert [(it["agent_name"], it["runs"]) for it in shown["agents"]] == [("note", 5), ("ship", 1)]

    agreed = on_a_terminal(system, b"y\n", "erase", "--key", "42", "--agent", "note")
    assert "Erased 5 runs" in agreed.stdout
    assert re.search(r"\.results .* \d{4}-\d\d-\d\d", agreed.stdout)
    kept = {run_id for (run_id,) in db.execute("select run_id from runs")}
    assert kept >= {order, note, larger, fraction}
    assert kept.isdisjoint(theirs)
    assert system.json("erase", "--history")[0]["runs"] == 5


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"key": " "}, 400),
        ({"key": True}, 422),
        ({"key": "k", "agents": []}, 422),
        ({"key": "k", "agents": ["notes"]}, 404),
        ({"key": "k", "agents": ["note"], "all_agents": True}, 400),
        ({"key": "a\0%_'\\"}, 200),
    ],
)
def test_what_the_route_refuses(shop, body, status):
    assert shop.post("/erasures", json=body).status_code == status
    with shop.client(OWNERS["ana"]) as owner:
        assert owner.post("/api/v1/erasures", json=body).status_code == 403


def test_a_long_key_is_matched_whole(shop, page):
    keys = ["<é&" * 100 + end for end in "ab"]
    first, second = (done(shop, "support", key) for key in keys)
    page.goto(f"/erase?run={first}")
    expect(page.get_by_label("Key or subject")).to_have_value(keys[0])
    press(page, "Erase")
    page.wait_for_url("**/erase")
    assert not preview(shop, keys[0])
    assert preview(shop, keys[1])["support"]["sessions"] == 1
    assert shop.run(second, "completed")


def test_a_run_that_is_executing_is_erased_when_it_ends(shop, db, tmp_path):
    ana, gate, released = Person(), tmp_path / "gate", tmp_path / "released"
    shop.send("slow", "o", **ana.says(gate=str(gate)))
    shop.run(shop.send("hold", ana.id, gate=str(released)), "waiting")
    never = shop.send("hold", ana.id, gate=str(tmp_path / "never"))
    shop.run(never, "queued")
    wait_until((tmp_path / "gate.reached").exists)
    report = erasing.erase(shop.system.settings, db, ana.id, "ana", all_agents=True, patience=0)
    assert (report.ok, "Still stored" in report.message) == (False, True)
    gate.touch()
    wait_until(lambda: erasing.list_erasures(db)[0].runs == 3, "housekeeping")
    wait_until(lambda: not stores_with(shop, db, ana.text) | stores_with(shop, db, ana.id))
    assert (released.exists(), (tmp_path / "never").exists()) == (True, False)


def test_a_late_result_settles_the_effect_and_brings_no_text_back(shop, db, tmp_path):
    ana, gate = Person(), tmp_path / "gate"
    run_id = shop.send("slow", "o", **ana.says(gate=str(gate)))
    wait_until((tmp_path / "gate.reached").exists)
    db.execute(SQL["release_all_workers"])  # its call goes on, in a worker that has lost the run
    assert erasing.erase(shop.system.settings, db, ana.id, "ana").unknown_effects == 1
    gate.touch()
    wait_until(lambda: not shop.get("/effects", agent="slow")["items"], "the late result")
    assert not stores_with(shop, db, ana.text)
    wait_until(lambda: not shop.get("/verdicts", run_id=run_id)["items"], "its verdict to go")


def test_a_deleted_sessions_runs_are_found_through_the_sequence_that_had_them(shop, db, page):
    ana, ben = Person(), Person()
    for person in (ana, ben):
        done(shop, "desk", person.id, text=person.text)
    assert {name: it["sessions"] for name, it in preview(shop, ana.id).items()} == {"desk": 1}
    ids = {it["key"]: it["session_id"] for it in shop.get("/sessions", agent="expert")["items"]}
    page.goto(f"/sessions/{ids[ana.id]}")
    page.get_by_role("link", name="Erase").click()
    expect(page.get_by_label("Key or subject")).to_have_value(ana.id)
    expect(page.locator("#found")).to_contain_text("desk")
    shop.api.delete(f"/api/v1/sessions/{ids[ana.id]}")
    assert erase(shop, ana.id)["runs"] == 1
    assert not stores_with(shop, db, ana.text)
    assert "session_turns" in tables_with(db, ben.text)


def test_a_shared_session_loses_only_their_turns_even_after_retention(shop, db):
    ana, ben, cem = Person(), Person(), Person()
    for person in (ana, ben, cem, ana, ben):  # the third run summarises the first two
        done(shop, "lobby", "o", **person.says())
    done(shop, "chat", f"ticket-{ana.text}", **ana.says())
    done(shop, "chat", ana.id, **cem.says())
    lobby = "select summary, browser_state from sessions where agent = 'lobby'"
    assert ana.text in db.execute(lobby).fetchone()[0]
    db.execute("update sessions set browser_state = %s where agent = 'lobby'", (ana.text,))
    found = preview(shop, ana.id)
    assert [(it["sessions"], it["shared_sessions"]) for it in found.values()] == [(1, 0), (0, 1)]

    sweep(db, Artifacts(shop.system.settings), 0, threading.Event())
    assert not runs_of(db, ana.text)
    report = erase(shop, ana.id, all_agents=True)
    assert (report["sessions"], report["shared_sessions"]) == (1, 1)
    assert not stores_with(shop, db, ana.text)
    assert db.execute(lobby).fetchone() == (None, None)
    assert all("session_turns" in tables_with(db, each.text) for each in (ben, cem))
    assert shop.get("/sessions", agent="chat")["items"]
    done(shop, "lobby", "o", **ben.says())
    erase(shop, ben.id)
    assert not stores_with(shop, db, ben.text)
    assert "session_turns" in tables_with(db, cem.text)


def test_no_unknown_effect_is_repeated_after_an_erasure(shop, db, tmp_path):
    ana, ben, made = Person(), Person(), tmp_path / "calls"

    def repay(person, conversation):
        event = person.says(text=f"repay {made} {person.text}")
        run_id = shop.send("teller", conversation, **event)
        wait_until(lambda: db.execute("select from ended where run_id = %s", (run_id,)).rowcount)

    repay(ben, "both"), repay(ana, "both"), repay(ana, "alone")
    done(shop, "teller", "both", **ben.says())
    assert made.read_text().split() == [ben.text, ana.text, ana.text]
    erase(shop, ana.id)
    assert not stores_with(shop, db, ana.text)
    repay(ben, "both"), repay(ana, "both"), repay(ana, "alone")
    assert made.read_text().split() == [ben.text, ana.text, ana.text]

    for effect in shop.get("/effects", agent="teller")["items"]:
        db.execute("delete from waits where name = %s", (effect["operation_id"],))
    sweep_erased(db, Artifacts(shop.system.settings), 0)
    assert not db.execute("select from erased_doubts").rowcount


@pytest.mark.parametrize("waits_for", ["a reply", "a summary", "nothing"])
def test_the_summary_of_anothers_run_keeps_nothing_of_them(shop, db, waits_for):
    ana, ben = Person(), Person()
    reached, opened = gate = threading.Event(), threading.Event()
    for person in (ana, ben):
        done(shop, "teller", ben.id, **person.says())
    GATES.clear()
    GATES[{"a reply": "third", "a summary": ana.text, "nothing": "no word"}[waits_for]] = gate
    run_id = shop.send("teller", ben.id, **ben.says(text="third"))
    wait_until(reached.is_set) if waits_for != "nothing" else shop.run(run_id, "completed")
    report = erase(shop, ana.id)
    opened.set()
    shop.run(run_id, "completed")
    if waits_for == "a summary":
        assert "1 open run" in report["notes"][0]
        wait_until(lambda: not stores_with(shop, db, ana.text), "housekeeping")
    assert not stores_with(shop, db, ana.text)
    assert report["summaries"] == (waits_for == "nothing")
    assert (report["sessions"], report["shared_sessions"]) == (0, 1)
    assert runs_of(db, ben.text)
    assert shop.api.get(f"/runs/{run_id}").status_code == 200


def test_a_value_under_both_keys_of_an_agent_is_refused(shop, db, page):
    ana, ben = Person(), Person()
    done(shop, "room", ana.id, **ben.says())
    assert preview(shop, ana.id)["room"]["matched_by"] == "session key input.order"
    assert preview(shop, ben.id)["room"]["matched_by"] == "key customer.id"
    done(shop, "room", "another", **ana.says())
    refused = shop.post("/erasures", json={"key": ana.id, "agents": ["room"]})
    assert (refused.status_code, "`subject`" in refused.text) == (409, True)
    page.goto(f"/erase?key={ana.id}")
    expect(page.locator("#preview .warning")).to_contain_text("subject")
    expect(page.locator("#preview button")).to_have_count(0)
    assert erase(shop, ben.id)["runs"] == 1


def test_a_conversation_with_two_agents_is_not_shared_with_anybody(shop):
    ana = Person()
    for agent in ("front", "back"):
        done(shop, agent, "ticket", **ana.says())
    found = preview(shop, ana.id).values()
    assert [(it["sessions"], it["shared_sessions"]) for it in found] == [(1, 0), (1, 0)]


def letters_with(shop, person, count):
    """The connector's `when` fails on them, so each replay sets them aside again."""
    shop.system.produce(shop.system.big, [person.says(amount="x")] * count)
    with connect(shop.system.settings) as db:
        query = "select body from letters where strpos(body, %s) > 0"
        wait_until(lambda: db.execute(query, (person.id,)).rowcount == count)
        return [json.loads(body)["letter_id"] for (body,) in db.execute(query, (person.id,))]


def readable(shop, person):
    return [it for it in stored_letters(shop.system.settings) if person.text.encode() in it.value]


def test_a_running_replay_stops_at_an_erasure_and_leaves_no_letter(shop, db, monkeypatch):
    ana, settings = Person(), shop.system.settings
    first, *ids = letters_with(shop, ana, 4)
    assert shop.post(f"/dead-letters/{first}/replay").status_code == 200
    assert preview(shop, ana.id)["big"]["arriving"] == 0
    sent, commit = [], settling.commit

    def erase_after_the_first(settings, producer, plans):
        commit(settings, producer, plans)
        if plans[0].mark.state == "replayed":
            sent.extend(plans)
            erasure.start()
            erasure.join(60)

    erasure = threading.Thread(target=erasing.erase, args=(settings, db, ana.id, "ana"))
    monkeypatch.setattr(settling, "_BATCH", 1)
    monkeypatch.setattr(settling, "commit", erase_after_the_first)
    with pytest.raises(settling.Overtaken), settling.replay(settings, None, Choice(ids), "ben"):
        pass
    assert len(sent) == 1
    wait_until(lambda: not (readable(shop, ana) or tables_with(db, ana.id)))


def test_a_letter_whose_replay_is_on_its_way_does_not_come_back(shop, db):
    ana, settings = Person(), shop.system.settings
    ids = letters_with(shop, ana, 1)
    shop.node.stop()
    with settling.replay(settings, db, Choice(ids), "ben"):
        erased = erasing.erase(settings, db, ana.id, "ana", patience=0)
    shop.__init__(shop.system, shop.system.start())
    wait_until(lambda: sum(ana.text.encode() in it.value() for it in records(settings)) == 2)
    every, indexed = len([*records(settings)]), "select from letters where present"
    wait_until(lambda: db.execute(indexed).rowcount == every)
    assert not (readable(shop, ana) or tables_with(db, ana.id))
    awaited = "select from erased_runs where removed_at is null and erasure = %s"
    assert not db.execute(awaited, (erased.erasure_id,)).rowcount
    assert db.execute(SQL["count_erasing"]).fetchone() == (0,)


@pytest.mark.outage
def test_a_killed_erasure_completes_and_no_recovery_brings_its_runs_back(shop, db):
    """The last test: it stops the node, and deploys another project."""
    system, ana, ben = shop.system, Person(), Person()
    system.produce(system.notes, [it.says(id=it.id, order="o") for it in (ana, ben)])
    for agent in ("old", "gone", "support"):
        done(shop, agent, ana.id, **ana.says())
    shop.run(shop.send("refund", ana.id, text=ana.text), "waiting")
    shop.run(shop.send("refund", ben.id), "waiting")  # so `dispatch` keeps its records
    wait_until(lambda: len(runs_of(db, ana.text)) == 5 and runs_of(db, ben.text))
    assert "old" not in preview(shop, ana.id)
    shop.node.stop()

    with connect(system.settings) as other, other.transaction():
        other.execute("set local idle_in_transaction_session_timeout = 0")
        other.execute("select from sessions for update")
        command = [*system.command, "erase", "--key", ana.id, "--all-agents", "--yes"]
        with subprocess.Popen(command, cwd=system.directory, env=environ(system.env)) as erasure:
            wait_until_blocking(other, "the erasure")
            erasure.kill()
    assert len(runs_of(db, ana.text)) == 5
    report = erasing.erase(system.settings, db, ana.id, "ana", all_agents=True, patience=0)
    assert (report.runs, report.ok, "outbox" in report.message) == (4, False, True)

    renamed = FILES["agents/old.yaml"].replace("name: old", "name: new\nrenamed_from: old")
    system.write({"agents/old.yaml": f"{renamed}\nsubject: customer.id"})
    (system.directory / "agents/gone.yaml").unlink()
    delete_topics(system, "lanes", "commands", "positions")
    system.json("recover", "--removed", "gone")
    assert len(runs_of(db, ana.text)) == 1

    # An event that is on its way never starts.
    late = Person()
    sent = system.cli("send", "note", json.dumps(late.says())).stdout.split()[-1]
    report = erasing.erase(system.settings, db, late.id, "ana", patience=0)
    assert "1 event had no run yet" in report.notes[0]
    shop = Shop(system, system.start())
    [result] = wait_until(lambda: [each for each in system.results() if each["run_id"] == sent])
    assert (result["status"], result["started_at"]) == ("cancelled", None)
    wait_until(lambda: not stores_with(shop, db, late.text))

    assert list(preview(shop, ana.id)) == ["new"]
    assert erase(shop, ana.id, agents=["old"])["runs"] == 1
    assert stores_with(shop, db, ana.text) == stores_with(shop, db, ana.id) == set()
    assert len(runs_of(db, ben.text)) == 1
