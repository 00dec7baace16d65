"""The benchmark's measure of a claim, at a size where a walk over tenants or runs would show."""

import pytest

from benchmarks.tenants import claim_costs
from keylane.store.database import connect
from keylane.store.migrate import migrate


@pytest.mark.parametrize("held", [None, "cap", "rate"])
def test_a_claim_reads_no_more_among_many_tenants_and_runs(url, at, held):
    names = iter("abc")

    def database():
        migrate(settings := at(url, next(names)))
        return connect(settings)

    sizes = (10, 50, 1), (5, 1000, 1), (300, 1000, 1)
    small, *larger = claim_costs(database, sizes, held, samples=5)
    assert max(each["pages"] for each in larger) < 2 * small["pages"]
