"""The checker's rules for rate limits, a tenant's cap, and the hold after a 429.

The outside world sees a call some time after a limit has let it through, and a fault can make that
time as long as it likes. So each use of a limit is a span: from a moment at which it cannot yet
have been asked for, to its arrival. Uses whose spans lie within k windows may be k times the count.
No kill or freeze excuses more. Only a restore does, since it forgets what was spent.
"""

from bisect import bisect
from typing import NamedTuple

from chaos.agents import FLOW, PROVIDER_RATE, RETRY_AFTER_SECONDS, TOOL_RATE
from chaos.records import SECOND, grouped, name_of

HOLD = RETRY_AFTER_SECONDS * SECOND
DRIFT = SECOND // 100  # between the wall clock, which Keylane goes by, and the monotonic one


class Use(NamedTuple):
    earliest: int
    arrived: int


def check(history):
    for kind, whose, rate, uses in _limits(history):
        eras = grouped(uses, lambda use: bisect(history.records.restores, use.arrived))
        for era in eras.values():
            if case := _excess(rate, era):
                yield "rate_exceeded", f"{kind} {whose} allows {rate}, but had {case}"
    for (agent, tenant), most in _tenants_at_once(history).items():
        if most > FLOW[agent].tenant_slots:
            yield "tenant_cap_exceeded", f"{agent} had {most} runs of {tenant} executing"
    for request, until in _asked_during_holds(history):
        if request.at < until - DRIFT and not history.restored(until - HOLD, request.at):
            yield "hold_broken", f"{name_of(request)} asked {until - request.at} ns too soon"


def exercised(history):
    """For a rate: the uses that could have been asked for while its window was full."""
    counts = dict.fromkeys(("agent_rate", "tenant_rate", "tool_rate", "provider_rate"), 0)
    for kind, _, rate, uses in _limits(history):
        asked = sorted(use.earliest for use in uses)
        spans = zip(asked, asked[rate.most :], strict=False)
        counts[kind] += sum(last - first < rate.seconds * SECOND for first, last in spans)
    at_once = _tenants_at_once(history).items()
    return counts | {
        "tenant_cap": sum(most == FLOW[agent].tenant_slots for (agent, _), most in at_once),
        "hold": len(list(_asked_during_holds(history))),
    }


def _limits(history):
    """Each as (kind, whose, rate, uses)."""
    started = [n for n in history.calls if n[0] in FLOW and n in history.events]

    def starts(names):
        return [Use(history.ready_after(name), history.first_call(name)) for name in names]

    for agent, names in grouped(started, lambda name: name[0]).items():
        if rate := FLOW[agent].rate:
            yield "agent_rate", agent, rate, starts(names)
        if rate := FLOW[agent].tenant_rate:
            for tenant, own in grouped(names, lambda name: history.events[name].tenant).items():
                yield "tenant_rate", f"{agent} {tenant}", rate, starts(own)
    writes = [
        Use(history.first_call(name, "read_only") or 0, call.began)
        for name in started
        if FLOW[name[0]].workflow == "limits.ask"
        for call in history.calls[name]
        if call.step == "undeclared"
    ]
    yield "tool_rate", "limited.undeclared", TOOL_RATE, writes
    requests = [Use(_earliest(history, r), r.at) for r in history.records.requests if r.limited]
    yield "provider_rate", "limited", PROVIDER_RATE, requests


def _earliest(history, request):
    return history.first_call(name_of(request), "undeclared") or 0


def _excess(rate, uses):
    by_arrival = sorted(uses, key=lambda use: use.arrived)
    for since in {use.earliest for use in uses}:
        later = (use for use in by_arrival if use.earliest >= since)
        for count, use in enumerate(later, 1):
            span = use.arrived - since
            if count > rate.most * ((span + DRIFT) // (rate.seconds * SECOND) + 1):
                return f"{count} in the {span / SECOND:.2f} s from {since}"
    return None


def _tenants_at_once(history):
    capped = (name for name, agent in FLOW.items() if agent.tenant_slots)
    calls = [call for agent in capped for call in history.calls_of.get(agent, ())]
    tenants = grouped(calls, lambda call: (call.agent, history.events[name_of(call)].tenant))
    return {tenant: history.most_at_once(own) for tenant, own in tenants.items()}


def _asked_during_holds(history):
    """The requests that came to be wanted while a hold was known, each with the hold's end.

    A worker may be lost with a 429 that it has not stored. A run that goes on to its fallback shows
    that it was stored.
    """
    requests = sorted(history.records.requests, key=lambda request: request.at)
    by_run = grouped(requests, name_of)
    for refusal in (request for request in requests if request.refused):
        following = next((r for r in by_run[name_of(refusal)] if r.at > refusal.at), None)
        if following and not following.limited:
            for request in requests:
                if (
                    request.limited
                    and following.at < _earliest(history, request) < refusal.at + HOLD
                ):
                    yield request, refusal.at + HOLD
