"""Events that each arrive while the run before them is at work."""

from collections.abc import Sequence
from itertools import pairwise

from keylane.errors import UsageError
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
    for run, following in pairwise(runs):
        run.trial.arrival = Arrival(following.id, during)
    for run in runs:
        run.arrived_with = {each.id: each for each in runs}
    runs[0].queue(runs[1:])
    if runs[0].advance().record.ended and runs[0].trial.arrival:
        what = f"a call to {during}" if during else "a step"
        raise UsageError(f"The first run ended without {what}, so no event came: {runs[0]!r}")
    return runs
