"""What is bad bytes and what is a registry that is away, its settings, and what is kept of it."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest
from formats.registry import Registry
from formats.trips import Trips

from keylane.formats import registered
from keylane.formats.choice import reader_for
from keylane.formats.codec import Unavailable
from keylane.formats.framing import VALUE_HEADER, frame
from keylane.scrubbing import scrub
from keylane.settings import settings_from

PASSWORD = "s3cret/with,marks#1"


class Clock:
    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(registered, "monotonic", made := Clock())
    return made


def why_unavailable(settings, data=b"\0\0\0\0\1\2"):
    reader = reader_for(settings, "avro")
    with pytest.raises(Unavailable) as refusal:
        reader.read(data, [])
    assert not reader.ready(data, [])
    return str(refusal.value)


def test_a_schema_is_fetched_once_and_outlasts_the_registry(registry):
    trips, first = Trips(registry, "avro"), registry.avro("t", "long", 1)
    second = registry.avro("u", "string", "a")
    assert not trips.reader.ready(first, [])
    assert trips.read(first) == 1
    registry.stop()
    assert trips.reader.ready(first, []) and trips.read(first) == 1
    with pytest.raises(Unavailable, match=f"{registry.url} cannot be reached"):
        trips.read(second)
    registry.start()
    assert trips.read(second) == "a"


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (500, b'{"error_code": 50001, "message": "private"}', "HTTP 500"),
        (503, b"<html>private</html>", "HTTP 503"),
        (502, b'{"error_code": 40403}', "HTTP 502"),
        (401, b'{"error_code": 401, "message": "private"}', "check its credentials"),
        (403, b'{"error_code": 40301, "message": "private"}', "HTTP 403"),
        (429, b"", "HTTP 429"),
        (302, b"", "HTTP 302"),
        (404, b"<html>private</html>", "check KEYLANE_SCHEMA_REGISTRY_URL"),
        (404, b'{"error_code": 404, "message": "private"}', "check KEYLANE_SCHEMA_REGISTRY_URL"),
        (200, b"<html>private</html>", "did not answer as a registry"),
        (200, b"", "did not answer as a registry"),
        (200, b'{"status": "private"}', "answered with no schema"),
        (200, b'{"schema": "\\"a.Missing\\""}', "schema 1 cannot be used"),
    ],
)
def test_no_other_answer_than_an_unknown_id_blames_the_record(registry, status, body, cause):
    registry.answer = status, body
    reason = why_unavailable(registry.settings())
    assert cause in reason and "private" not in reason
    assert len(registry.requests) == 1


def test_a_registry_that_says_nothing_is_given_up(registry):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "in time" in why_unavailable(registry.settings(url=url, timeout="0.05"))


def test_the_next_of_several_addresses_is_asked(registry):
    data = registry.avro("t", "long", 1)
    with Registry() as ailing:
        ailing.answer = 503, b""
        settings = registry.settings(url=f"{ailing.url}/, {registry.url}")
        assert reader_for(settings, "avro").read(data, []) == b"1"


@pytest.mark.parametrize(
    ("data", "headers", "cause"),
    [
        (b"", [], "does not begin with a schema registry's id"),
        (b"\0\0\0", [], "does not begin"),
        (b"\7\0\0\0\1\2", [], "does not begin"),
        (b"\0\xff\0\0\1\2", [], "does not begin"),
        (b' {"id": 1}', [], "set `format: json`"),
        (b"\2", [(VALUE_HEADER, b"1")], "names no schema"),
    ],
)
def test_bytes_that_name_no_schema_are_refused_with_no_request(registry, data, headers, cause):
    trips = Trips(registry, "avro")
    assert trips.reader.ready(data, headers)
    assert cause in trips.unreadable(data, headers)
    assert registry.requests == []


def test_a_schema_of_another_format_is_a_bad_record_that_names_it(registry):
    as_json, as_avro = registry.json_schema("t", {}, 1), registry.avro("u", "long", 1)
    assert "for the format `json-schema`" in Trips(registry, "avro").unreadable(as_json)
    assert "for the format `avro`" in Trips(registry, "protobuf").unreadable(as_avro)


def test_an_unknown_id_is_asked_for_once_and_again_later(registry, clock):
    trips, data = Trips(registry, "avro"), frame(1) + b"\2"
    for _ in range(100):
        assert trips.unreadable(data) == "the schema registry has no schema 1"
    assert len(registry.requests) == 1
    registry.register("t-value", "long")
    clock.now = registered.REFUSAL_SECONDS - 1
    assert trips.reader.ready(data, [])
    clock.now += 2
    trips.unreadable(data)  # `ready` has promised that this needs no request
    assert not trips.reader.ready(data, [])
    assert trips.read(data) == 1


def test_garbage_ids_from_many_threads_push_out_no_schema_and_are_bounded(registry, monkeypatch):
    monkeypatch.setattr(registered, "MAX_REFUSALS", 5)
    trips, good = Trips(registry, "avro"), registry.avro("t", "long", 1)
    garbage = [frame(number) for number in range(2, 30)]
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(trips.read, good) for _ in range(8)]
        assert all("has no schema" in each for each in pool.map(trips.unreadable, garbage))
    assert [each.result() for each in reads] == [1] * 8
    assert trips.reader.ready(good, [])
    assert sum(trips.reader.ready(each, []) for each in garbage) == 5


def test_a_key_and_a_value_may_each_have_their_schemas_guid_in_a_header(registry):
    headers = []
    key = registry.avro("t", "string", "a", key=True, headers=headers)
    value = registry.avro("t", "long", 1, headers=headers)
    values, keys = Trips(registry, "avro"), Trips(registry, "avro", is_key=True)
    assert not values.reader.ready(value, headers)
    assert (keys.read(key, headers), values.read(value, headers)) == ("a", 1)
    assert values.reader.ready(value, headers)
    assert values.read(headers[1][1] + value) == 1
    assert "has no schema" in values.unreadable(value, [(VALUE_HEADER, b"\1" + uuid4().bytes)])


def test_a_writer_follows_its_subject_and_registers_nothing(registry, clock):
    trips = Trips(registry, "avro")
    with pytest.raises(Unavailable, match="has no subject t-value: register it"):
        trips.write(1)
    registry.register("t-value", "int")
    assert not trips.writer.ready()
    assert trips.write(1) == frame(1) + b"\2"
    registry.register("t-value", "long")
    assert trips.writer.ready() and trips.write(1) == frame(1) + b"\2"
    clock.now += 61
    registry.answer = 503, b""
    assert not trips.writer.ready()
    assert trips.write(1) == frame(1) + b"\2" and trips.writer.ready()
    clock.now += 61
    registry.answer = None
    assert trips.write(1) == frame(2) + b"\2"
    assert all(each.startswith("GET") for each in registry.requests)


def test_a_writer_waits_for_a_subject_of_another_format(registry):
    registry.register("json", {}, "JSON")
    with pytest.raises(Unavailable, match="for the format `json-schema`"):
        Trips(registry, "avro", "json").write(1)


def test_nothing_is_written_in_the_clear_once_its_subject_wants_encryption(registry, clock):
    trips = Trips(registry, "avro")
    registry.register("t-value", "string")
    trips.write("a")
    rule = {"name": "pii", "kind": "TRANSFORM", "mode": "WRITEREAD", "type": "ENCRYPT"}
    registry.register("t-value", "string", ruleSet={"domainRules": [rule]})
    clock.now += 61
    with pytest.raises(Unavailable, match="encryption"):
        trips.write("a")
    assert not trips.writer.ready()


@pytest.mark.parametrize("in_url", [False, True])
def test_a_login_is_sent_and_never_shown(in_url, caplog):
    caplog.set_level(logging.DEBUG)
    with Registry(login=f"keylane:{PASSWORD}") as registry:
        data = frame(registry.register("t-value", "long")) + b"\2"
        settings = registry.settings()
        if in_url:
            url = registry.url.replace("//", f"//{registry.login}@")
            settings = settings_from({"KEYLANE_SCHEMA_REGISTRY_URL": url}, Path())
        assert reader_for(settings, "avro").read(data, []) == b"1"
        registry.login = "keylane:another"
        reasons = [why_unavailable(settings)]
    reasons.append(why_unavailable(settings))
    assert "HTTP 401" in reasons[0] and "cannot be reached" in reasons[1]
    assert "s3cret" not in f"{reasons} {caplog.text} {scrub(f'it was {PASSWORD}')}"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"url": " "}, "KEYLANE_SCHEMA_REGISTRY_URL is not set"),
        ({"url": "me:private@localhost:8081"}, "KEYLANE_SCHEMA_REGISTRY_URL must be an address"),
        ({"user_name": "private"}, "no setting KEYLANE_SCHEMA_REGISTRY_USER_NAME"),
        ({"timeout": "private"}, "KEYLANE_SCHEMA_REGISTRY_TIMEOUT must be a number"),
        ({"basic_auth_user_info": "private"}, "must be user:password"),
        ({"url": "http://a:private@localhost", "basic_auth_user_info": "b:private"}, "two logins"),
        ({"ssl_ca_location": "/private"}, "KEYLANE_SCHEMA_REGISTRY_SSL_* cannot be used"),
        ({"proxy": "me:private@localhost"}, "settings are wrong"),
        ({"bearer_auth_credentials_source": "STATIC_TOKEN"}, "settings are wrong"),
    ],
)
def test_a_wrong_setting_is_named_without_its_value(registry, variables, cause):
    reason = why_unavailable(registry.settings(**variables))
    assert cause in reason and "private" not in reason
    assert registry.requests == []
