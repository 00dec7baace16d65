"""The agents that events can be sent to."""

from collections.abc import Collection
from typing import NamedTuple

from keylane.errors import UsageError
from keylane.operations.events import check_agent
from keylane.operations.queries import rows_of
from keylane.store.database import Database
from keylane.store.renames import read_names


class Recipients(NamedTuple):
    current: Collection[str] = ()  # those of the deployment that runs, or ran last, by any name
    removed: Collection[str] = ()  # those that only other deployments had
    running: bool = False  # whether any worker is up

    def check(self, agent: str, in_folder: Collection[str] = ()) -> None:
        """Raise `UsageError` unless the agent is deployed, or a project folder is about to be."""
        if agent in self.removed and (self.running or agent not in in_folder):
            raise UsageError(
                f"The agent {agent!r} was removed: the latest deployment does not have it. "
                "Nothing was sent. `keylane agents list` shows those that exist."
            )
        check_agent(agent, [*self.current, *in_folder])


def recipients(db: Database) -> Recipients:
    rows, names = rows_of(db, "current_agents"), read_names(db)
    current = [
        name for row in rows if row.current for name in (row.agent, *names.others(row.agent))
    ]
    return Recipients(
        current,
        [row.agent for row in rows if row.agent not in current],
        any(row.running for row in rows),
    )
