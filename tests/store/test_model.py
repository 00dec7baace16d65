"""The lane and slot rules, under concurrent use of the SQL. `make test-claims` tries longer."""

import os

import pytest
from store.model import Model, WideModel

from keylane.store.migrate import migrate

SEEDS = os.environ.get("KEYLANE_TEST_SEEDS", "1").split()
ROUNDS = int(os.environ.get("KEYLANE_TEST_ROUNDS", 4))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", [Model, WideModel])
def test_the_rules_hold_whatever_happens_at_once(url, at, model, seed):
    migrate(at(url))
    model(at(url), seed).run(ROUNDS)
