"""What an agent's rules make of a payload: its lane, and the `Submit` that asks for its run."""

from dataclasses import dataclass
from typing import Any

from msgspec import UNSET, Raw

from keylane.lanes import keys
from keylane.lanes.payloads import Payload
from keylane.messages.commands import Burst, Event, OnConflict, Submit, shown_key, whole_key
from keylane.project.model import Agent
from keylane.project.renames import Names
from keylane.project.spec import Concurrency

DEFAULT_DEDUPE = 86400


@dataclass(frozen=True, slots=True)
class LaneRules:
    agent: str
    original: str  # the name that its lanes are named after
    key: keys.DotPath | None
    on_conflict: OnConflict
    bursts: Concurrency | None  # the rule, if it needs a `Burst`
    tenant: keys.DotPath | None
    priority: keys.DotPath | None


def rules_of(agent: Agent, names: Names) -> LaneRules:
    rule, tenant, priority = agent.spec.concurrency, agent.spec.tenant, agent.spec.priority
    bursts = rule and (rule.on_conflict == "collect" or rule.debounce or rule.restart)
    return LaneRules(
        agent.name,
        names.original(agent.name),
        key=keys.DotPath(rule.key) if rule else None,
        on_conflict=rule.on_conflict if rule else "queue",
        bursts=rule if bursts else None,
        tenant=keys.DotPath(tenant.key) if tenant else None,
        priority=keys.DotPath(priority) if priority else None,
    )


def burst_of(rule: Concurrency, max_bytes: int) -> Burst:
    return Burst(
        debounce=rule.debounce,
        max_wait=rule.longest_wait,
        restart=rule.restart,
        max_events=rule.max_events,
        max_bytes=max_bytes,
    )


def submit_for(
    rules: LaneRules,
    payload: Payload,
    run_id: str,
    at: int,
    event_id: str | None,
    max_bytes: int,
    dedupe_for: float = DEFAULT_DEDUPE,
    announced: bool = False,
    **origin: Any,
) -> Submit:
    """`event_id` is a digest. `origin` has the fields of `Event` that say where it came from."""
    key = payload.key_at(rules.key) if rules.key else None
    if key is not None:
        lane = keys.lane_id(rules.original, key)
    elif event_id:
        lane = keys.event_lane_id(rules.original, event_id)
    else:
        lane = keys.lone_lane_id(rules.original, run_id)
    tenant = payload.key_at(rules.tenant) if rules.tenant else None
    event = Event(
        run_id=run_id,
        agent=rules.agent,
        lane=lane,
        at=at,
        key=key and shown_key(key),
        whole_key=whole_key(key),
        original=None if rules.original == rules.agent else rules.original,
        tenant=tenant and keys.tenant_name(tenant),
        priority=(payload.number_at(rules.priority) if rules.priority else None) or 0,
        **origin,
    )
    return Submit(
        v=2 if rules.bursts else 1,
        event=event,
        payload=Raw(payload.text),
        on_conflict=rules.on_conflict if key is not None or rules.bursts else "queue",
        event_id=event_id,
        dedupe_for=dedupe_for,
        announced=announced,
        burst=burst_of(rules.bursts, max_bytes) if rules.bursts else UNSET,
    )
