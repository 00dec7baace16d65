"""Events that arrive together in a sandbox. The scheduler's own rules decide what they become."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import UNSET, Raw, structs

from keylane.clock import SECOND
from keylane.journal.collected import Sent, events_of, packed
from keylane.lanes import keys, rules
from keylane.lanes.submits import burst_of
from keylane.messages.commands import Event, Submit
from keylane.messages.dispatch import Append, Dismiss, Dispatch, Interrupt
from keylane.project.spec import Concurrency
from keylane.streams.topics import DEFAULT_EVENT_LIMIT
from keylane.testing.children.lanes import LaneRows
from keylane.testing.environment import Environment
from keylane.testing.sandbox_run import SandboxRun
from keylane.testing.script import Script


def run_burst(
    environment: Environment, agent: str, payloads: Sequence[bytes], script: Script
) -> list[SandboxRun]:
    """A run for each event. All of them arrive before any run has started."""
    rule = environment.agents[environment.new_event(agent).agent].spec.concurrency
    sent = [Sent(_in_lane(environment, agent, each), Raw(each)) for each in payloads]
    decided = _decisions(sent, rule, environment.memory.now())
    _restart(sent, decided, collects=bool(rule and rule.on_conflict == "collect"))
    runs = {
        each.event.run_id: SandboxRun(environment, each.event, bytes(each.payload), script)
        for each in sent
    }
    for run_id in runs:
        for row in decided[run_id]:
            if isinstance(row, Append | Dismiss):
                environment.memory.add(row)

    lanes: dict[str, list[SandboxRun]] = defaultdict(list)
    for each in sent:
        if not (run := runs[each.event.run_id]).record.dismissed:
            lanes[each.event.lane].append(run)
    if rule and rule.debounce and any(each.event.key is not None for each in sent):
        quiet = int(min(rule.debounce, rule.longest_wait) * SECOND)
        environment.memory.skip_to(sent[-1].event.at + quiet)
    for first, *later in lanes.values():
        first.queue(later)
        first.advance()
    return [*runs.values()]


def _in_lane(environment: Environment, agent: str, payload: bytes) -> Event:
    event = environment.routed(environment.new_event(agent), payload)
    if event.key is None:
        return structs.replace(event, lane=keys.lone_lane_id(agent, event.run_id))
    return event


def _decisions(sent: list[Sent], rule: Concurrency | None, now: int) -> dict[str, list[Dispatch]]:
    """What follows each run's admission, by its id."""
    lanes, decided = LaneRows(), defaultdict[str, list[Dispatch]](list)
    for each in sent:
        command = Submit(
            event=structs.replace(each.event, at=sent[0].event.at),  # however slow this machine is
            payload=each.payload,
            on_conflict=rule.on_conflict if rule else "queue",
            burst=burst_of(rule, DEFAULT_EVENT_LIMIT) if rule else UNSET,
        )
        admission = rules.submit(lanes, command, now)
        assert isinstance(admission, rules.Admission)
        for record in admission.records():
            if isinstance(record, Append | Dismiss | Interrupt):
                decided[record.run_id].append(record)
    return decided


def _restart(sent: list[Sent], decided: dict[str, list[Dispatch]], collects: bool) -> None:
    """An interrupted run has not started, so it has only its events to hand on."""
    places = {each.event.run_id: place for place, each in enumerate(sent)}
    for run_id, place in places.items():
        rows = decided[run_id]
        if not (asked := next((it for it in rows if isinstance(it, Interrupt)), None)):
            continue
        rows.append(Dismiss(run_id=run_id, at=asked.at, context={"restarted_by": asked.by}))
        if collects:
            heir = sent[places[asked.by]]
            events = [sent[place], *events_of(rows), heir]
            sent[places[asked.by]] = Sent(*packed(heir.event, events))
