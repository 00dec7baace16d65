"""The index of dead letters, their marks and their expiry, with no node running."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.waiting import wait_until
from typer.testing import CliRunner

from keylane.cli.main import app
from keylane.clock import to_datetime
from keylane.messages.dead_letters import Letter
from keylane.operations.letters import index, indexing, marks, settling
from keylane.operations.letters.expiry import read_expiry
from keylane.operations.letters.indexing import catch_up
from keylane.operations.letters.settling import Choice
from keylane.operations.letters.topic import stored_letters
from keylane.store.database import connect
from keylane.store.migrate import migrate
from keylane.streams import clients, topics

HEADERS = {"keylane-topic": "orders", "keylane-role": "router", "keylane-agent": "ship"}


@pytest.fixture
def db(system):
    topics.ensure_topics(system.settings)
    migrate(system.settings)
    with connect(system.settings) as db:
        yield db


def add(system, values, **options):
    system.produce("dead-letters", values, headers=HEADERS, partition=0, **options)


def listed(system, db):
    catch_up(system.settings, db, final=True)
    return [(each.preview, each.state) for each in index.list_letters(db, settled=True)]


def live_marks(system):
    latest = {
        m.key(): m for m in clients.read_to_end(system.settings, system.settings.topic("replays"))
    }
    return sorted(marks.marked_place(m).place for m in latest.values() if m.value())


def remake(system, name):
    topic = system.settings.topic(name)
    system.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in system.admin.list_topics().topics)
    topics.ensure_topics(system.settings, replace_lost=True)
    vars(system).pop("_producer")


def settle_three(system, db):
    add(system, [b"dismissed", b"erased", b"open"])
    settling.dismiss(system.settings, db, Choice(["0-0"]), "me")
    settling.hide_letters(system.settings, db, [index.get_letter(db, 0, 1)[0]])


def test_neither_a_row_nor_a_mark_outlives_its_letter(system, db):
    settle_three(system, db)
    assert live_marks(system) == [0, 1]
    topics.trim(system.admin, {(system.settings.topic("dead-letters"), 0): 2})
    assert listed(system, db) == [("open", "open")]
    assert (live_marks(system), db.execute("select place from letters").fetchall()) == ([], [(2,)])


def test_marks_do_not_pass_to_the_letters_of_a_remade_topic(system, db):
    settle_three(system, db)
    remake(system, "dead-letters")
    add(system, [b"a", b"b", b"c", b"d"])
    assert listed(system, db) == [(name, "open") for name in "abcd"]
    assert live_marks(system) == []


def test_a_letter_stays_erased_when_either_store_forgets(system, db):
    settle_three(system, db)
    db.execute("delete from letters; update letter_position set position = '{}'")
    assert listed(system, db) == [("dismissed", "dismissed"), ("open", "open")]
    remake(system, "replays")
    assert listed(system, db) == [("dismissed", "open"), ("open", "open")]
    assert [each.value for each in stored_letters(system.settings)] == [b"dismissed", b"open"]


def test_only_what_is_new_is_read(system, db, monkeypatch):
    add(system, [b"%d" % n for n in range(1200)])
    catch_up(system.settings, db)
    read, read_batches = [], clients.read_batches

    def counting(*arguments, **options):
        for batch in read_batches(*arguments, **options):
            read.extend(each for each in batch if each.topic().endswith("dead-letters"))
            yield batch

    monkeypatch.setattr(clients, "read_batches", counting)
    table = CliRunner().invoke(app, ["dead-letters", "list"], env=system.env)
    assert (len(table.stdout.splitlines()), "has 1,200" in table.stderr) == (101, True)
    assert read == []
    with settling.replay(system.settings, db, Choice(["0-1199"]), "me"):
        assert [each.value() for each in read] == [b"1199"]

    with settling.replay(system.settings, db, Choice(), "me") as done:
        assert sum(map(len, done)) == 1199
    assert [m.value() for m in system.messages("events", 1200)][1:] == [
        b"%d" % n for n in range(1199)
    ]
    assert index.count_letters(db) == 0


def test_a_process_that_is_overtaken_goes_on_from_the_others_position(system, db, monkeypatch):
    add(system, [b"a", b"b"])
    terms_of = indexing.terms_of

    def overtaken(*arguments):
        monkeypatch.undo()
        settling.dismiss(system.settings, db, Choice(["0-0"]), "me")
        return terms_of(*arguments)

    monkeypatch.setattr(indexing, "terms_of", overtaken)
    assert listed(system, db) == [("a", "dismissed"), ("b", "open")]


def test_a_topic_that_never_expired_changes_only_when_a_person_agrees(system, db):
    def expire(*options):
        return CliRunner().invoke(app, ["dead-letters", "expire", *options], env=system.env)

    settings, now = system.settings, datetime.now(UTC)
    assert read_expiry(settings).of(now) == now + timedelta(days=30, hours=1)
    topics.set_config(system.admin, settings.topic("dead-letters"), "retention.ms", "-1")
    wait_until(lambda: read_expiry(settings).of(now) is None)
    add(system, [b"old"], timestamp=int((now - timedelta(days=31)).timestamp() * 1000))
    add(system, [b"new"])

    topics.ensure_topics(settings)
    assert json.loads(expire("--dry-run", "--json").stdout)["count"] == 1
    assert "which would go: 1. Nothing was changed" in str(expire().exception)
    assert read_expiry(settings).retention is None
    assert expire("--yes").exit_code == 0
    wait_until(lambda: read_expiry(settings).retention == timedelta(days=30))


@given(st.integers(-1, 2**42), st.integers(), st.integers(0, 999), st.integers(0, 2**59))
def test_a_cursor_gives_back_its_letters_rank(at, source_offset, part, place):
    fields = dict.fromkeys(Letter.__struct_fields__) | {"offset": source_offset}
    letter = Letter(**fields | {"letter_id": f"{part}-{place}", "at": to_datetime(at * 1000)})
    assert marks.FIRST < marks.parse_cursor(marks.cursor_of(letter)) == marks.rank_of(letter)
