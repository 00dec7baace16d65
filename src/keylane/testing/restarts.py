"""Events that each arrive while the run before them is at work."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from keylane.clock import SECOND
from keylane.errors import UsageError
from keylane.journal.record import Record
from keylane.lanes import bursts
from keylane.lanes.rows import Gathered
from keylane.lanes.submits import burst_of
from keylane.streams.topics import DEFAULT_EVENT_LIMIT
from keylane.testing.environment import Environment
from keylane.testing.host import Arrival
from keylane.testing.sandbox_run import SandboxRun
from keylane.testing.script import Script


def run_restarts(
    environment: Environment,
    agent: str,
    payloads: Sequence[bytes],
    during: str | None,
    script: Script,
) -> list[SandboxRun]:
    events = [environment.routed(environment.new_event(agent), each) for each in payloads]
    if len(events) < 2:
        raise UsageError("A restart needs two events or more.")
    rule = environment.agents[events[0].agent].spec.concurrency
    if not (rule and rule.restart):
        raise UsageError(f"The agent {agent} does not have `restart: true`.")
    if events[0].key is None or len({(it.key, it.whole_key, it.tenant) for it in events}) > 1:
        raise UsageError(f"The events must have the same {rule.key}, and the same tenant.")
    runs = [SandboxRun(environment, *each, script) for each in zip(events, payloads, strict=True)]
    terms, by_id = burst_of(rule, DEFAULT_EVENT_LIMIT), {each.id: each for each in runs}

    def gathered(record: Record) -> Gathered:
        oldest, size = record, sum(len(each.payload) for each in record.events)
        while oldest.restarts:
            oldest = by_id[oldest.restarts].record
        since = oldest.started_at or oldest.event.at  # which is when it would have been sent
        tenant, count = record.event.tenant, len(record.events)
        return Gathered(record.collects, tenant, since, count, size, record.restarts)

    def may_restart(following: SandboxRun, active: Record) -> bool:
        overdue = environment.memory.now() - int(terms.max_wait * SECOND)
        return bursts.may_restart(gathered(active), gathered(following.record), terms, overdue)

    for run, following in pairwise(runs):
        run.trial.arrival = Arrival(following.id, during, partial(may_restart, following))
    runs[0].queue(runs[1:])
    if runs[0].advance().record.ended and runs[0].trial.arrival:
        what = f"a call to {during}" if during else "a step"
        raise UsageError(f"The first run ended without {what}, so no event came: {runs[0]!r}")
    return runs
