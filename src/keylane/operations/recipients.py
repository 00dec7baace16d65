"""The agents that events can be sent to."""

from collections.abc import Collection
from typing import NamedTuple

from keylane.errors import UsageError
from keylane.operations.common import rows_of
from keylane.operations.events import check_agent
from keylane.store.database import Database


class Recipients(NamedTuple):
    current: Collection[str] = ()  # those of the deployment that runs, or that ran last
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
    rows = rows_of(db, "current_agents")
    return Recipients(
        [row.agent for row in rows if row.current],
        [row.agent for row in rows if not row.current],
        any(row.running for row in rows),
    )
