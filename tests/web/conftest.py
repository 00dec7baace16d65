import pytest
from support.shop import open_shop


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    with open_shop(services, tmp_path_factory.mktemp("shop")) as shop:
        yield shop
        own = (line for line in shop.node.log.splitlines() if "users' code raised" not in line)
        assert "Traceback" not in "".join(own)
