"""Brings the index of dead letters up to date with Kafka. Any number of processes may, at once.

Each stretch is stored with its position, by the first process to get there. Marks are read before
letters, so a settled letter is never shown as open, and an erased one is never shown.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from threading import Event

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient
from msgspec import Struct, structs

from keylane import clock
from keylane.journal.changes import as_text
from keylane.journal.entries import RUN_ID
from keylane.messages.dead_letters import Letter
from keylane.messages.events import FILTERED
from keylane.operations.dead_letters import Stored, read_letter
from keylane.operations.events import produce
from keylane.operations.letters.marks import Mark, Place, marked_place, place_of, rank_of, read_mark
from keylane.operations.letters.terms import terms_of
from keylane.operations.letters.topic import later_stamp
from keylane.operations.queries import OutOfDate, act, from_text, rows_of
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.streams import clients, topics
from keylane.streams.clients import Partition
from keylane.streams.stamps import Stamp

_BATCH = 5000

Offsets = dict[int, int]


class Position(Struct, frozen=True):
    origin: list[str | None] = []  # the environment's identity, and the ids of the two topics
    marks: Offsets = {}
    letters: Offsets = {}
    stamp: Stamp | None = None
    deployed_at: int = 0  # the latest deployment whose paths are among these
    key_paths: dict[str, list[str]] = {}


def catch_up(
    settings: Settings,
    db: Database,
    *,
    final: bool = False,
    admin: AdminClient | None = None,
    stop: Event | None = None,
) -> Position:
    """With `final`, it also waits for the records that lie behind an open transaction.

    It raises KafkaException if Kafka is away.
    """
    indexing = _Indexing(settings, db, admin or clients.admin(settings), stop or Event())
    return indexing.run(clients.end_offsets if final else clients.stable_offsets)


def marks_of(db: Database, letters: list[Letter]) -> list[Mark | None]:
    """As the index has them."""
    parts, places, ats = ([place_of(each)[n] for each in letters] for n in range(3))
    rows = rows_of(db, "read_letter_marks", parts=parts, places=places, ats=ats)
    return [read_mark(mark) if mark else None for (mark,) in rows]


def _run_of(letter: Letter) -> str | None:
    """A receipt's key ends in it."""
    run_id = letter.run_id or (letter.key or "").rpartition("/")[2]
    named = letter.run_id or letter.role != "router"
    return run_id if named and re.match(RUN_ID, run_id) else None


