"""A loopback server with the REST API of Confluent's Schema Registry, and its clients' records."""

import base64
import json
import re
import threading
from hashlib import md5
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from uuid import UUID

from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
    topic_subject_name_strategy,
)
from confluent_kafka.serialization import MessageField, SerializationContext
from support.loopback import Handler, LoopbackServer

from keylane.settings import settings_from

PROTO_TEXT = 'syntax = "proto3";\n// As text, which only `format=serialized` avoids.\n'


class Refusal(Exception):
    def __init__(self, code, message):
        self.status = int(str(code)[:3])
        self.body = {"error_code": code, "message": message}


class Registry(LoopbackServer):
    """`with Registry() as registry`. It keeps its schemas through `stop` and `start`.

    `answer = (503, b"...")` is given to every request instead. `login` demands "user:password".
    """

    def __init__(self, login=None):
        super().__init__(_Handler)
        self.login = login
        self.answer = None
        self.requests = []
        self.schemas = []
        self.subjects = {}
        self._lock = threading.Lock()
        self._client = None

    @property
    def variables(self):
        login = {"KEYLANE_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO": self.login} if self.login else {}
        return {"KEYLANE_SCHEMA_REGISTRY_URL": self.url, **login}

    def settings(self, **others):
        named = {f"KEYLANE_SCHEMA_REGISTRY_{name.upper()}": each for name, each in others.items()}
        return settings_from(self.variables | named, Path())

    def client(self):
        login = {"basic.auth.user.info": self.login} if self.login else {}
        self._client = self._client or SchemaRegistryClient({"url": self.url, **login})
        return self._client

    def register(self, subject, schema, kind="AVRO", references=(), **more):
        """Returns the id. `references` are (name, subject, version)."""
        body = {
            "schema": schema if kind == "PROTOBUF" else json.dumps(schema),
            "schemaType": kind,
            "references": [{"name": n, "subject": s, "version": v} for n, s, v in references],
        }
        return self._register(subject, body | more)

    # Records, by confluent-kafka's serializers, which register the schema under the topic's
    # subject. With a list as `headers`, they put its GUID there and not before the record.

    def avro(self, topic, schema, value, *, key=False, references=(), headers=None):
        from confluent_kafka.schema_registry.avro import AvroSerializer

        schema = _schema({"type": schema} if type(schema) is str else schema, "AVRO", references)
        serializer = AvroSerializer(self.client(), schema, conf=_conf(headers))
        return serializer(value, _context(topic, key, headers))

    def json_schema(self, topic, schema, value, *, key=False, references=(), headers=None):
        from confluent_kafka.schema_registry.json_schema import JSONSerializer

        schema = _schema(schema, "JSON", references)
        serializer = JSONSerializer(schema, self.client(), conf=_conf(headers))
        return serializer(value, _context(topic, key, headers))

    def protobuf(self, topic, message, *, key=False, headers=None):
        from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

        serializer = ProtobufSerializer(type(message), self.client(), conf=_conf(headers))
        return serializer(message, _context(topic, key, headers))

    # Values, by its deserializers.

    def read_avro(self, data):
        from confluent_kafka.schema_registry.avro import AvroDeserializer

        return AvroDeserializer(self.client(), conf=_conf())(data, _context("any"))

    def read_json_schema(self, data):
        from confluent_kafka.schema_registry.json_schema import JSONDeserializer

        deserializer = JSONDeserializer(None, schema_registry_client=self.client(), conf=_conf())
        return deserializer(data, _context("any"))

    def read_protobuf(self, data, message_type):
        from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer

        return ProtobufDeserializer(message_type, _conf())(data, _context("any"))

    def _register(self, subject, body):
        stored = _stored(body)
        with self._lock:
            if stored not in self.schemas:
                self.schemas.append(stored)
            schema_id = self.schemas.index(stored) + 1
            if schema_id not in self.subjects.setdefault(subject, []):
                self.subjects[subject].append(schema_id)
        return schema_id

    def _guid(self, schema_id):
        return str(UUID(bytes=md5(json.dumps(self.schemas[schema_id - 1]).encode()).digest()))

    def _shown(self, schema_id, query):
        if not 1 <= schema_id <= len(self.schemas):
            raise Refusal(40403, f"Schema {schema_id} not found")
        shown = self.schemas[schema_id - 1] | {"guid": self._guid(schema_id)}
        if shown["schemaType"] == "PROTOBUF":
            serialized = query.get("format") == "serialized"
            shown["schema"] = _descriptor(shown["schema"]) if serialized else PROTO_TEXT
        return {name: each for name, each in shown.items() if each not in ("AVRO", [])}

    def _version(self, subject, version, query):
        ids = self._ids(subject)
        number = len(ids) if version in ("latest", "-1") else int(version)
        if not 1 <= number <= len(ids):
            raise Refusal(40402, f"Version {version} not found.")
        names = {"subject": subject, "version": number, "id": ids[number - 1]}
        return names | self._shown(ids[number - 1], query)

    def _ids(self, subject):
        if subject not in self.subjects:
            raise Refusal(40401, f"Subject '{subject}' not found.")
        return self.subjects[subject]

    def serve(self, method, path, query, body):
        match method, *map(unquote, path.strip("/").split("/")):
            case "GET", "schemas", "ids", number if re.fullmatch(r"\d+", number):
                if int(number) < 2**31:
                    return self._shown(int(number), query)
            case "GET", "schemas", "guids", guid:
                ids = range(1, len(self.schemas) + 1)
                return self._shown(next((n for n in ids if self._guid(n) == guid), 0), query)
            case "GET", "subjects":
                return list(self.subjects)
            case "GET", "subjects", subject, "versions":
                return list(range(1, len(self._ids(subject)) + 1))
            case "GET", "subjects", subject, "versions", version:
                return self._version(subject, version, query)
            case "POST", "subjects", subject, "versions":
                schema_id = self._register(subject, body)
                return {"id": schema_id, "guid": self._guid(schema_id)}
            case "POST", "subjects", subject:
                for number, schema_id in enumerate(self._ids(subject), 1):
                    if self.schemas[schema_id - 1] == _stored(body):
                        return self._version(subject, str(number), query)
                raise Refusal(40403, "Schema not found")
        raise Refusal(404, "HTTP 404 Not Found")


