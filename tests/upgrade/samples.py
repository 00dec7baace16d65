"""An environment's stores as files: saved from running services, and loaded into others.

Nothing here uses Keylane, so what is loaded is what the release wrote. Each record keeps its
offset, bytes and timestamp. Only topic ids differ, because a broker chooses them.
"""

import json
import secrets
import shutil
from contextlib import closing
from pathlib import Path

import psycopg
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, ConfigSource, NewTopic, OffsetSpec, ResourceType
from psycopg import sql
from support.waiting import wait_until

SAMPLES = Path(__file__).with_name("released")
# Stored digests cover the names of topics, so the samples load only under this name.
ENVIRONMENT = "golden"
SCHEMA = f"keylane_{ENVIRONMENT}"
ORDERS, SHIPMENTS = f"orders-{ENVIRONMENT}", f"shipments-{ENVIRONMENT}"
TIMEOUT = 60


def as_text(data):
    """Bytes that are not UTF-8 become lone surrogates, which JSON can escape."""
    return None if data is None else data.decode(errors="surrogateescape")


def as_bytes(text):
    return None if text is None else text.encode(errors="surrogateescape")


def read_lines(name):
    return [json.loads(line) for line in (SAMPLES / name).read_text().splitlines()]


def write_lines(name, rows):
    (SAMPLES / name).parent.mkdir(exist_ok=True)
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (SAMPLES / name).write_text("".join(lines))


def records(name):
    """Those of one of Keylane's topics."""
    return read_lines(f"topics/keylane.{ENVIRONMENT}.{name}.jsonl")


def rows(table):
    return read_lines(f"tables/{table}.jsonl")


def connect(system):
    db = psycopg.connect(system.services.database, autocommit=True)
    db.execute(f"set search_path = {SCHEMA}")
    return db


def first_offset(system, name):
    """Of the first partition of one of Keylane's topics."""
    partition = f"keylane.{ENVIRONMENT}.{name}", 0
    return _offsets(system, [partition], OffsetSpec.earliest())[partition]


def save(system):
    """Every process of the system must have ended."""
    for folder in ("topics", "tables", "artifacts"):
        shutil.rmtree(SAMPLES / folder, ignore_errors=True)
    _save_topics(system)
    _save_tables(system)
    shutil.copytree(system.env["KEYLANE_ARTIFACTS"], SAMPLES / "artifacts")


def load(system):
    _load_topics(system)
    _load_tables(system)
    shutil.copytree(SAMPLES / "artifacts", system.env["KEYLANE_ARTIFACTS"])


def _save_tables(system):
    with connect(system) as db:
        tables = db.execute("select tablename from pg_tables where schemaname = %s", [SCHEMA])
        for (table,) in tables.fetchall():
            query = sql.SQL("select to_json(t) from {} t order by t").format(sql.Identifier(table))
            write_lines(f"tables/{table}.jsonl", (row for (row,) in db.execute(query)))
        sequences = db.execute(
            "select json_build_object('name', sequencename, 'value', last_value) "
            "from pg_sequences where schemaname = %s order by sequencename",
            [SCHEMA],
        )
        write_lines("sequences.jsonl", (row for (row,) in sequences))


def _load_tables(system):
    tables = sorted(path.stem for path in SAMPLES.glob("tables/*"))
    tables.sort(key=lambda table: table not in ("deployments", "sessions"))  # others refer to them
    with connect(system) as db, db.transaction():
        db.execute(f"create schema {SCHEMA}")
        db.execute((SAMPLES / "schema.sql").read_bytes())
        for table in tables:
            name = sql.Identifier(table)
            db.execute(sql.SQL("delete from {}").format(name))  # a migration may have put in a row
            insert = sql.SQL(
                "insert into {0} overriding system value "
                "select * from json_populate_recordset(null::{0}, %s)"
            )
            db.execute(insert.format(name), [json.dumps(rows(table))])
        for sequence in read_lines("sequences.jsonl"):
            db.execute("select setval(%(name)s, %(value)s)", sequence)


def _save_topics(system):
    names = system.admin.list_topics(timeout=TIMEOUT).topics
    topics = []
    for name in sorted(name for name in names if ENVIRONMENT in name):
        topic = _describe(system, name)
        resource = ConfigResource(ResourceType.TOPIC, name)
        config = {
            key: entry.value
            for key, entry in system.admin.describe_configs([resource])[resource].result().items()
            if ConfigSource(entry.source) == ConfigSource.DYNAMIC_TOPIC_CONFIG
        }
        partitions = [(name, number) for number in range(len(topic.partitions))]
        first, end = (
            list(_offsets(system, partitions, spec).values())
            for spec in (OffsetSpec.earliest(), OffsetSpec.latest())
        )
        topics.append(
            {"name": name, "id": str(topic.topic_id), "config": config, "first": first, "end": end}
        )
    write_lines("topics.jsonl", topics)
    for name, found in _read(system, topics).items():
        write_lines(f"topics/{name}.jsonl", found)


