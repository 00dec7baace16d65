import pytest
from support.world import World


@pytest.fixture
def fresh_world(services, tmp_path):
    with World(services, tmp_path) as world:
        yield world
