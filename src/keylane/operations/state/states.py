"""Listing, reading and clearing the state of keys."""

from keylane.errors import NotFound
from keylane.lanes.keys import lane_id
from keylane.messages.api import MAX_TOTAL
from keylane.messages.state.states import ClearedState, StateDetail, StateSummary
from keylane.operations.finding.filters import names_of
from keylane.operations.queries import as_struct, from_text, require_text, rows_of, structs_of
from keylane.store.database import Database
from keylane.store.renames import read_names


def state_id_of(db: Database, agent: str, key: str) -> str:
    """By any name that the agent has had."""
    require_text("agent", agent)
    return lane_id(read_names(db).original(agent), key)


def list_states(
    db: Database,
    agent: str | None = None,
    after: str | None = None,
    limit: int = 100,
    only: str | None = None,
) -> list[StateSummary]:
    """In the order of their ids. `only` is one of those."""
    filters = {"agent": agent, "after": after, "limit": limit, "only": only}
    found = structs_of(db, StateSummary, "list_states", **filters)
    if agent and not found:
        names_of(db, agent)  # refuses an unknown one
    return found


def count_states(db: Database, agent: str | None = None) -> int:
    return int(rows_of(db, "count_states", agent=agent, most=MAX_TOTAL + 1)[0][0])


def show_state(db: Database, state_id: str) -> StateDetail:
    if not (rows := rows_of(db, "show_state", lane=state_id)):
        raise NotFound(f"No state has the id {state_id}. See `keylane state list`.")
    return as_struct(StateDetail, rows[0], value=from_text(rows[0].shown) or {})


def show_state_of(db: Database, agent: str, key: str) -> StateDetail:
    try:
        return show_state(db, state_id_of(db, agent, key))
    except NotFound:
        names_of(db, agent)  # refuses an unknown one
        raise NotFound(f"{agent} has no state for the key {key!r}.") from None


def clear_state(db: Database, state_id: str, by: str) -> ClearedState:
    """A run that has read the state already stores none of its changes."""
    found = show_state(db, state_id)
    rows_of(db, "clear_state", lane=state_id, by=by)
    return ClearedState(state_id, found.agent_name, found.key, by, found.open_run_id)
