"""What runs can be filtered by, and what the names in a filter stand for."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from keylane.errors import NotFound, UsageError
from keylane.journal.changes import as_text
from keylane.lanes.keys import lane_id, tenant_name
from keylane.messages.runs import ListedStatus
from keylane.operations.queries import require_text, rows_of
from keylane.project.problems import suggestion
from keylane.store.database import Database
from keylane.store.renames import read_names
from keylane.times import parse_time


class RunFilter(NamedTuple):
    agent: str | None = None
    status: ListedStatus | None = None
    key: str | None = None
    error: str | None = None  # text anywhere in it
    cause: str | None = None  # as a group of failures has it
    deployment: str | None = None
    since: datetime | None = None  # of its creation
    until: datetime | None = None
    unresolved: bool = False
    failed_since: datetime | None = None
    ids: list[str] | None = None
    tenant: str | None = None
    parent: str | None = None  # the run that asked for it


def typed_filter(typed: Mapping[str, Any], *, to_act: bool = False) -> RunFilter:
    """From what a person has typed. A blank field filters nothing, so an action refuses it."""
    fields = {}
    for name, value in typed.items():
        if not isinstance(value, str) or name in ("key", "tenant"):  # either may have spaces
            fields[name] = value
        elif not (text := value.strip()):
            if to_act:
                raise UsageError(f"The filter {name} is blank. Give it a value, or leave it out.")
        else:
            fields[name] = parse_time(text, name) if name in ("since", "until") else text
    found = RunFilter(**fields)
    if found.since and found.until and found.since > found.until:
        raise UsageError("The time in since is later than that in until, so no run can match.")
    return found


def names_of(db: Database, agent: str) -> list[str]:
    """Every name of an agent that has been deployed, or that has runs."""
    agent = agent.strip()
    known, others = _deployed(db), read_names(db).others(agent)
    if not (agent in known or others or _has_runs(db, agent=agent)):
        raise NotFound(f"No agent is named {agent!r}{suggestion(agent, known) or '.'}")
    return [agent, *others]


def lanes_of(db: Database, key: str, agents: list[str] | None) -> list[str]:
    """Spaces around a key are dropped, unless a run has that very key."""
    names = agents or {*_deployed(db), *read_names(db).originals}
    exact = [lane_id(name, key) for name in names]
    if key == key.strip() or _has_runs(db, lanes=exact):
        return exact
    return [lane_id(name, key.strip()) for name in names]


def stored_tenant(db: Database, tenant: str | None) -> str | None:
    """As the tables have it. Spaces around it are dropped, unless a run has that very tenant."""
    if tenant is None:
        return None
    require_text("tenant", tenant.replace("\0", ""))
    exact = as_text(tenant_name(tenant))
    if tenant == tenant.strip() or rows_of(db, "has_tenant", tenant=exact)[0][0]:
        return exact
    return as_text(tenant_name(tenant.strip()))


def children_among(db: Database, parent: str, ids: list[str] | None) -> list[str]:
    """With the retries and the collecting runs that answer for them."""
    found = {id for (id,) in rows_of(db, "ids_of_children", parent=parent)}
    if not (found or rows_of(db, "stored_runs", ids=[parent])):
        raise NotFound(f"No run has the id {parent}. See `keylane runs list`.")
    return list(found if ids is None else found.intersection(ids))


def full_deployment(db: Database, start: str, of_ended_runs: Iterable[str]) -> str:
    """The one deployment whose id starts so."""
    known = {*of_ended_runs, *(row.id for row in rows_of(db, "deployment_ids"))}
    if start in known:
        return start
    found = [each for each in known if each.lower().startswith(start.lower())]
    if len(found) > 1:
        raise UsageError(
            f"The ids of {len(found)} deployments start with {start}. Give more of it."
        )
    if not found:
        raise NotFound(f"No deployment has the id {start}. See `keylane deployments`.")
    return found[0]


def _deployed(db: Database) -> list[str]:
    return [row.agent for row in rows_of(db, "agent_names")]


def _has_runs(db: Database, agent: str | None = None, lanes: list[str] | None = None) -> bool:
    return bool(rows_of(db, "has_runs", agent=agent, lanes=lanes)[0][0])
