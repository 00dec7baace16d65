"""Rebuilds derived state: the connectors' starts, the renames, and the verdicts."""

from collections.abc import Iterator

from keylane.identity.kafka import find_topics
from keylane.operations.queries import rows_of
from keylane.recovery.diagnosis import Diagnosis
from keylane.recovery.topic_reader import TopicReader
from keylane.router.position_records import ROUTER, STARTS_PARTITION, Reading, Start, read_starts
from keylane.router.starts import Starts
from keylane.store.database import Database
from keylane.store.renames import note_renames, read_names
from keylane.streams import clients
from keylane.streams.output import KafkaRecord
from keylane.streams.stage import position_record, read_changelog


def restore_starts(db: Database, kafka: TopicReader, diagnosis: Diagnosis, starts: Starts) -> None:
    """Before `Starts.fix`, which would begin at the end of `results`, and with no renames."""
    settings, admin = kafka.settings, kafka.admin
    stored = read_starts(settings, kafka.ends("positions")[STARTS_PARTITION])
    originals = {start.reading.agent: start.original for start in stored if start.original}
    note_renames(db, originals)
    events = settings.topic("events")
    proposals = [
        Start(reading=Reading(ROUTER, events, agent), topic_id=None, offsets=[], original=original)
        for agent, original in read_names(db).originals.items()
        if originals.get(agent) != original
    ]
    if "positions" in diagnosis.lost:
        found = find_topics(admin, settings)
        for reading in (each for each in starts.from_earliest if each.role != ROUTER):
            name = reading.topic.removeprefix(settings.topic(""))
            partitions = found[name].partitions
            ends = clients.end_offsets(admin, partitions)
            # An outbound loop commits its group's offsets with every record that it writes.
            reached = ends | kafka.group_offsets(reading.role, partitions)
            offsets = [0 if diagnosis.is_lost(name) else reached[p] for p in partitions]
            proposals.append(Start(reading=reading, topic_id=found[name].id, offsets=offsets))
    if proposals:
        starts.write(proposals)


def rederive_verdicts(
    db: Database, kafka: TopicReader, diagnosis: Diagnosis
) -> Iterator[KafkaRecord]:
    """The records that rewind the aggregator. It writes a verdict only when that changes."""
    rows_of(db, "copy_verdicts_anew")
    settings, admin = kafka.settings, kafka.admin
    changelog = settings.topic("evidence")
    if "verdicts" in diagnosis.lost:
        rows: set[tuple[bytes | None, int]] = set()
        partitions = kafka.partitions("evidence")
        read_changelog(
            admin, settings, partitions, lambda m: rows.add((m.key(), m.partition() or 0))
        )
        yield from ((changelog, None, key, number, None) for key, number in rows)
    if diagnosis.lost.keys() & {"verdicts", "health"}:
        first = clients.first_offsets(admin, kafka.partitions("health"))
        for (_, number), offset in first.items():
            yield position_record(changelog, number, offset, len(first))
