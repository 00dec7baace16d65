"""The agents that take turns: what the claim is told of their limits, and their upkeep."""

from keylane.clock import SECOND
from keylane.project.spec import AgentSpec
from keylane.rates import parse_rate
from keylane.store.database import Database
from keylane.store.sql import SQL


def terms_of(spec: AgentSpec) -> dict[str, object] | None:
    """For `deployed_agents.terms`. None if the agent's runs simply start in order."""
    tenant = spec.tenant
    if not (spec.rate_limit or spec.priority or tenant):
        return None
    terms = {
        "rate": _rate(spec.rate_limit),
        "tenant_rate": tenant and _rate(tenant.rate_limit),
        "cap": tenant and tenant.max_concurrent_runs,
    }
    return {"v": 1} | {name: value for name, value in terms.items() if value is not None}


def _rate(text: str | None) -> dict[str, object] | None:
    if text is None:
        return None
    rate = parse_rate(text)
    return {"text": text, "most": rate.limit, "span": rate.seconds * SECOND}


def tidy_flows(db: Database) -> None:
    """Each statement is a transaction, so none waits for a lock while it has another."""
    db.execute(SQL["open_flows"])
    db.execute(SQL["close_flows"])
    for (flow,) in db.execute(SQL["read_flows"]).fetchall():
        db.execute(SQL["tidy_turns"], {"flow": flow})
