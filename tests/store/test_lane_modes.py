"""What the tables know of the lane modes must agree with the rules."""

from typing import get_args

import pytest
from msgspec import Raw

from keylane.journal.changes import as_text
from keylane.lanes import rules
from keylane.messages.commands import Event, OnConflict, Submit
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL


class Rows(dict):
    def put(self, key, row, due=None):
        self[key] = row

    def delete(self, key):
        del self[key]


@pytest.mark.parametrize("mode", get_args(OnConflict))
def test_the_column_dismisses_is_true_of_the_modes_that_drop_or_replace_a_run(settings, mode):
    rows, events = Rows(), [Event(run_id=str(n), agent="a", lane="l", at=n) for n in range(1000)]
    commands = (Submit(event=each, payload=Raw(b"{}"), on_conflict=mode) for each in events)
    dismisses = any(rules.submit(rows, command, 0).dismissal for command in commands)

    migrate(settings)
    definition = as_text({"concurrency": {"key": "k", "on_conflict": mode}})
    agents = as_text([{"agent": "a", "slots": 1, "definition": definition}])
    with connect(settings) as db:
        db.execute(SQL["introduce_deployment"], {"deployment": "d", "agents": agents})
        assert scalar(db, "select dismisses from deployed_agents") == dismisses
