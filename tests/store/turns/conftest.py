import pytest

from keylane.store.database import connect
from keylane.store.migrate import migrate


@pytest.fixture
def db(settings):
    migrate(settings)
    with connect(settings) as db:
        yield db
