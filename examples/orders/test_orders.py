"""Run with `pytest examples/orders`. It needs no service."""

import json
from pathlib import Path

import pytest

from keylane.testing import Sandbox

ORDER = {"id": 1, "customer": "ana", "total": "19.90", "ordered_at": "2025-01-31T09:30:00.000000Z"}


@pytest.fixture
def sandbox():
    return Sandbox(Path(__file__).parent)


def change(sandbox, op, before=None, after=None):
    """A record of Debezium's, as the agent gets it."""
    record = {"op": op, "before": before, "after": after, "source": {"table": "orders"}}
    return sandbox.decode("orders", json.dumps(record).encode())


def test_a_new_order_gets_an_invoice(sandbox):
    invoice = sandbox.run("invoice", change(sandbox, "c", after=ORDER)).output
    assert (invoice["status"], invoice["tax"], invoice["gross"]) == ("OPEN", "3.78", "23.68")


def test_a_deleted_orders_invoice_is_void(sandbox):
    assert sandbox.run("invoice", change(sandbox, "d", before=ORDER)).output["status"] == "VOID"


def test_no_crash_does_harm(sandbox):
    sandbox.crash_test("invoice", change(sandbox, "u", after=ORDER))