class _Indexing:
    def __init__(self, settings: Settings, db: Database, admin: AdminClient, stop: Event) -> None:
        self._settings, self._db, self._admin, self._stop = settings, db, admin, stop
        self._marks, self._letters = settings.topic("replays"), settings.topic("dead-letters")
        self._position, self._stored = Position(), ""

    def run(
        self, find_ends: Callable[[AdminClient, list[Partition]], dict[Partition, int]]
    ) -> Position:
        answers = topics.describe(self._admin, [self._marks, self._letters])
        try:
            described = [answers[name].result() for name in (self._marks, self._letters)]
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise
            return self._position
        of_marks, of_letters = (
            [(topic.name, number) for number in range(len(topic.partitions))] for topic in described
        )
        # In this order, so that the letter of every mark that is read is read too.
        marks = find_ends(self._admin, of_marks)
        letters = find_ends(self._admin, of_letters)
        while True:
            with suppress(OutOfDate):
                self._locate([str(topic.topic_id) for topic in described], marks | letters)
                for batch, offsets in self._read(marks, self._position.marks):
                    self._copy_marks(batch, offsets)
                for batch, offsets in self._read(letters, self._position.letters):
                    self._copy_letters(batch, offsets)
                # If another process has read later marks, their letters may be yet to come.
                if self._position.marks == _by_number(marks) and not self._stop.is_set():
                    self._drop_gone(of_letters)
                return self._position

    def _locate(self, topic_ids: list[str], ends: dict[Partition, int]) -> None:
        [row] = rows_of(self._db, "locate_letters")
        self._position, self._stored = (
            msgspec.json.decode(row.position, type=Position),
            row.position,
        )
        origin = [row.identity, *topic_ids]
        if origin != self._position.origin or self._is_beyond(ends):
            self._write(self._erased_marks())
            self._store("forget_letters", Position(origin))
        if row.deployed_at != self._position.deployed_at:
            known, paths = self._position.key_paths, self._key_paths()
            same = all(set(paths[agent]) <= set(known.get(agent, ())) for agent in paths)
            changes = {} if same else {"key_paths": paths, "letters": {}}
            position = structs.replace(self._position, deployed_at=row.deployed_at, **changes)
            self._store("move_letter_position", position)

    def _is_beyond(self, ends: dict[Partition, int]) -> bool:
        """Whether a topic has fewer records than were read, as a remade one with no id has."""
        read = {(self._marks, number): offset for number, offset in self._position.marks.items()}
        read |= {(self._letters, n): offset for n, offset in self._position.letters.items()}
        if not read.keys() <= ends.keys():
            return True
        ahead = [partition for partition, offset in read.items() if offset > ends[partition]]
        return any(read[p] > end for p, end in clients.end_offsets(self._admin, ahead).items())

    def _key_paths(self) -> dict[str, list[str]]:
        paths = defaultdict(set)
        for row in rows_of(self._db, "read_key_paths"):
            if rule := from_text(row.definition).get("concurrency"):
                for name in row.names:
                    paths[name].add(rule["key"])
        return {name: sorted(each) for name, each in paths.items()}

    def _read(
        self, ends: dict[Partition, int], read: Offsets
    ) -> Iterator[tuple[list[Message], Offsets]]:
        """Each batch, and the position after it. The last takes it past any transaction markers."""
        offsets = {number: read.get(number, 0) for _, number in ends}
        starts = {partition: offsets[partition[1]] for partition in ends}
        for batch in clients.read_batches(self._settings, ends, self._stop, starts):
            due = [m for m in batch if clients.offset_of(m) < ends[clients.partition_of(m)]]
            read = offsets = offsets | {m.partition() or 0: clients.offset_of(m) + 1 for m in due}
            yield due, offsets
        reached = {number: max(offsets[number], end) for number, end in _by_number(ends).items()}
        if reached != read and not self._stop.is_set():
            yield [], reached

    def _copy_marks(self, batch: list[Message], offsets: Offsets) -> None:
        marks, filtered, written, stamp = {}, [], set(), self._position.stamp
        for message in batch:
            key = message.key() or b""
            if place := marked_place(message):
                marks[place] = place._asdict()
                if value := message.value():
                    mark = read_mark(value)
                    marks[place] |= {"state": mark.state, "mark": as_text(mark)}
                    if mark.emitted:
                        written.add(mark.emitted)
            elif key.startswith(FILTERED):
                run_id = key.removeprefix(FILTERED).decode()
                filtered.append({"run_id": run_id, "at": message.timestamp()[1]})
            else:
                stamp = later_stamp(stamp, message)
        if written:
            rows_of(self._db, "note_replayed_emits", ids=sorted(written))
        position = structs.replace(self._position, marks=offsets, stamp=stamp)
        self._store("copy_marks", position, marks=list(marks.values()), filtered=filtered)

    def _copy_letters(self, batch: list[Message], offsets: Offsets) -> None:
        letters = [read_letter(self._settings, message) for message in batch]
        hidden, paths = self._hide_erased(letters), self._position.key_paths
        rows = [
            place_of(each.letter)._asdict() | {"state": "erased", "mark": mark}
            if (mark := hidden.get(each.letter.letter_id))
            else rank_of(each.letter)._asdict()
            | {"state": "open", "terms": terms_of(each, paths), "body": as_text(each.letter)}
            for each in letters
        ]
        self._store("copy_letters", structs.replace(self._position, letters=offsets), letters=rows)

    def _hide_erased(self, letters: list[Stored]) -> dict[str, str]:
        """Mark those whose run or event an erasure has taken. Gives their marks, by letter id."""
        runs = [(run_id, each.letter) for each in letters if (run_id := _run_of(each.letter))]
        found = rows_of(self._db, "erased_among", ids=[id for id, _ in runs]) if runs else []
        erased = {id for (id,) in found}
        if not (own := [letter for id, letter in runs if id in erased]):
            return {}
        mark = as_text(Mark(at=clock.now(), state="erased"))
        marks = zip(own, marks_of(self._db, own), strict=True)
        unsettled = [letter.run_id for letter, earlier in marks if not earlier]
        self._write((place_of(each).key, mark.encode()) for each in own)
        rows_of(self._db, "expect_no_runs", ids=unsettled)
        return {each.letter_id: mark for each in own}

    def _store(self, query: str, position: Position, **rows: object) -> None:
        new = as_text(position)
        arguments = {name: as_text(each) for name, each in rows.items()}
        act(self._db, query, old=self._stored, new=new, **arguments)
        self._position, self._stored = position, new

    def _erased_marks(self) -> Iterator[tuple[bytes, bytes]]:
        """Kafka may have lost them."""
        last = Place(-1, 0, 0)
        while rows := rows_of(self._db, "list_erased_letters", **last._asdict(), limit=_BATCH):
            for row in rows:
                last = Place(row.part, row.place, row.at)
                yield last.key, row.mark.encode()

    def _drop_gone(self, partitions: list[Partition]) -> None:
        """Neither a row nor a mark outlives its letter."""
        first = clients.first_offsets(self._admin, partitions)
        asked = {"firsts": [first[p] for p in partitions], "position": self._stored}
        while gone := rows_of(self._db, "find_gone_letters", **asked, limit=_BATCH):
            self._write((Place(*row[:3]).key, None) for row in gone if row.state != "open")
            parts, places, ats, _ = map(list, zip(*gone, strict=True))
            rows_of(self._db, "drop_letters", parts=parts, places=places, ats=ats)
            rows_of(self._db, "drop_filtered_replays")

    @cached_property
    def _producer(self) -> Producer:
        return clients.producer(self._settings, message_timeout_ms=int(clients.TIMEOUT * 1000))

    def _write(self, marks: Iterable[tuple[bytes, bytes | None]]) -> None:
        outcomes: set[KafkaError | None] = set()
        wrote = False
        for key, value in marks:
            produce(
                self._producer, self._marks, value, key, on_delivery=lambda e, _: outcomes.add(e)
            )
            wrote = True
        if wrote:
            self._producer.flush()
        for error in filter(None, outcomes):
            raise KafkaException(error)


def _by_number(offsets: dict[Partition, int]) -> Offsets:
    return {number: offset for (_, number), offset in offsets.items()}
