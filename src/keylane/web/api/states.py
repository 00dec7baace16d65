"""The state of keys."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from keylane.errors import UsageError
from keylane.messages.api import Page
from keylane.messages.state.states import ClearedState, StateDetail, StateSummary
from keylane.operations.state import states
from keylane.store.database import Database
from keylane.web.api.shapes import OfAgent
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Who

router = Router(tags=["State"], dependencies=OPERATOR_ONLY)


class StateFilter(OfAgent):
    key: Annotated[str | None, Field(description="Only this key's. It needs `agent`.")] = None


def page_for(db: Database, asked: StateFilter) -> Page[StateSummary]:
    if asked.key is not None and not asked.agent:
        raise UsageError("A key belongs to an agent. Give `agent` too.")
    only = None if asked.key is None else states.state_id_of(db, asked.agent or "", asked.key)
    found = states.list_states(db, asked.agent, asked.cursor, asked.limit + 1, only)
    total = len(found) if only else states.count_states(db, asked.agent)
    return page_of(found, asked.limit, "state_id", total)


@router.get("/states")
def list_states(db: Database, asked: Annotated[StateFilter, Query()]) -> Page[StateSummary]:
    """The keys that have state, in the order of their ids."""
    return page_for(db, asked)


@router.get("/states/{state_id}")
def show_state(db: Database, state_id: str) -> StateDetail:
    """A key's state, as its last completed run left it."""
    return states.show_state(db, state_id)


@router.delete("/states/{state_id}")
def clear_state(db: Database, who: Who, state_id: str) -> ClearedState:
    """Clear a key's state. A run that has read it already stores none of its changes."""
    return states.clear_state(db, state_id, who.name)
