"""The runs that a filter finds: a page of them, and how many there are."""

from typing import Any

from keylane.clock import SECOND, from_datetime
from keylane.ids import first_id_at
from keylane.messages.api import MAX_TOTAL
from keylane.messages.results import ENDED
from keylane.messages.runs import RunSummary
from keylane.operations.finding.filters import (
    RunFilter,
    children_among,
    full_deployment,
    lanes_of,
    names_of,
    stored_tenant,
)
from keylane.operations.finding.older_runs import UNREAD, require_deployments
from keylane.operations.queries import rows_of, structs_of
from keylane.store.database import Database

ID_SLACK = 61 * SECOND  # past the minute of the index `ended_out_of_time`
_END_OF_TIME = 16**14 - 1 - ID_SLACK
_AFTER_IDS = "\U0010ffff"


class Matching:
    """Raises if the filter names an agent or a deployment that there is not."""

    def __init__(self, db: Database, wanted: RunFilter) -> None:
        self._db = db
        if wanted.parent is not None:
            wanted = wanted._replace(ids=children_among(db, wanted.parent, wanted.ids))
        agents = None if wanted.agent is None else names_of(db, wanted.agent)
        self._values: dict[str, Any] = wanted._asdict() | {
            "agent": agents and agents[0],
            "agents": agents,
            "lanes": None if wanted.key is None else lanes_of(db, wanted.key, agents),
            "tenant": stored_tenant(db, wanted.tenant),
            "failed_since": wanted.failed_since and from_datetime(wanted.failed_since),
            **_span(db, wanted),
            **_cases(wanted.error or ""),
        }
        self._values |= _shelves(db, wanted, agents)
        del self._values["key"]

    def arguments(self, limit: int | None, before: str | None = None) -> dict[str, Any]:
        """Those of the query `matching_runs`."""
        high = min(self._values["high"], before or _AFTER_IDS)
        return self._values | {"before": before, "high": high, "limit": limit, "ordered": False}

    def newest(self, limit: int, before: str | None = None) -> list[RunSummary]:
        arguments = self.arguments(limit, before) | {"ordered": True}
        return structs_of(self._db, RunSummary, "list_runs", **arguments)

    def count(self, most: int = MAX_TOTAL + 1) -> int:
        return int(rows_of(self._db, "count_matching_runs", **self.arguments(most))[0][0])

    def page(self, limit: int, before: str | None) -> tuple[list[RunSummary], int]:
        """One run more than `limit`, if there is one, and the total."""
        found = self.newest(limit + 1, before)
        return found, self.count() if before or len(found) > limit else len(found)


def _cases(text: str) -> dict[str, str]:
    """Its letters outside ASCII, in both cases."""
    pairs = {each.upper(): each.lower() for each in text if not each.isascii()}
    pairs = {capital: small for capital, small in pairs.items() if len(capital + small) == 2}
    return {"capitals": "".join(pairs), "small": "".join(pairs.values())}


def _span(db: Database, wanted: RunFilter) -> dict[str, Any]:
    """The times, and the ids between which the ended runs of those times lie."""
    since = from_datetime(wanted.since) if wanted.since else 0
    until = min(from_datetime(wanted.until), _END_OF_TIME) if wanted.until else _END_OF_TIME
    low = first_id_at(min(since, _END_OF_TIME) - ID_SLACK) if wanted.since else ""
    high = first_id_at(until + ID_SLACK) if wanted.until else _AFTER_IDS
    if wanted.since or wanted.until:
        [(first, last)] = rows_of(db, "ids_out_of_time", since=since, until=until)
        if first:
            low, high = min(low, first), max(high, last + _AFTER_IDS)
    return {"since": since, "until": until, "low": low, "high": high}


def _shelves(db: Database, wanted: RunFilter, agents: list[str] | None) -> dict[str, Any]:
    """A shelf has the ended runs of one deployment, agent and status.

    They are read unless the filter has a field that another index serves better.
    """
    narrow = wanted.key, wanted.error, wanted.cause, wanted.failed_since, wanted.ids, wanted.tenant
    shelved = bool(agents or wanted.status or wanted.deployment) and not (
        wanted.unresolved or any(each is not None for each in narrow)
    )
    if deployment := wanted.deployment:
        require_deployments(db)
    is_open = wanted.status and wanted.status not in ENDED
    shelves = rows_of(db, "list_shelves") if deployment or (shelved and not is_open) else []
    if deployment:
        deployment = full_deployment(db, deployment, {s.deployment for s in shelves} - {UNREAD})
    found = [
        shelf
        for shelf in shelves
        if deployment in (None, shelf.deployment)
        and wanted.status in (None, shelf.status)
        and (agents is None or shelf.agent in agents)
    ]
    return {
        "deployment": deployment,
        "shelf_deployments": [each.deployment for each in found] if shelved else None,
        "shelf_agents": [each.agent for each in found] if shelved else None,
        "shelf_statuses": [each.status for each in found] if shelved else None,
    }