def _stored(body):
    defaults = {"schemaType": "AVRO", "references": []}
    return defaults | {name: each for name, each in body.items() if each}


def _descriptor(text):
    """The registry keeps a .proto as text, and makes a descriptor of that without linking it.

    So the file has lost its name, and a field names its type as the text did, and not its kind.
    """
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    file = FileDescriptorProto.FromString(base64.b64decode(text))
    file.name = "default"
    messages = list(file.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            if field.type_name:
                field.ClearField("type")
                field.type_name = field.type_name.removeprefix(f".{file.package}.").lstrip(".")
    return base64.b64encode(file.SerializeToString()).decode()


def _schema(schema, kind, references):
    return Schema(json.dumps(schema), kind, [SchemaReference(*each) for each in references])


def _conf(headers=None):
    in_header = {} if headers is None else {"schema.id.serializer": header_schema_id_serializer}
    return {"subject.name.strategy": topic_subject_name_strategy, **in_header}


def _context(topic, key=False, headers=None):
    return SerializationContext(topic, MessageField.KEY if key else MessageField.VALUE, headers)


class _Handler(Handler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        registry, url = self.server.owner, urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        registry.requests.append(f"{self.command} {self.path}")
        login = registry.login and f"Basic {base64.b64encode(registry.login.encode()).decode()}"
        try:
            if login and self.headers["Authorization"] != login:
                raise Refusal(401, "Unauthorized")
            query, body = dict(parse_qsl(url.query)), json.loads(sent or "{}")
            status, answer = 200, registry.serve(self.command, url.path, query, body)
        except Refusal as refusal:
            status, answer = refusal.status, refusal.body
        status, data = registry.answer or (status, json.dumps(answer).encode())
        self.send(status, data, "application/vnd.schemaregistry.v1+json")

    do_POST = do_GET
