"""Carries emitted records from PostgreSQL to users' topics, each topic at its own pace."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from keylane import metrics
from keylane.clock import SECOND
from keylane.journal import emits
from keylane.journal.changes import Emit
from keylane.messages.dead_letters import EMIT_ROLE
from keylane.messages.receipts import Delivery
from keylane.operations.queries import rows_of
from keylane.router.tallies import Tally
from keylane.scrubbing import scrub
from keylane.store.database import Database
from keylane.store.outbox import outbox_record
from keylane.store.reconnect import DatabaseService
from keylane.store.sql import SQL
from keylane.streams import clients, topics
from keylane.transfer.emit_writer import EmitWriter, Waiting

IDLE_POLL, BUSY_POLL = 0.5, 0.05  # seconds, without a writer and with one
MAX_WRITERS = 32  # each has a producer, with a thread and a connection for every broker
KEEP_SECONDS = 300  # for which an idle writer is kept
TURN_SECONDS = 5  # after which a busy writer makes way for a topic that has none
MAX_RETRY_SECONDS = 10
_LAST_SECONDS = 3  # for what is left when the node stops
_FORGET_EVERY = 3600
_TELL_EVERY = 1


@dataclass
class _Topic:
    """One that this node holds."""

    name: str
    used_at: float
    writer: EmitWriter | None = None
    opened_at: float = 0
    work: "Future[Tally] | None" = None
    writing: bool = False  # its work is a batch
    failures: int = 0
    retry_at: float = 0


class Emitter(DatabaseService):
    """It stays ready while a topic takes no records, as an outbound connector does."""

    name = "emit"

    def serve(self, db: Database, stop: threading.Event) -> None:
        self._db, self._holder = db, uuid.uuid4().hex
        self._topics: dict[str, _Topic] = {}
        self._asked: set[str] = set()
        self._admin: AdminClient | None = None
        self._renew_at, self._forget_at = 0.0, time.monotonic() + _FORGET_EVERY
        self._tell_at = 0.0
        try:
            while not stop.is_set():
                self._round()
                self.ready = True
                self._pause(stop)
            deadline = time.monotonic() + _LAST_SECONDS
            while self._round() and time.monotonic() < deadline:
                self._pause(stop)
            if self._topics:
                rows_of(db, "release_emit_topics", holder=self._holder)
        finally:
            for name in list(self._topics):
                self._drop(name)

    def _pause(self, stop: threading.Event) -> None:
        if working := [topic.work for topic in self._topics.values() if topic.work]:
            wait(working, BUSY_POLL, FIRST_COMPLETED)
        else:
            stop.wait(BUSY_POLL if self._writers() else IDLE_POLL)

    def _round(self) -> bool:
        """Says whether anything is on its way."""
        if time.monotonic() > self._tell_at:
            self._tell_heirs()
        for topic in self._topics.values():
            if topic.work and topic.work.done():
                self._collect(topic, topic.work)
        waiting = [name for (name,) in self._db.execute(SQL["topics_with_emits"])]
        self._hold(waiting)
        now = time.monotonic()
        mine = [self._topics[name] for name in waiting if name in self._topics]
        due = [topic for topic in mine if not topic.work and topic.retry_at <= now]
        self._open([topic for topic in due if not topic.writer], set(waiting))
        for topic in due:
            if topic.writer and not topic.work:
                self._write(topic, topic.writer)
        if now > self._forget_at:
            self._forget_at = now + _FORGET_EVERY
            rows_of(self._db, "forget_emits", age=int(self._settings.retention_days * 86400e6))
        return any(topic.work for topic in self._topics.values())

    def _hold(self, waiting: list[str]) -> None:
        """Take the topics that no live node has, and keep those that are in use here."""
        now, lease = time.monotonic(), self._settings.lease_seconds * 0.6
        if now < self._renew_at and self._asked.issuperset(waiting):
            return
        in_use = (t.name for t in self._writers() if t.work or now < t.used_at + KEEP_SECONDS)
        self._asked, self._renew_at = {*waiting, *in_use}, now + min(lease / 3, 2)
        terms = {"holder": self._holder, "lease": int(lease * SECOND), "topics": [*self._asked]}
        held = dict(rows_of(self._db, "hold_emit_topics", **terms)) if self._asked else {}
        for name in self._topics.keys() - held.keys():
            self._drop(name)
        for name, count in held.items():
            self._topics.setdefault(name, _Topic(name, now))
            metrics.CONSUMER_LAG.labels(EMIT_ROLE, name).set(count)

    def _drop(self, name: str) -> None:
        """Work that is under way may still commit. The next writer learns of that from Kafka."""
        del self._topics[name]
        metrics.forget_topic(EMIT_ROLE, name)
        with suppress(KeyError):
            metrics.TOPIC_BLOCKED.remove(EMIT_ROLE, name)

    def _writers(self) -> list[_Topic]:
        return [topic for topic in self._topics.values() if topic.writer]

    def _open(self, wanted: list[_Topic], waiting: set[str]) -> None:
        """A topic that is missing is given no writer, so any number of them may wait."""
        if not wanted or not self._make_room(waiting):
            return
        if self._admin is None:
            self._admin = clients.admin(self._settings)
        self._admin.poll(0)
        answers = topics.describe(self._admin, [topic.name for topic in wanted])
        for topic in wanted:
            try:
                answers[topic.name].result()
            except KafkaException as failure:
                if failure.args[0].code() < KafkaError.UNKNOWN:  # another node may reach Kafka
                    raise
                self._refused(topic, failure.args[0])
                continue
            if self._make_room(waiting):
                topic.writer = EmitWriter(self._settings, topic.name)
                topic.opened_at = topic.used_at = time.monotonic()
                topic.work, topic.writing = _in_thread(topic.writer.open), False

    def _make_room(self, waiting: set[str]) -> bool:
        if len(writers := self._writers()) < MAX_WRITERS:
            return True
        since = time.monotonic() - TURN_SECONDS
        free = [t for t in writers if not t.work and (t.name not in waiting or t.opened_at < since)]
        if free:
            min(free, key=lambda topic: topic.used_at).writer = None
        return bool(free)

    def _write(self, topic: _Topic, writer: EmitWriter) -> None:
        asked = {"topic": topic.name, "limit": writer.room}
        rows = self._db.execute(SQL["next_emits"], asked, binary=True)
        if batch := [Waiting(Emit(*row[:6]), *row[6:]) for row in rows]:
            topic.work, topic.writing = _in_thread(partial(writer.write, batch)), True
            topic.used_at = time.monotonic()

    def _collect(self, topic: _Topic, work: "Future[Tally]") -> None:
        topic.work = None
        try:
            tally = work.result()
        except KafkaException as failure:
            self._refused(topic, failure.args[0])
            return
        self._settle(tally)
        if topic.writing:
            topic.failures = 0
            metrics.TOPIC_BLOCKED.labels(EMIT_ROLE, topic.name).set(0)
            rows_of(self._db, "note_refusal", topic=topic.name, refusal=None)

    def _settle(self, tally: Tally) -> None:
        ids = [*tally.written, *tally.rejected]
        if ids and (left := rows_of(self._db, "name_emits", ids=ids)):
            receipts = [
                emits.receipt(Emit(*row), "rejected", row.id in tally.keyless)
                if row.id in tally.rejected
                else emits.receipt(Emit(*row), "written")
                for row in left
            ]
            refused = {"rejected": tally.rejected, "keyless": tally.keyless}
            rows_of(self._db, "settle_emits", ids=ids, receipts=outbox_record(receipts), **refused)
            if tally.rejected:  # before a later record's receipt could say that none is left
                self._tell_heirs()

    def _tell_heirs(self) -> None:
        """Give retries and reopenings the receipts of the records that they have inherited."""
        self._tell_at = time.monotonic() + _TELL_EVERY
        if not (rows := rows_of(self._db, "news_for_heirs")):
            return
        news: dict[bool | None, tuple[Delivery, ...]] = {
            None: ("written",),
            True: ("rejected",),
            False: ("written", "replayed"),
        }
        receipts = [
            emits.receipt(Emit(*row[:5]), delivery, row.keyless)
            for row in rows
            if row.kept
            for delivery in news[row.rejected]
        ]
        told = {"ids": [row.id for row in rows], "run_ids": [row.run_id for row in rows]}
        rejected = [bool(row.rejected) for row in rows]
        rows_of(self._db, "tell_heirs", **told, rejected=rejected, receipts=outbox_record(receipts))

    def _refused(self, topic: _Topic, error: KafkaError) -> None:
        topic.writer, topic.failures = None, topic.failures + 1
        topic.retry_at = time.monotonic() + min(topic.failures / 2, MAX_RETRY_SECONDS)
        cause = scrub(error.str())
        metrics.TOPIC_BLOCKED.labels(EMIT_ROLE, topic.name).set(1)
        event = "A topic takes no emitted records; they wait for it"
        clients.problems.report((event, topic.name), event, topic=topic.name, cause=cause)
        rows_of(self._db, "note_refusal", topic=topic.name, refusal=cause)


def _in_thread(call: Callable[[], Tally]) -> "Future[Tally]":
    """A daemon, unlike an executor's thread, does not keep the process from ending."""
    done: Future[Tally] = Future()

    def run() -> None:
        try:
            done.set_result(call())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="emit", daemon=True).start()
    return done
