import pytest
from support.shop import open_shop


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    with open_shop(services, tmp_path_factory.mktemp("shop")) as shop:
        yield shop
        assert not shop.node.own_tracebacks
