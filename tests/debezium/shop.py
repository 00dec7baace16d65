"""A shop's database, the connectors that capture it, and the changes that the tests make."""

import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg
from debezium.connect import JSON, both

from keylane.local.postgres import Postgres

TABLE = """
    CREATE TABLE orders (
        id bigint PRIMARY KEY, customer_id int, total numeric(30, 2), rate numeric,
        prices numeric(5, 2)[], due date, opens time, closes time(3), packed timestamp,
        sealed timestamp(3), placed timestamptz, lasts interval, label bytea, notes jsonb,
        weight real, volume float, status text DEFAULT 'new', schema text, payload text
    )
"""
FULL_ROW = """
    INSERT INTO orders VALUES (
        9007199254740993, 5, 1234567890123456789012345678.90, -0.0000000123,
        '{1.5, null}', '2024-02-29', '09:30:00.000001', '17:00:00.5', '2024-02-29 12:34:56.789012',
        '1969-12-31 23:59:59.7', '2024-02-29 12:34:56.78+02', '2 seconds', '\\xff00', '{"a": 1}',
        0.1, 'NaN', null, 'public', 'boxes'
    )
"""
BIG_ID = 9007199254740993
# What an agent gets of it.
TYPED_ROW = {
    "id": BIG_ID,
    "customer_id": 5,
    "total": "1234567890123456789012345678.90",
    "rate": "-0.0000000123",
    "prices": ["1.50", None],
    "due": "2024-02-29",
    "opens": "09:30:00.000001",
    "closes": "17:00:00.500",
    "packed": "2024-02-29T12:34:56.789012",
    "sealed": "1969-12-31T23:59:59.700",
    "placed": "2024-02-29T10:34:56.780000Z",
    "lasts": 2_000_000,
    "label": "/wA=",
    "notes": '{"a": 1}',
    "weight": 0.1,
    "volume": None,
    "status": None,
    "schema": "public",
    "payload": "boxes",
}


def typed_row(form):
    """Apicurio's converter always writes a column's default in place of null."""
    return TYPED_ROW | {"status": "new"} if "avro" in form else TYPED_ROW


# The `op`, id and customer of each event: of the snapshot, and of `change`.
SNAPSHOT = [("r", BIG_ID, 5), ("r", 1, 5)]
CHANGES = [
    *[("c", 2, 5), ("c", 3, 5), ("c", 4, 5)],
    *[("c", 5, 6), ("c", 6, 6), ("u", 5, 7), ("u", 6, 7)],
    *[("u", 2, 8), ("u", 2, 9), ("u", 2, 8), ("d", 2, None), ("c", 2, 5), ("d", 2, None)],
    *[("d", 3, None), ("c", 7, 5)],
    *[("d", 5, None), ("d", 6, None)],
    ("t", None, None),
]


@contextmanager
def shop_server(folder):
    parameters = {"wal_level": "logical", "max_replication_slots": "30", "max_wal_senders": "30"}
    with Postgres(folder, parameters=parameters) as server:
        yield server


@contextmanager
def new_database(server):
    name = f"shop_{secrets.token_hex(4)}"
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    with psycopg.connect(server.url, dbname=name, autocommit=True) as connection:
        yield connection


def login(server, database):
    url = urlsplit(server.url)
    return {
        "database.hostname": url.hostname,
        "database.port": str(url.port),
        "database.user": url.username,
        "database.password": url.password,
        "database.dbname": database.info.dbname,
    }


def capturing(server, database, prefix):
    """The settings of a connector that writes to `<prefix>.public.orders`."""
    return login(server, database) | {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "topic.prefix": prefix,
        "slot.name": prefix,
        "publication.name": prefix,
        "skipped.operations": "none",
        "topic.creation.default.partitions": "1",
        "topic.creation.default.replication.factor": "1",
    }


def forms(apicurio_url):
    """The settings for each way in which Connect writes a change."""
    nulls = {".replace.null.with.default": "false"}
    avro = {
        "": "io.apicurio.registry.utils.converter.AvroConverter",
        ".apicurio.registry.url": apicurio_url,
        ".apicurio.registry.auto-register": "true",
        ".apicurio.registry.as-confluent": "true",
        ".apicurio.registry.headers.enabled": "false",
        ".apicurio.registry.use-id": "contentId",
    }
    without_schema = {"decimal.handling.mode": "string", "time.precision.mode": "isostring"}
    return {
        "wrapped": both({"": JSON, **nulls}),
        "bare": both({"": JSON, ".schemas.enable": "false", **nulls}) | without_schema,
        "avro": both(avro) | {"schema.name.adjustment.mode": "avro"},
    }


def fill(database):
    database.execute(TABLE)
    database.execute(FULL_ROW)
    database.execute("INSERT INTO orders (id, customer_id) VALUES (1, 5)")


def change(database):
    with database.cursor().copy("COPY orders (id, customer_id) FROM STDIN") as copy:
        copy.write("2\t5\n3\t5\n4\t5\n")
    database.execute("INSERT INTO orders (id, customer_id) VALUES (5, 6), (6, 6)")
    database.execute("UPDATE orders SET customer_id = 7 WHERE customer_id = 6")
    with database.transaction():
        for customer in (8, 9, 8):
            database.execute("UPDATE orders SET customer_id = %s WHERE id = 2", [customer])
        database.execute("DELETE FROM orders WHERE id = 2")
        database.execute("INSERT INTO orders (id, customer_id) VALUES (2, 5)")
        database.execute("DELETE FROM orders WHERE id = 2")
    database.execute("UPDATE orders SET id = 7 WHERE id = 3")
    database.execute("DELETE FROM orders WHERE customer_id = 7")
    database.execute("TRUNCATE orders")


def summary(event):
    row = event["row"] or {}
    return event["op"], row.get("id"), row.get("customer_id")
