"""`make debezium-samples` records what Debezium writes, for the quick tests."""

import gzip
import json
from base64 import b64encode
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from debezium import shop
from debezium.apicurio import apicurio_api
from debezium.connect import JSON, Connect, both
from formats.registry import Registry
from support.services import fresh_variables, provide_services, remove_environment
from support.topics import Reader
from support.waiting import wait_until

SAMPLES = Path(__file__).with_name("samples.json.gz")
FLATTENED = {
    "transforms": "flatten",
    "transforms.flatten.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.flatten.delete.tombstone.handling.mode": "rewrite",
    "transforms.flatten.add.fields": "op,source.lsn",
    "transforms.flatten.replace.null.with.default": "false",
}
CONNECTS_TYPES = {"time.precision.mode": "connect"}


def all_forms(apicurio_url):
    forms = shop.forms(apicurio_url)
    return forms | {
        "schemaless": both({"": JSON, ".schemas.enable": "false"}),
        "numeric": forms["wrapped"] | {"value.converter.decimal.format": "NUMERIC"},
        "flat_wrapped": forms["wrapped"] | FLATTENED,
        "flat_bare": forms["bare"] | FLATTENED,
        "flat_avro": forms["avro"] | FLATTENED,
        "connect_wrapped": forms["wrapped"] | CONNECTS_TYPES,
        "connect_avro": forms["avro"] | CONNECTS_TYPES,
    }


def records(kafka, topic, count):
    """The first keys and values, in Base64, up to the `count`th that is no tombstone."""
    with closing(Reader(kafka, topic)) as reader:
        wait_until(lambda: sum(bool(m.value()) for m in reader.messages()) >= count, topic, 180)
        pairs = [(each.key(), each.value()) for each in reader.messages()]
    last = [number for number, (_, value) in enumerate(pairs) if value][count - 1]
    return [[part and b64encode(part).decode() for part in pair] for pair in pairs[: last + 1]]


def main():
    with ExitStack() as stack:
        enter = stack.enter_context
        folder, services = Path(enter(TemporaryDirectory())), enter(provide_services())
        name = fresh_variables(services)["KEYLANE_ENVIRONMENT"]
        stack.callback(remove_environment, services, name)
        registry, server = enter(Registry()), enter(shop.shop_server(folder / "shop"))
        database, forms = enter(shop.new_database(server)), all_forms(enter(apicurio_api(registry)))
        connect = enter(Connect(folder / "connect", services.kafka))
        shop.fill(database)
        for form, settings in forms.items():
            beating = {"heartbeat.interval.ms": "60000"}
            connect.add(form, shop.capturing(server, database, name + form) | settings | beating)

        def changes(form, count):
            return records(services.kafka, f"{name}{form}.public.orders", count)

        topics = {form: changes(form, len(shop.SNAPSHOT)) for form in forms}
        shop.change(database)
        for form in shop.forms(""):
            topics[form] = changes(form, len(shop.SNAPSHOT + shop.CHANGES))
            beats = f"__debezium-heartbeat.{name}{form}"
            topics[f"heartbeat_{form}"] = records(services.kafka, beats, 1)
        samples = {"schemas": registry.schemas, "topics": topics}
        SAMPLES.write_bytes(gzip.compress(json.dumps(samples).encode(), mtime=0))


if __name__ == "__main__":
    main()
