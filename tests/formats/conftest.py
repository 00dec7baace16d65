import pytest
from formats.protos import Everything, Order
from formats.registry import Registry


@pytest.fixture
def registry():
    with Registry() as started:
        yield started


@pytest.fixture(scope="module")
def shared():
    with Registry() as registry:
        registry.protobuf("t", Everything())
        registry.protobuf("orders", Order())
        yield registry
