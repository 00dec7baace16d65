"""Run with `pytest examples/order_saga`. It needs no service."""

from pathlib import Path

import pytest

from keylane.testing import Sandbox

LINES = [{"sku": "tea", "quantity": 2}, {"sku": "cup", "quantity": 1}]
ORDER = {"id": "A-1", "cents": 1200, "lines": LINES}
PAYMENT = {"type": "payment.confirmed", "payment_id": "P-1", "order_id": "A-1", "cents": 1200}


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_FOLDER", str(tmp_path))
    with Sandbox(Path(__file__).parent) as sandbox:
        for sku, quantity in (("tea", 5), ("cup", 1)):
            sandbox.run("stock", {"action": "receive", "sku": sku, "quantity": quantity})
        yield sandbox


def free(sandbox):
    return [sandbox.state("stock", sku)["free"] for sku in ("tea", "cup")]


def test_an_order_ships_once_it_is_paid(sandbox):
    run = sandbox.run("order", ORDER)
    assert (run.status, free(sandbox)) == ("waiting", [3, 0])
    sandbox.signal_from("payments", PAYMENT)
    assert (run.status, sandbox.state("stock", "tea")) == ("completed", {"free": 3, "held": {}})


def test_a_payment_may_come_first(sandbox):
    sandbox.signal_from("payments", PAYMENT)
    assert sandbox.run("order", ORDER).status == "completed"


def test_a_line_that_is_sold_out_releases_the_others(sandbox):
    sandbox.run("order", ORDER)
    run = sandbox.run("order", ORDER | {"id": "A-2"})
    assert (run.status, free(sandbox)) == ("failed", [3, 0])
    assert "cup has 0 free" in run.error


@pytest.mark.parametrize("ending", ["unpaid", "underpaid", "cancelled"])
def test_an_order_that_does_not_ship_releases_its_stock(sandbox, ending):
    run = sandbox.run("order", ORDER)
    if ending == "unpaid":
        run.wait(86401)
    elif ending == "underpaid":
        sandbox.signal_from("payments", PAYMENT | {"cents": 12})
    else:
        run.cancel()
    assert (run.status in ("failed", "cancelled"), free(sandbox)) == (True, [5, 1])


def test_the_night_finds_a_payment_with_no_parcel(sandbox, tmp_path):
    sandbox.signal_from("payments", PAYMENT)
    sandbox.run("order", ORDER)
    (tmp_path / "statement.csv").write_text("payment_id,cents\nP-1,1200\nP-2,500\n")
    [night] = sandbox.tick("nightly")
    assert (night.output["not_shipped"], night.delivered) == (["P-2"], False)


def test_no_crash_does_harm(sandbox):
    sandbox.signal_from("payments", PAYMENT)
    sandbox.crash_test("order", ORDER)
