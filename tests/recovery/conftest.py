import pytest
from recovery.bank import Bank


@pytest.fixture
def bank(services, tmp_path):
    with Bank(services, tmp_path) as bank:
        yield bank
