"""State is in PostgreSQL alone, so a restore sets it back. The results say of which keys."""

from keylane.clock import from_datetime
from keylane.journal.changes import as_text
from keylane.lanes.keys import lane_id
from keylane.messages.commands import shown_key
from keylane.operations.queries import from_text, rows_of
from keylane.project.model import Project
from keylane.recovery.diagnosis import Facts
from keylane.recovery.topic_reader import RunOutcome
from keylane.store.database import Database
from keylane.store.renames import read_names

LISTED = 100


class MissedRuns:
    """The completed runs of agents with state, of whose end PostgreSQL knows nothing."""

    def __init__(self, db: Database, project: Project) -> None:
        self._db, self._names = db, read_names(db)
        agents = self._names.agents(project)
        self._agents = {name for name, agent in agents.items() if agent.spec.state}
        self._runs: dict[str, tuple[str, str, str, int]] = {}

    def see(self, run: RunOutcome) -> None:
        if run.status == "completed" and run.agent_name in self._agents and run.key is not None:
            lane = lane_id(self._names.original(run.agent_name), run.key)
            key, at = as_text(shown_key(run.key)), from_datetime(run.ended_at)
            self._runs[run.run_id] = lane, run.agent_name, key, at

    def mark(self, kept_since: int) -> None:
        """Before the recovery ends them. Retention has removed older ones, which are not missed."""
        if runs := [(id, *run) for id, run in self._runs.items() if run[-1] >= kept_since]:
            names = "ids", "lanes", "agents", "keys", "ats"
            columns = dict(zip(names, map(list, zip(*runs, strict=True)), strict=True))
            rows_of(self._db, "note_missed_states", **columns)

    def report(self) -> Facts:
        rows = rows_of(self._db, "stale_states", limit=LISTED) if self._agents else []
        listed = [
            {"agent_name": it.agent, "key": from_text(it.key), "missed_runs": it.missed_runs}
            for it in rows
        ]
        return {"stale_state_count": rows[0].total, "stale_states": listed} if rows else {}
