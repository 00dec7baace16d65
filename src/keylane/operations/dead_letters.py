"""Dead letters as an operator sees them. This needs Kafka alone."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

import msgspec
from confluent_kafka import Message, TopicPartition
from confluent_kafka.admin import AdminClient

from keylane.clock import to_datetime
from keylane.lanes.payloads import kafka_key_text
from keylane.messages.dead_letters import Letter
from keylane.messages.events import ENVELOPE_HEADER, Envelope
from keylane.router.outbound import outbound_key
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.output import headers_of

PREVIEW_BYTES = 200
_AGE = attrgetter("at", "topic", "partition", "offset")


class Letters:
    """The dead letters. Each look reads only what has come since the last."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._topics = [settings.topic("dead-letters"), settings.topic("replays")]
        self._admin: AdminClient | None = None
        self._origin: object = None  # the topics' ids and first offsets
        self._read: dict[clients.Partition, int] = {}
        self._letters: dict[bytes | None, Letter] = {}
        self._marks: set[bytes | None] = set()
        self.known: list[Letter] = []  # as of the last look

    def all(self) -> list[Letter]:
        """Oldest first, replayed ones included."""
        with clients.reaching(self._settings):
            self._catch_up()
        return self.known

    def _catch_up(self) -> None:
        admin = self._admin = self._admin or clients.admin(self._settings)
        admin.poll(0)
        partitions = [each for name in self._topics for each in clients.partitions_of(admin, name)]
        if not partitions:
            return
        described = topics.describe(admin, {name for name, _ in partitions})
        ids = {name: str(answer.result().topic_id) for name, answer in described.items()}
        if (origin := (ids, clients.first_offsets(admin, partitions))) != self._origin:
            self._origin, self._read, self._letters, self._marks = origin, {}, {}, set()
        if (ends := clients.stable_offsets(admin, partitions)) == self._read:
            return
        for batch in clients.read_batches(self._settings, ends, starts=self._read):
            for message in batch:
                self._add(message)
        self._read = ends
        self.known = sorted(self._letters.values(), key=_AGE)

    def _add(self, message: Message) -> None:
        if message.topic() == self._topics[0]:
            mark = mark_of(message)
            self._letters[mark] = read_letter(self._settings, message, replayed=mark in self._marks)
            return
        self._marks.add(message.key())
        if letter := self._letters.get(message.key()):
            self._letters[message.key()] = msgspec.structs.replace(letter, replayed=True)


class NewLetters:
    """The letters that come after this is made, without reading the earlier ones."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._by_run_id: dict[str, Letter] = {}
        with clients.reaching(settings):
            admin = clients.admin(settings)
            partitions = clients.partitions_of(admin, settings.topic("dead-letters"))
            ends = clients.end_offsets(admin, partitions)
        self._reader = clients.consumer(settings, settings.topic("reader"), fetch_wait_max_ms=100)
        self._reader.assign([TopicPartition(*partition, end) for partition, end in ends.items()])

    def close(self) -> None:
        self._reader.close()

    def find(self, run_id: str) -> Letter | None:
        for message in self._reader.consume(1000, 0):
            if not message.error() and (envelope := envelope_of(self._settings, message)):
                self._by_run_id[envelope.run_id] = read_letter(self._settings, message)
        return self._by_run_id.get(run_id)


def list_letters(settings: Settings, *, include_replayed: bool = False) -> list[Letter]:
    return [each for each in Letters(settings).all() if include_replayed or not each.replayed]


def stored_letters(settings: Settings) -> Iterator[tuple[Letter, Message]]:
    marks = {mark.key() for mark in clients.read_to_end(settings, settings.topic("replays"))}
    for message in clients.read_to_end(settings, settings.topic("dead-letters")):
        yield read_letter(settings, message, replayed=mark_of(message) in marks), message


def mark_of(message: Message) -> bytes:
    """A letter's key on `replays`. With its time, for offsets start again in a remade topic."""
    return f"{message.partition()}-{message.offset()}@{message.timestamp()[1]}".encode()


def read_letter(settings: Settings, message: Message, *, replayed: bool = False) -> Letter:
    fields = letter_fields(message)
    place = fields.get("topic", ""), number(fields, "partition"), number(fields, "offset")
    key, value = message.key(), message.value() or b""
    if envelope := envelope_of(settings, message):
        key = None
        if origin := envelope.origin:  # set aside again after a replay
            place, key = (origin.topic, origin.partition, origin.offset), origin.key
    run_id = envelope.run_id if envelope else None
    if place[0] == settings.topic("results"):
        run_id, key = kafka_key_text(key), outbound_key(message)
    shown_key = kafka_key_text(key)
    return Letter(
        letter_id=f"{message.partition()}-{message.offset()}",
        at=to_datetime(message.timestamp()[1] * 1000),
        role=fields.get("role", ""),
        reason=fields.get("reason", ""),
        topic=place[0],
        partition=place[1],
        offset=place[2],
        agents=[name for name in fields.get("agent", "").split(",") if name],
        connector=fields.get("connector") or None,
        key=shown_key and shown_key[:PREVIEW_BYTES],
        preview=value[:PREVIEW_BYTES].decode(errors="backslashreplace"),
        size=len(value),
        replayed=replayed,
        run_id=run_id and run_id[:PREVIEW_BYTES],
    )


def find_letter(letters: Iterable[Letter], run_id: str) -> Letter | None:
    """The open letter of the event whose sender was given this id."""
    open_events = (each for each in letters if not (each.replayed or each.outbound_topic))
    return next((each for each in open_events if each.run_id == run_id), None)


def why_no_run(letter: Letter) -> str:
    return (
        f"The event {letter.run_id} became the dead letter {letter.letter_id}: {letter.reason}. "
        "It has no run unless that letter is replayed."
    )


def envelope_of(settings: Settings, message: Message) -> Envelope | None:
    """That of a letter whose event was sent or replayed, and not read from a source topic."""
    if letter_fields(message).get("topic") != settings.topic("events"):
        return None
    try:
        header = dict(headers_of(message)).get(ENVELOPE_HEADER)
        return msgspec.json.decode(header or b"", type=Envelope)
    except (ValueError, RecursionError):
        return None


def letter_fields(message: Message) -> dict[str, str]:
    """The `keylane-` headers, without that prefix."""
    return {
        name.removeprefix("keylane-"): value.decode(errors="replace")
        for name, value in headers_of(message)
        if name.startswith("keylane-") and value is not None
    }


def number(fields: dict[str, str], name: str) -> int:
    try:
        return int(fields[name])
    except (KeyError, ValueError):
        return -1
