"""Checks that a connector's fields mean something together, and finds its codec."""

import inspect
from collections.abc import Iterator

from keylane.messages.results import Result
from keylane.project import signatures
from keylane.project.code import ProjectCode
from keylane.project.documents import YamlNode
from keylane.project.fields.connectors import WITH_SCHEMA, ConnectorSpec
from keylane.project.problems import LoadError, Problem
from keylane.project.sources import CODECS


def link_connector(spec: ConnectorSpec, node: YamlNode, code: ProjectCode) -> Iterator[Problem]:
    field = "decode" if spec.mode == "inbound" else "encode"
    if reference := getattr(spec, field):
        if "format" in spec.model_fields_set:
            cause = f"`{field}` takes the place of `format`; remove one of them"
            yield Problem(node.at("format"), cause)
        try:
            _check_codec(code, reference, field)
        except LoadError as error:
            defined = code.place_of(error.function) if error.function else None
            yield error.problem(defined or node.at(field))
    for field, cause in _outbound_faults(spec, node) if spec.mode == "outbound" else ():
        yield Problem(node.at(field), cause)


def _check_codec(code: ProjectCode, reference: str, field: str) -> None:
    function = code.function(CODECS, reference)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise LoadError("a codec must return its result, not yield it", function=function)
    signatures.check_positional(function, f"a function for `{field}`", "value", "headers")


def _outbound_faults(spec: ConnectorSpec, node: YamlNode) -> Iterator[tuple[str, str]]:
    """Each with the field that it is about. A field that is invalid has been reported already."""
    written = {name for name, value in node.plain().items() if value is not None}
    if written - spec.model_fields_set & {"format", "value", "key"}:
        return
    for field in ("format", "key_format"):
        if getattr(spec, field) == "debezium":
            yield field, f"debezium is only read; write `{field}: json` or `{field}: avro`"
    if spec.subject and spec.format not in WITH_SCHEMA:
        formats = "`format: avro`, `protobuf` or `json-schema`"
        yield "subject", f"a subject is for {formats}; set one of them, or remove `subject`"
    if spec.message and spec.format != "protobuf":
        yield "message", "`message` is for `format: protobuf`; set that, or remove `message`"
    if spec.format in ("text", "bytes") and spec.value == "result":
        yield "format", f"a result is not {spec.format}; add `value: output`"
    if spec.format in WITH_SCHEMA and "value" not in written:
        cause = "add `value: output`, or `value: result` if the schema is that of a whole result"
        yield "format", f"say what is written as {spec.format}: {cause}"
    if spec.key_format and not spec.key:
        yield "key_format", "`key_format` needs `key`, the path of the key in what is written"
    paths = [("headers", each.path) for each in spec.headers.values() if not isinstance(each, str)]
    for field, path in [("key", spec.key), *paths] if spec.value == "result" else ():
        if path and path.partition(".")[0] not in Result.__struct_fields__:
            yield field, f"a result has no {path}; write output.{path}, or add `value: output`"
    if spec.value == "output" and (others := sorted({*spec.statuses} - {"completed"})):
        cause = f"a {others[0]} run has no output; give those runs a connector with `value: result`"
        yield "statuses", cause
