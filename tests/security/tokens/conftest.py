import gc

import pytest
from security.tokens.broker import AWS

from keylane.streams.login import choice


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """No token of an earlier test, and dummy AWS credentials with no other provider."""
    monkeypatch.setattr(choice, "_logins", {})
    for name, value in AWS.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, value)


@pytest.fixture(scope="module", autouse=True)
def no_clients_left():
    """One that is garbage goes on asking for tokens, and would log amid a later test's output."""
    yield
    gc.collect()