def _load_topics(system):
    topics = read_lines("topics.jsonl")
    wanted = [NewTopic(each["name"], len(each["end"]), config=each["config"]) for each in topics]
    for answer in system.admin.create_topics(wanted).values():
        answer.result()
    first, ends = _by_partition(topics, "first"), _by_partition(topics, "end")
    _await_ends(system, dict.fromkeys(ends, 0))

    stored = {each["name"]: read_lines(f"topics/{each['name']}.jsonl") for each in topics}
    for topic in topics:
        new_id = str(_describe(system, topic["name"]).topic_id)
        for record in stored[f"keylane.{ENVIRONMENT}.positions"]:
            record["value"] = record["value"].replace(topic["id"], new_id)

    logs = {
        partition: [_FILLER] * first[partition] + [None] * (end - first[partition])
        for partition, end in ends.items()
    }
    for name, found in stored.items():
        for record in found:
            logs[name, record["partition"]][record["offset"]] = record
    _write(system, logs)
    trimmed = [TopicPartition(*partition, offset) for partition, offset in first.items() if offset]
    for answer in system.admin.delete_records(trimmed).values():
        answer.result()
    assert _read(system, topics) == stored, "The records did not keep their offsets"


_FILLER = {"key": "filler", "value": "", "headers": [], "timestamp": 0}


def _write(system, logs):
    """Write each partition's list of records. None is an offset that readers do not see.

    One such offset is a commit's marker. More are an aborted transaction and its marker. Each round
    takes every partition past its next gap.
    """
    options = {"bootstrap.servers": system.services.kafka, "log_level": 0, "retry.backoff.ms": 5}
    plain = Producer(options | {"enable.idempotence": True})
    atomic = Producer(options | {"transactional.id": f"samples-{secrets.token_hex(5)}"})
    for producer in (plain, atomic):
        producer.list_topics(timeout=TIMEOUT)
    atomic.init_transactions(TIMEOUT)
    reached = dict.fromkeys(logs, 0)
    while any(reached[partition] < len(log) for partition, log in logs.items()):
        before = dict(reached)
        bare, committed, aborted = {}, {}, {}
        for partition, log in logs.items():
            visible, gap = _next_stretch(log[reached[partition] :])
            reached[partition] += len(visible) + gap
            (committed if gap == 1 else bare)[partition] = visible
            aborted[partition] = [_FILLER] * (gap - 1)
        if any(bare.values()):
            _await_ends(system, before)  # a commit returns before its markers are written
            _produce(plain, bare)
        for batch, finish in (
            (committed, atomic.commit_transaction),
            (aborted, atomic.abort_transaction),
        ):
            if any(batch.values()):
                atomic.begin_transaction()
                _produce(atomic, batch)
                finish(TIMEOUT)
    _await_ends(system, reached)


def _next_stretch(log):
    """The records before the first gap, and the gap's length."""
    start = log.index(None) if None in log else len(log)
    end = next((offset for offset in range(start, len(log)) if log[offset]), len(log))
    return log[:start], end - start


def _produce(producer, batch):
    for (topic, number), found in batch.items():
        for record in found:
            producer.produce(
                topic,
                as_bytes(record["value"]),
                as_bytes(record["key"]),
                number,
                timestamp=record["timestamp"],
                headers=[(name, as_bytes(value)) for name, value in record["headers"]],
            )
    assert producer.flush(TIMEOUT) == 0


def _read(system, topics):
    """The committed records of each topic."""
    found = {topic["name"]: [] for topic in topics}
    first = _by_partition(topics, "first")
    options = {"group.id": "samples", "enable.auto.commit": False, "enable.partition.eof": True}
    with closing(Consumer(options | {"bootstrap.servers": system.services.kafka})) as reader:
        reader.assign([TopicPartition(*partition, offset) for partition, offset in first.items()])
        unread = _by_partition(topics, "end")
        while unread:
            message = reader.poll(TIMEOUT)
            assert message is not None, f"These partitions do not reach their ends: {unread}"
            partition = message.topic(), message.partition()
            if not message.error():
                found[message.topic()].append(_record(message))
            elif unread.get(partition) == message.offset():
                del unread[partition]
    return {
        name: sorted(each, key=lambda record: (record["partition"], record["offset"]))
        for name, each in found.items()
    }


def _record(message):
    return {
        "partition": message.partition(),
        "offset": message.offset(),
        "timestamp": message.timestamp()[1],
        "headers": [[name, as_text(value)] for name, value in message.headers() or ()],
        "key": as_text(message.key()),
        "value": as_text(message.value()),
    }


def _by_partition(topics, field):
    return {
        (topic["name"], number): offset
        for topic in topics
        for number, offset in enumerate(topic[field])
    }


def _describe(system, name):
    return system.admin.describe_topics(TopicCollection([name]))[name].result()


def _offsets(system, partitions, spec):
    asked = {TopicPartition(*partition): spec for partition in partitions}
    answers = system.admin.list_offsets(asked, isolation_level=IsolationLevel.READ_COMMITTED)
    return {(each.topic, each.partition): answers[each].result().offset for each in asked}


def _await_ends(system, ends):
    def reached():
        try:
            return _offsets(system, ends, OffsetSpec.latest()) == ends
        except KafkaException:  # a new partition has no leader yet
            return False

    wait_until(reached, what=f"the end offsets {ends}")
