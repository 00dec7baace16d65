"""Today's code reads every record and row that the release stored, and loses no field of them."""

import json
from collections import defaultdict

import msgspec
import pytest
from upgrade.samples import ENVIRONMENT, SAMPLES, as_bytes, records, rows

from keylane.artifacts.store import Artifacts
from keylane.health import aggregator
from keylane.journal.entries import Artifact, Decision, Row, decode_journal
from keylane.journal.record import Record
from keylane.lanes import rules
from keylane.messages.commands import Command
from keylane.messages.conversations import Turn
from keylane.messages.dispatch import Dispatch
from keylane.messages.events import ENVELOPE_HEADER, Envelope
from keylane.messages.reading import read_receipt
from keylane.messages.results import Result
from keylane.messages.verdicts import Verdict
from keylane.router.position_records import Position, Start
from keylane.settings import settings_from
from keylane.store.migrate import migrations
from keylane.store.outbox import OutboxRecord
from keylane.streams.stage import _POSITION_KEY, _StagePosition


def values(topic, where=lambda record: True):
    return [record["value"] for record in records(topic) if record["value"] and where(record)]


def column(table, name):
    return [row[name] for row in rows(table) if row[name]]


def is_position(record):
    return as_bytes(record["key"]) == _POSITION_KEY


def changelog(topic):
    stored = values(topic, lambda record: not is_position(record))
    return [json.dumps(json.loads(value)[3]) for value in stored]


def in_outbox(topic):
    parcels = (bytes.fromhex(parcel.removeprefix("\\x")) for parcel in column("outbox", "parcel"))
    outgoing = (
        each for p in parcels for each in msgspec.msgpack.decode(p, type=OutboxRecord).records
    )
    return [value for name, _, value in outgoing if name == topic]


FORMATS = {
    "envelopes": (
        Envelope,
        lambda: [dict(r["headers"])[ENVELOPE_HEADER] for r in records("events")],
    ),
    "commands": (Command, lambda: values("commands") + in_outbox("commands")),
    "dispatch": (Dispatch, lambda: values("dispatch")),
    "results": (Result, lambda: values("results")),
    "verdicts": (Verdict, lambda: values("verdicts") + column("verdicts", "body")),
    "starts": (Start, lambda: values("positions", lambda record: record["partition"] == 0)),
    "positions": (Position, lambda: values("positions", lambda record: record["partition"] == 1)),
    "changelog positions": (
        _StagePosition,
        lambda: values("lanes", is_position) + values("evidence", is_position),
    ),
    "lanes": (rules.Row, lambda: changelog("lanes")),
    "evidence": (aggregator.EvidenceRow, lambda: changelog("evidence")),
    "journals": (Row, lambda: column("journal", "body")),
    "decisions": (Decision, lambda: column("waits", "decision") + column("signals", "decision")),
    "turns": (Turn, lambda: column("session_turns", "body") + column("sessions", "summary")),
}


def keeps(stored, read):
    """Whether all that was stored is in what was read. A format may have gained fields since."""
    if isinstance(stored, dict):
        return all(name in read and keeps(value, read[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return len(read) >= len(stored) and all(map(keeps, stored, read))
    return stored == read


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_whole(name):
    kind, find = FORMATS[name]
    found = find()
    assert found
    for stored in found:
        read = msgspec.json.encode(msgspec.json.decode(stored, type=kind))
        assert keeps(json.loads(stored), json.loads(read)), (stored, read)


def test_receipts_are_read_whole():
    kinds = set()
    for stored in [*map(as_bytes, values("health")), *in_outbox("health")]:
        read = json.loads(msgspec.json.encode(read_receipt(stored)))
        assert keeps(json.loads(stored), read), (stored, read)
        kinds.add(read["kind"])
    assert kinds >= {"status", "progress", "wait", "effect", "deliverable"}


def test_every_journal_folds_to_its_runs_state():
    journals = defaultdict(list)
    for row in sorted(rows("journal"), key=lambda row: row["n"]):
        journals[row["run_id"]].append(row["body"])
    folded = {}
    for run_id, bodies in journals.items():
        record = Record(decode_journal(bodies))
        assert not record.quarantine
        folded[run_id] = "cancelled" if record.dismissed else record.ended and record.ended.status
    assert folded == {row["run_id"]: row.get("status") for row in rows("live") + rows("ended")}


def test_the_samples_hold_every_kind_of_record():
    def kinds(documents):
        return {json.loads(document)["type"] for document in documents}

    journals = column("journal", "body")
    entries = {entry["type"] for body in journals for entry in json.loads(body).get("entries", ())}
    assert entries == {
        *("started", "asked", "advanced", "opened", "closed", "finished", "suspended"),
        *("timed_out", "delivered", "ended", "inherited", "rewritten"),
    }
    assert kinds(journals) == {"admit", "dismiss", "checkpoint", "note"}
    assert kinds(FORMATS["commands"][1]()) == {"submit", "finish"}
    assert kinds(values("dispatch")) == {"admit", "release", "dismiss", "duplicate"}
    assert {json.loads(row)[0] for row in changelog("lanes")} == {"lane", "queued", "seen"}
    assert all(path.stat().st_size for path in SAMPLES.glob("t*/*.jsonl"))


def test_artifacts_are_found_by_their_stored_references():
    artifacts = Artifacts(
        settings_from(
            {"KEYLANE_ENVIRONMENT": ENVIRONMENT, "KEYLANE_ARTIFACTS": "artifacts"}, SAMPLES
        )
    )
    references = []
    for body in column("journal", "body"):
        json.loads(body, object_hook=lambda value: references.append(Artifact.parse(value)))
    texts = {json.loads(artifacts.read_bytes(each)) for each in filter(None, references)}
    assert texts == {"A line of a long text.\n" * 3000}


def test_the_released_migrations_are_unchanged():
    released = [migrations()[row["version"]].decode() for row in rows("migrations")]
    assert len(released) == 7
    assert (SAMPLES / "schema.sql").read_text().endswith("\n".join(released))
