"""Replaying, dismissing and erasing dead letters.

All three write their marks under one transactional id. Each first fences the one before it, and
only then reads the marks, so no letter is settled twice, whichever processes try.
"""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from keylane import clock
from keylane.errors import Conflict, NotFound, Unreachable
from keylane.messages.dead_letters import Letter, Tally
from keylane.operations.dead_letters import read_letter
from keylane.operations.letters import topic
from keylane.operations.letters.indexing import catch_up, marks_of
from keylane.operations.letters.marks import LAST, Mark, Rank, cursor_of, place_of
from keylane.operations.letters.outcomes import counted
from keylane.operations.letters.resending import (
    TIMEOUT,
    Plan,
    commit,
    commit_result,
    deployed_topology,
    plan_replay,
)
from keylane.operations.letters.rewound import Rewinds
from keylane.operations.letters.shelves import Shelf, named, open_shelf, walk
from keylane.project.problems import suggestion
from keylane.settings import Settings
from keylane.store.database import Database, explained
from keylane.streams import clients, replication, topics
from keylane.streams.scratch import Scratch, scratch

_BATCH, _BATCH_BYTES = 500, 8 * 2**20
_ERASURE_TRIES = 10
_FENCED = KafkaError._FENCED, KafkaError.INVALID_PRODUCER_EPOCH, KafkaError.PRODUCER_FENCED
# Letters lie in several partitions. They wait on disk to go out in their first order.
_SPOOL = """
CREATE TABLE plans (part, place, at, topic, source_part, source_offset, plan,
    PRIMARY KEY (part, place));
CREATE INDEX in_order ON plans (topic, source_part, source_offset, part, place);
"""
_IN_ORDER = "SELECT plan FROM plans ORDER BY topic, source_part, source_offset, part, place"
_UPDATE = "UPDATE plans SET plan = ? WHERE part = ? AND place = ? AND at = ?"

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Plan).decode
_turn = threading.Lock()  # so that a process does not fence itself
_erasing = threading.Lock()  # an erasure waits for no replay: it stops it


class Overtaken(Conflict):
    def __init__(self) -> None:
        super().__init__(
            "Another replay or dismissal has started, or an erasure. Try again for the letters "
            "that it leaves."
        )


class Choice(NamedTuple):
    """These letters, or with None the open ones that concern `agent`, as far as `through`."""

    letter_ids: Collection[str] | None = None
    agent: str | None = None
    through: Rank = LAST

    def letters(self, settings: Settings, shelf: Shelf) -> Iterator[Letter]:
        if self.letter_ids is None:
            if self.agent is not None:
                _require_agent(settings, shelf, self.agent)
            yield from walk(shelf, self.agent, through=self.through)
            return
        for letter_id in dict.fromkeys(each.strip() for each in self.letter_ids):
            letter, mark = named(shelf, letter_id)
            if mark:
                by = f", by {mark.by}" if mark.by else ""
                raise Conflict(f"The dead letter {letter_id} has already been {mark.state}{by}.")
            yield letter


def _require_agent(settings: Settings, shelf: Shelf, agent: str) -> None:
    """A letter may concern an agent that no project has: that can be why it was set aside."""
    if not shelf.count(agent, True, 1) and agent not in (
        known := deployed_topology(settings).agents
    ):
        cause = f"No agent is named {agent!r}, and no dead letter concerns one"
        raise NotFound(f"{cause}{suggestion(agent, known) or '.'}")


def preview(settings: Settings, db: Database | None, choice: Choice, action: str) -> Tally:
    """How many letters the choice covers now. `action` is "replayed" or "dismissed"."""
    with open_shelf(settings, db) as shelf:
        count, last = 0, None
        for letter in choice.letters(settings, shelf):
            count, last = count + 1, letter
    return Tally(
        count=count,
        dry_run=True,
        through=cursor_of(last) if last and choice.letter_ids is None else None,
        message=f"{counted(count)} would be {action}.",
    )


