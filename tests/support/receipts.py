"""Receipts as another system would write them, and the example runs."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jsonschema

SCHEMAS = Path(__file__).parents[2] / "schemas"
CASES = Path(__file__).parents[1] / "health" / "cases"
NOON = datetime(2026, 1, 15, 12, tzinfo=UTC)


def receipt(kind, at=0, run_id="r", **fields):
    """`at` and `deadline` are times, or seconds after noon."""
    fields = {"v": 1, "kind": kind, "workflow_id": "w", "run_id": run_id, "at": at} | fields
    for name in ("at", "deadline"):
        if isinstance(fields.get(name), int | float):
            fields[name] = after_noon(fields[name])
        if isinstance(fields.get(name), datetime):
            fields[name] = fields[name].isoformat()
    return fields


def after_noon(seconds):
    return NOON + timedelta(seconds=seconds)


def case_receipts():
    return [json.loads(line) for line in (CASES / "receipts.jsonl").read_text().splitlines()]


def case_verdicts():
    records = map(json.loads, (CASES / "verdicts.jsonl").read_text().splitlines())
    return {record["run_id"]: record["verdict"] for record in records}


def ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


def validate(name, record):
    """Check a record against the file in schemas/."""
    jsonschema.validate(record, json.loads((SCHEMAS / f"{name}.json").read_text()))
