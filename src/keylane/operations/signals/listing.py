"""The signals that are kept, and what became of one."""

from collections import Counter
from typing import Any

from keylane import metrics
from keylane.clock import to_datetime
from keylane.errors import UsageError
from keylane.lanes.keys import lane_id
from keylane.messages.agents import AgentSummary
from keylane.messages.api import MAX_TOTAL
from keylane.messages.waits import KeySignal
from keylane.operations.finding.filters import names_of
from keylane.operations.queries import rows_of
from keylane.operations.signals.storing import stored_signal
from keylane.store.database import Database
from keylane.store.renames import read_names


def list_kept(
    db: Database,
    *,
    agent: str | None = None,
    key: str | None = None,
    after: str | None = None,
    limit: int = 100,
) -> list[KeySignal]:
    """Oldest first. For the next page, give the last one's `signal_id` as `after`."""
    rows = rows_of(db, "list_kept_signals", **_filters(db, agent, key), after=after, limit=limit)
    if agent and not rows:
        names_of(db, agent)  # refuses an unknown one
    return [_shown(row) for row in rows]


def count_kept(db: Database, *, agent: str | None = None, key: str | None = None) -> int:
    filters = _filters(db, agent, key)
    return int(rows_of(db, "count_kept_signals", **filters, most=MAX_TOTAL + 1)[0][0])


def kept_in_lane(db: Database, lane: str, limit: int) -> list[KeySignal]:
    rows = rows_of(db, "list_kept_signals", agent=None, lanes=[lane], after=None, limit=limit)
    return [_shown(row) for row in rows]


def find_signals(db: Database, ids: list[str]) -> dict[str, KeySignal]:
    """Those that have arrived. The id of a duplicate finds the first."""
    return {row.asked: _shown(row) for row in rows_of(db, "find_key_signals", ids=ids)}


def _filters(db: Database, agent: str | None, key: str | None) -> dict[str, Any]:
    if key is None:
        return {"agent": agent, "lanes": None}
    if agent is None:
        raise UsageError("A key belongs to an agent, so name the agent too.")
    return {"agent": agent, "lanes": [lane_id(read_names(db).original(agent), key)]}


def _shown(row: Any) -> KeySignal:
    event = stored_signal(row.body).event if row.body else None
    return KeySignal(
        signal_id=row.id,
        agent_name=row.agent,
        key=event.key if event else None,
        name=row.name,
        state="delivered" if row.state == "kept" and row.run_id else row.state,
        run_id=row.run_id,
        by=row.sender,
        sent_at=to_datetime(row.at),
        expires_at=to_datetime(row.expires_at) if row.state == "kept" else None,
        source=event.source if event else None,
    )


class KeptGauge:
    def __init__(self) -> None:
        self._names: set[str] = set()

    def measure(self, db: Database, agents: list[AgentSummary]) -> None:
        latest = {name: agent.agent_name for agent in agents for name in agent.names}
        counts = Counter[str]()
        for name, count in rows_of(db, "kept_signals_by_agent"):
            counts[latest.get(name, name)] += count
        self._names |= counts.keys()
        for name in self._names:
            metrics.KEPT_SIGNALS.labels(name).set(counts[name])
