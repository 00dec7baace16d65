"""What to tell a sender who waits for a run that was erased, or for a duplicate of one."""

import msgspec
from msgspec import structs

from keylane.clock import to_datetime
from keylane.messages.dispatch import Admit
from keylane.messages.results import Result
from keylane.operations.queries import rows_of
from keylane.store.database import Database


def erased_ends(db: Database, ids: list[str]) -> dict[str, Result]:
    """By the id that the sender was given."""
    ends = {}
    for id, run_id, admission, removed_at in rows_of(db, "read_erased_ends", ids=ids):
        event = msgspec.json.decode(admission, type=Admit).event
        ends[id] = Result(
            run_id=run_id,
            agent_name=event.agent,
            status="cancelled",
            error="the run was erased",
            ended_at=to_datetime(removed_at),
            context=structs.replace(event, tenant=None).context(),
            source=event.source,
        )
    return ends