@contextmanager
def replay(
    settings: Settings, db: Database | None, choice: Choice, by: str
) -> Iterator[Iterator[list[Plan]]]:
    """Replay them all, and then give what was done, in batches."""
    mark = Mark(at=clock.now(), by=by)
    with scratch(_SPOOL) as spool:
        with _fenced(settings, db) as producer:
            with open_shelf(settings, db, final=True) as shelf:
                _spool(spool, choice.letters(settings, shelf), mark, "it has expired")
                restored_at = shelf.stamp.restored_at if shelf.stamp else None
            topology = cache(partial(deployed_topology, settings))
            rewinds = Rewinds(settings)
            places = spool.execute("SELECT part, place FROM plans ORDER BY part, place")
            for message in topic.records_around(settings, places):
                stored = read_letter(settings, message)
                plan = plan_replay(settings, stored, mark, restored_at, topology, rewinds)
                spool.execute(_UPDATE, (_encode(plan), *place_of(plan.letter)))
            _send(settings, producer, spool)
        yield _batches(spool)


def dismiss(settings: Settings, db: Database | None, choice: Choice, by: str) -> Tally:
    """Take them off the list for good. They can still be read."""
    with scratch(_SPOOL) as spool, _fenced(settings, db) as producer:
        with open_shelf(settings, db, final=True) as shelf:
            mark = Mark(at=clock.now(), state="dismissed", by=by)
            count = _spool(spool, choice.letters(settings, shelf), mark)
        for batch in _batches(spool):
            commit(settings, producer, batch)
    return Tally(count=count, outcomes={"dismissed": count}, message=f"Dismissed {counted(count)}.")


def hide_letters(settings: Settings, db: Database, letters: Iterable[Letter]) -> int:
    """Nothing in Keylane shows or replays them again, and the index has lost their text."""
    with scratch(_SPOOL) as spool:
        count = _spool(spool, letters, Mark(at=clock.now(), state="erased"))
        for tries_left in reversed(range(_ERASURE_TRIES if count else 0)):
            try:
                with _fenced(settings, None, _erasing) as producer:
                    catch_up(settings, db, final=True)
                    for batch in _batches(spool):
                        commit(settings, producer, _with_replays(db, batch))
                break
            except Overtaken:
                if not tries_left:
                    raise
    with clients.reaching(settings):  # even for none: an earlier attempt may have marked them
        catch_up(settings, db, final=True)
    return count


def _with_replays(db: Database, batch: list[Plan]) -> list[Plan]:
    """An erased letter's mark still says when it was replayed, and as which events."""
    for plan, mark in zip(batch, marks_of(db, [each.letter for each in batch]), strict=True):
        if mark and mark.events:
            plan.mark = Mark(at=mark.at, state="erased", events=mark.events)
    return batch


@contextmanager
def _fenced(
    settings: Settings, db: Database | None, turn: threading.Lock = _turn
) -> Iterator[Producer]:
    """The one producer that may write marks. The index shows them once this is left."""
    topics.ensure_topics(settings)
    with turn:
        producer = clients.producer(
            settings,
            transactional_id=settings.topic("replay"),
            transaction_timeout_ms=TIMEOUT * 1000,
            topic_metadata_propagation_max_ms=3000,  # an outbound topic may be gone
        )
        try:
            producer.init_transactions(clients.TIMEOUT)
            yield producer
        except KafkaException as failure:
            if (error := failure.args[0]).code() in _FENCED:
                raise Overtaken from None
            raise replication.explain(settings, error) from None
    if db:
        with suppress(KafkaException, Unreachable), explained(settings):  # they are written
            catch_up(settings, db, final=True)


def _spool(spool: Scratch, letters: Iterable[Letter], mark: Mark, error: str | None = None) -> int:
    rows = (
        (*place_of(each), each.topic, each.partition, each.offset, _encode(plan))
        for each in letters
        for plan in [Plan(each, mark, error=error)]
    )
    return spool.executemany("INSERT OR IGNORE INTO plans VALUES (?,?,?,?,?,?,?)", rows).rowcount


def _batches(spool: Scratch) -> Iterator[list[Plan]]:
    batch, size = [], 0
    for (plan,) in spool.execute(_IN_ORDER):
        batch.append(_decode(plan))
        if (size := size + len(plan)) >= _BATCH_BYTES or len(batch) == _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _send(settings: Settings, producer: Producer, spool: Scratch) -> None:
    closed: dict[str, str] = {}
    for batch in _batches(spool):
        sendable = [plan for plan in batch if not plan.error]
        if own := [plan for plan in sendable if not plan.writes_result]:
            commit(settings, producer, own)
        for plan in sendable:
            if plan.writes_result:
                commit_result(settings, producer, plan, closed)
            plan.records = []
            spool.execute(_UPDATE, (_encode(plan), *place_of(plan.letter)))
