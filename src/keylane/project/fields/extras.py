"""The extra that each format needs, and whether it is installed. None of it is imported."""

from collections.abc import Iterator
from importlib.util import find_spec

from keylane.project.documents import YamlNode
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.problems import Problem

_REGISTRY_CLIENT = ("attrs", "authlib", "cachetools", "certifi")
_MODULES = {
    "avro": ("fastavro", *_REGISTRY_CLIENT),
    "protobuf": ("google.protobuf", "google.type", *_REGISTRY_CLIENT),
    "json-schema": _REGISTRY_CLIENT,
}


def missing_extra(format: str | None) -> str | None:
    """What to do, if this format cannot be used here."""
    if all(map(_is_installed, _MODULES.get(format or "", ()))):
        return None
    return f"support for {format} is not installed. Run: pip install 'keylane[{format}]'"


def check_extras(spec: ConnectorSpec, node: YamlNode) -> Iterator[Problem]:
    for field, format in {"format": spec.format, "key_format": spec.key_format}.items():
        if cause := missing_extra(format):
            yield Problem(node.at(field), cause)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent package is missing too
        return False
