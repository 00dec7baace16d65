"""Reads the JSON Schema that an agent's `output_schema` names."""

import json
from typing import Any

from keylane.project.problems import Place, Refused, suggestion
from keylane.project.sources import MAX_FILE_BYTES


def read_output_schema(name: str, sources: dict[str, bytes]) -> dict[str, Any]:
    file = f"schemas/{_bare(name)}.json"
    if file not in sources:
        known = [_bare(path) for path in sources if path.startswith("schemas/")]
        raise Refused(f"there is no {file}{suggestion(name, known)}")
    if len(sources[file]) > MAX_FILE_BYTES:
        raise Refused("the file is larger than 1 MB", Place(file))
    try:
        schema = json.loads(sources[file])
        if not isinstance(schema, dict):
            raise Refused("a schema must be a JSON object", Place(file))
        _check(schema, Place(file))
    except json.JSONDecodeError as error:
        raise Refused(f"not valid JSON: {error.msg}", Place(file, error.lineno)) from None
    except UnicodeDecodeError:
        raise Refused("save the file as UTF-8 text", Place(file)) from None
    except RecursionError:
        raise Refused("the schema is nested too deeply", Place(file)) from None
    return schema


def _bare(name: str) -> str:
    return name.removeprefix("schemas/").removesuffix(".json")


def _check(schema: dict[str, Any], place: Place) -> None:
    import jsonschema  # slow to import, and most projects have no schema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise Refused(f"not a JSON Schema: at {error.json_path}, {error.message}", place) from None
