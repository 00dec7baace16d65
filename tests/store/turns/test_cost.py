"""The benchmark's measure of a claim, at a size where a walk over tenants or runs would show."""

import pytest

from benchmarks.tenants import claim_cost
from keylane.store.database import connect
from keylane.store.migrate import migrate


@pytest.mark.parametrize("held", [None, "cap", "rate"])
def test_a_claim_reads_no_more_among_many_tenants_and_runs(url, at, held):
    pages = []
    for name, tenants, runs in ("few", 10, 50), ("many", 500, 1500):
        migrate(at(url, name))
        with connect(at(url, name)) as db:
            pages.append(claim_cost(db, tenants, runs, held, claims=5)["pages"])
    assert pages[1] < 2 * pages[0]
