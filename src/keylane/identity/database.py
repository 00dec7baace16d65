"""Whether the schema belongs with the topics, and the beats by which either can tell."""

from typing import NamedTuple, cast

import msgspec
import psycopg
from confluent_kafka.admin import AdminClient

from keylane import clock
from keylane.errors import Mismatch
from keylane.identity.kafka import TopicInfo
from keylane.messages.dispatch import Admit, Dispatch
from keylane.settings import Settings
from keylane.store.database import Database, explained, open_connection, scalar
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.stamps import Beat, Stamp, StampLog

_LOOK_BACK = 100  # offsets before a released schema's position, in which to find a run
_decode: msgspec.json.Decoder[Dispatch] = msgspec.json.Decoder(Dispatch)


class Identity(NamedTuple):
    """The row of the `environment` table."""

    id: str
    beat: int
    confirmed: int  # the highest beat that Kafka is known to have
    restored: bool  # the table is not the one in which the row was written
    checked: bool  # since PostgreSQL last started
    written: bool  # runs have stored something since the last beat


class Discrepancy(NamedTuple):
    reason: str
    lasting: bool = True  # whether to store it, for it might be hidden later


def read_identity(db: Database) -> Identity | None:
    row = db.execute(SQL["read_identity"]).fetchone()
    return Identity(*row) if row else None


def compare(
    before: Identity | None, stamp: Stamp, beat: int, after: Identity | None
) -> Discrepancy | None:
    """`beat` is Kafka's highest. Others go on beating, so the row is read before and after it."""
    if after is None:
        reason = "PostgreSQL has no record of this environment, but Kafka's topics had one."
        return Discrepancy(reason, lasting=False) if beat else None
    if after.id != stamp.id:
        reason = (
            f"PostgreSQL belongs to the environment {after.id}, and Kafka's topics to {stamp.id}: "
            "one of them was replaced."
        )
        return Discrepancy(reason, lasting=False)
    if after.restored:
        return Discrepancy("PostgreSQL was restored from a dump.")
    if beat > after.beat:
        return Discrepancy("PostgreSQL is older than Kafka's topics.")
    if before and beat < before.confirmed:
        return Discrepancy("Kafka's topics are older than PostgreSQL.")
    return None


def examine(
    db: Database,
    settings: Settings,
    log: StampLog,
    stamp: Stamp,
    dispatch: TopicInfo | None,
    before: Identity | None,
) -> Discrepancy | None:
    """Why the schema must not be used with these topics. `before` was read before the log."""
    after = read_identity(db)
    finding = compare(before, stamp, log.beat.number if log.beat else 0, after)
    if not finding and dispatch:
        finding = _check_positions(db, log.admin, dispatch.partitions)
    if not finding and after is None:
        oldest = scalar(db, SQL["oldest_run"])
        if stamp.born_empty and oldest is not None and oldest < stamp.at:
            return Discrepancy("PostgreSQL has runs that are older than Kafka's topics.")
        return dispatch and _check_last_read(db, log.admin, settings)
    return finding


def _check_positions(
    db: Database, admin: AdminClient, partitions: list[clients.Partition]
) -> Discrepancy | None:
    # In this order, because all three only grow.
    first = clients.first_offsets(admin, partitions)
    stored = dict(db.execute(SQL["read_positions"]).fetchall())
    ends = clients.end_offsets(admin, partitions)
    topic = partitions[0][0]
    for number in sorted({number for _, number in partitions} | stored.keys()):
        position, lowest = stored.get(number, 0), first.get((topic, number), 0)
        if not lowest <= position <= (end := ends.get((topic, number), 0)):
            return Discrepancy(
                f"PostgreSQL has read {topic} [{number}] up to offset {position}, but Kafka has "
                f"offsets {lowest} to {end}."
            )
    return None


def _check_last_read(db: Database, admin: AdminClient, settings: Settings) -> Discrepancy | None:
    """For a schema without an identity. A new topic may have grown past its positions."""
    topic = settings.topic("dispatch")
    ends = {(topic, number): end for number, end in db.execute(SQL["read_positions"])}
    first = clients.first_offsets(admin, ends)
    ends = {partition: end for partition, end in ends.items() if end > first[partition]}
    starts = {p: max(first[p], end - _LOOK_BACK) for p, end in ends.items()}
    latest = {}
    for message in clients.read_range(settings, ends, starts):
        if isinstance(decision := _decode.decode(message.value() or b""), Admit):
            latest[message.partition()] = decision.event.run_id
    if latest and not db.execute(SQL["known_runs"], {"ids": list(latest.values())}).fetchall():
        return Discrepancy(f"PostgreSQL has read another topic than today's {topic}.")
    return None


def stored_refusal(db: Database, stamp_id: str) -> str | None:
    return cast("str | None", scalar(db, SQL["read_refusal"], {"id": stamp_id}))


def store_refusal(db: Database, stamp_id: str, reason: str) -> None:
    """It holds for these topics alone, so a process with a wrong address stops only itself."""
    db.execute(SQL["store_refusal"], {"id": stamp_id, "reason": reason})


class SchemaCheck:
    """The guard's part for the roles that use PostgreSQL."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._db: Database | None = None

    def close(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def check(self, log: StampLog, stamp: Stamp, dispatch: TopicInfo, final: bool) -> str | None:
        """The reason to refuse, which is stored if it is `final`. If there is none, it beats."""
        with explained(self._settings):
            try:
                self._db = self._db or open_connection(self._settings)
                return self._check(self._db, log, stamp, dispatch, final)
            except psycopg.errors.UndefinedTable:
                return "PostgreSQL has lost this environment's tables."
            except psycopg.Error:
                self.close()
                raise

    def _check(
        self, db: Database, log: StampLog, stamp: Stamp, dispatch: TopicInfo, final: bool
    ) -> str | None:
        if reason := stored_refusal(db, stamp.id):
            raise Mismatch(reason)
        identity = read_identity(db)
        log.catch_up()
        if finding := examine(db, self._settings, log, stamp, dispatch, identity):
            if final and finding.lasting:
                store_refusal(db, stamp.id, finding.reason)
            return finding.reason
        if identity is None:
            db.execute(SQL["adopt_identity"], {"id": stamp.id})
            return self._check(db, log, stamp, dispatch, final)
        if identity.written:
            _beat(db, log, identity)
        if not identity.checked:
            db.execute(SQL["mark_checked"], {"id": identity.id})
        return None


def _beat(db: Database, log: StampLog, identity: Identity) -> None:
    """Add a beat to a row that has just been checked, unless another process has."""
    fields = {"id": identity.id, "beat": identity.beat}
    if (number := scalar(db, SQL["next_beat"], fields)) is not None:
        log.add_beat(Beat(1, identity.id, number, clock.now()))
        db.execute(SQL["confirm_beat"], fields | {"beat": number})
