"""`python -m keylane.messages.schemas [FOLDER]` writes the JSON Schemas of the public topics."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from keylane.messages.receipts import Receipt
from keylane.messages.results import Result
from keylane.messages.verdicts import Verdict

Number = Annotated[str, Meta(pattern=r"^-?[0-9]+$")]


class DeadLetterHeaders(Struct, rename=lambda name: "keylane-" + name.replace("_", "-")):
    """The headers that a dead letter gains, as text. Its key and value are the original bytes.

    `truncated` is the size of a record that was too large to keep whole. `decoded` and
    `decoded-key` are its value and key as JSON, if a format could read them, and may be cut short.
    `run-id` and `operation-id` are those of an emitted record.
    """

    reason: str
    topic: str
    partition: Number
    offset: Number
    timestamp: Number
    role: str
    agent: str | msgspec.UnsetType = msgspec.UNSET
    connector: str | msgspec.UnsetType = msgspec.UNSET
    truncated: Number | msgspec.UnsetType = msgspec.UNSET
    event_id_path: str | msgspec.UnsetType = msgspec.UNSET
    decoded: str | msgspec.UnsetType = msgspec.UNSET
    decoded_key: str | msgspec.UnsetType = msgspec.UNSET
    run_id: str | msgspec.UnsetType = msgspec.UNSET
    operation_id: str | msgspec.UnsetType = msgspec.UNSET


RECORDS: dict[str, Any] = {
    "results": Result,
    "receipts": Receipt,
    "verdicts": Verdict,
    "dead-letter-headers": DeadLetterHeaders,
}


def schema_files() -> dict[str, str]:
    """The text of each file, by its name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.json": json.dumps(dialect | msgspec.json.schema(record), indent=2) + "\n"
        for name, record in RECORDS.items()
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "schemas")
    folder.mkdir(exist_ok=True)
    for file_name, text in schema_files().items():
        (folder / file_name).write_text(text)
