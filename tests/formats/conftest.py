import pytest
from formats.registry import Registry


@pytest.fixture
def registry():
    with Registry() as started:
        yield started
