"""The checker's rules for `collect`, `debounce` and `restart`.

A run's events are those that its tools or its model were handed. A result says only which run is
to be looked at. A fault can delay a start but never hasten one, so none excuses an early start.
"""

from collections import Counter
from itertools import pairwise

from chaos.agents import FLOW, LEASE_SECONDS
from chaos.flow.limits import DRIFT
from chaos.records import NEVER, SECOND, grouped

POINTERS = ("collected_into", "superseded_by", "restarted_by")
HEARING = 3 * SECOND // 2  # for a worker to hear of an interrupt, over a connection that is delayed


def check(history):
    rules = _inputs, _pointers, _answers, _quiet, _stale, _patience, _writes, _overlaps, _shown
    for lane in _lanes(history):
        for rule in rules:
            yield from ((kind, f"{lane.name} {case}") for kind, case in rule(lane))


def exercised(history):
    counts = Counter()
    for name, agent in FLOW.items():
        for mode in _modes(agent):
            counts[f"{name} {mode}"] = 0
    for lane in _lanes(history):
        for mode in _modes(lane.agent):
            counts[f"{lane.name[0]} {mode}"] += sum(_uses(lane, mode))
    counts["chat repeat"] = sum(not approved for *_, approved in history.records.approvals)
    return dict(counts)


def _modes(agent):
    if burst := agent.burst:
        wanted = {
            "collect": agent.rule == "collect",
            "max_events": burst.max_events,
            "debounce": burst.debounce and not burst.restart,
            "max_wait": burst.debounce and not burst.restart,
            "restart": burst.restart,
            "carried write": burst.restart and agent.rule == "collect",
        }
        yield from (mode for mode, has in wanted.items() if has)


def _uses(lane, mode):
    burst, events = lane.agent.burst, lane.events
    for run in lane.answers:
        oldest = lane.oldest(run)
        following = events.get(run.newest + 1)
        gap = following.sent - events[run.newest].sent if following else NEVER
        yield {
            "collect": len(run.events) > 1,
            "max_events": len(run.events) == burst.max_events,
            "debounce": oldest.n < run.newest and run.at < oldest.sent + burst.max_wait * SECOND,
            "max_wait": gap < burst.debounce * SECOND / 2,
            "restart": any(oldest.n <= each.newest < run.newest for each in lane.restarted),
            "carried write": any(
                call.done and call.n in run.events and call.run_id != run.run_id
                for call in lane.writes
            ),
        }[mode]


class Lane:
    """All that is known of one key. Events and results are by `n`."""

    def __init__(self, history, name, runs, handed):
        self.history, self.name, self.agent = history, name, FLOW[name[0]]
        self.events = {event.n: event for _, event, _ in runs}
        self.results = {event.n: result for _, event, result in runs}
        self.places = {result.run_id: n for n, result in self.results.items()}
        self.calls = [call for call in history.calls_of.get(name[0], ()) if call.key == name[1]]
        self.writes = [call for call in self.calls if call.step in self.agent.steps]
        self.handed = grouped(sorted(handed, key=lambda each: each.at), lambda each: each.run_id)
        # What each run that began was first handed, in the order in which they began.
        self.runs = {
            run_id: first
            for run_id, (first, *_) in self.handed.items()
            if run_id in self.places and self.events.keys() >= {first.newest, *first.events}
        }
        self.answers = [run for run in self.runs.values() if self.result(run).status == "completed"]
        self.restarted = [r for r in self.runs.values() if "restarted_by" in self.result(r).context]

    def result(self, run):
        return self.results[self.places[run.run_id]]

    def oldest(self, run):
        """The first event that no earlier run has answered."""
        answered = (each.newest for each in self.answers if each.newest < run.newest)
        return self.events.get(max(answered, default=-1) + 1, self.events[run.newest])

    def answered(self, run):
        """When its last step was first over. It cannot have ended before."""
        reads = (c for c in self.calls if c.run_id == run.run_id and c.step == "read_only")
        times = [c.ended for c in reads if c.done] + [h.answered for h in self.handed[run.run_id]]
        return min(filter(None, times), default=0)


def _lanes(history):
    runs = (run for run in history.runs if run[1].agent in FLOW and FLOW[run[1].agent].burst)
    handed = grouped(history.records.handed, lambda each: (each.agent, each.key))
    for name, own in grouped(runs, lambda run: run[0][:2]).items():
        yield Lane(history, name, own, handed.get(name, ()))


def _inputs(lane):
    """A run's events are sealed before it starts, in order, within the limit and of one tenant."""
    for run_id in lane.handed.keys() - lane.runs.keys():
        yield "wrong_events", f"{run_id} began, but it or an event of its has no result"
    for run_id, run in lane.runs.items():
        case = f"{run_id} had {run.events}"
        if len({(each.events, each.newest) for each in lane.handed[run_id]}) > 1:
            yield "wrong_events", f"{case}, and later others"
        if run.events != tuple(range(run.events[0], run.newest + 1)):
            yield "wrong_events", f"{case}, with {run.newest} as its payload"
        if lane.places[run_id] not in run.events:
            yield "wrong_events", f"{case}, but not its own"
        if len(run.events) > (lane.agent.burst.max_events or 100):
            yield "too_many_events", case
        if len({lane.events[n].tenant for n in run.events}) > 1:
            yield "tenants_mixed", case


def _pointers(lane):
    """A run is cancelled only by its agent's rule, and names the run that took its place."""
    collects, restarts = lane.agent.rule == "collect", lane.agent.burst.restart
    for n, result in lane.results.items():
        if "retry_of" in result.context:
            yield "rule_broken", f"{n} ran as a retry"
        if result.status != "cancelled":
            continue
        if result.output is not None:
            yield "stale_answer", f"{n} was cancelled, but has the output {result.output!r}"
        pointer = next((name for name in POINTERS if name in result.context), None)
        place = lane.places.get(other := result.context.get(pointer))
        began = result.run_id in lane.handed
        rightly = place is not None and {
            "collected_into": collects and place < n and not began,
            "superseded_by": not collects and place == n + 1 and not began,
            "restarted_by": restarts and place > n,
        }.get(pointer)
        if not rightly:
            yield "rule_broken", f"{n} was cancelled without cause: {pointer} {other}"
        elif collects and other in lane.runs and n not in lane.runs[other].events:
            yield "wrong_pointer", f"{n} has {pointer} {other}, which did not have it"


def _answers(lane):
    """Under `collect` each event is in one completed run. Runs begin in their events' order."""
    for n, result in lane.results.items():
        run = lane.runs.get(result.run_id)
        if result.status == "completed" and not (run and str(result.output) == str(run.newest)):
            yield "wrong_result", f"{n} completed with {result.output!r}, having had {run}"
    if lane.agent.rule == "collect":
        answered = Counter(n for run in lane.answers for n in run.events)
        for n in lane.events:
            if answered[n] != 1:
                kind = "handled_twice" if answered[n] else "not_handled"
                yield kind, f"{n} was in {answered[n]} runs that completed"
    for before, run in pairwise(lane.answers):
        if run.newest < before.newest:
            yield "order", f"{run.newest} began after {before.newest}"


def _quiet(lane):
    """No start before its newest event's quiet time, or else the oldest one's `max_wait`."""
    burst = lane.agent.burst
    for run in lane.runs.values():
        quiet = lane.events[run.newest].sent + burst.debounce * SECOND
        allowed = min(quiet, lane.oldest(run).sent + burst.max_wait * SECOND)
        if burst.debounce and run.at < allowed - DRIFT:
            yield "started_early", f"{run.run_id} began {(allowed - run.at) / SECOND:.3f} s early"


def _stale(lane):
    """No run completes whose last step ended well after the next event's run had been listed.

    It may if it waited for a person, if `max_wait` may have passed, across a recovery, or if an
    outage or a poison may have kept its worker from hearing.
    """
    burst, records = lane.agent.burst, lane.history.records
    for run in lane.answers if burst.restart else ():
        following = lane.results.get(run.newest + 1)
        listed = records.listed.get(following and following.run_id, NEVER)
        oldest, answered = lane.oldest(run), lane.answered(run)
        if listed > min(answered - HEARING, oldest.sent + burst.max_wait * SECOND - DRIFT):
            continue
        since = listed - LEASE_SECONDS * SECOND
        if not (
            run.run_id in records.attended
            or any(oldest.sent < at < answered for at in records.recoveries)
            or any(each.began < answered and since < each.ended for each in records.outages)
            or any(since < each.at < answered for each in records.strikes)
        ):
            yield "stale_answer", f"{run.run_id} completed, although {run.newest + 1} had come"


def _patience(lane):
    """No restart for an event that was sent `max_wait` after the key's restarts had begun.

    A run that is no restart may be interrupted late, and then the clock starts anew. So the time
    counts from the second run of a row, or from the first after a `keylane recover`.
    """
    row, recoveries = [], lane.history.records.recoveries
    for n in sorted(lane.results):
        result = lane.results[n]
        if result.status != "cancelled":
            row = []
        elif by := lane.events.get(lane.places.get(result.context.get("restarted_by"))):
            row.append(lane.runs.get(result.run_id))
            began = [run.at for run in row[1:] if run]
            began = [at for at in began if not any(at < each < by.sent for each in recoveries)]
            if began and by.sent > began[0] + lane.agent.burst.max_wait * SECOND + DRIFT:
                yield "starved", f"{n} was restarted for {by.n}, past max_wait"


def _writes(lane):
    """No write is made twice for an event, whichever runs had it, and none is left out."""
    history, agent = lane.history, lane.agent
    for call in lane.calls:
        if call.step == "handler":
            yield "handlers_ran", f"in {call.run_id}"
    done = grouped((call for call in lane.writes if call.done), lambda call: call.n)
    for n, calls in done.items():
        effects = calls
        if calls[0].step == "reconciled":
            effects = [call for call in calls if call not in history.strays]
        if calls[0].step == "idempotent":
            effects = {call.operation_id for call in calls}
        if len(effects) > 1:
            yield "effect_twice", f"{n} had its effect {len(effects)} times"
    for run in lane.answers:
        for_each = agent.burst.restart and agent.rule == "collect"
        wanted = [n for n in run.events if lane.events[n].pays] if for_each else [run.newest]
        if missing := [n for n in wanted if n not in done]:
            yield "effect_lost", f"{run.run_id} completed without the writes of {missing}"


def _overlaps(lane):
    """One call at a time, run after run. A run may be restarted while its worker is frozen, so a
    stray call is excused although nobody made it again. An undeclared one never is."""
    history = lane.history
    excused = {c for c in lane.calls if c in history.strays and c.step != "undeclared"}
    spans = [(*history.span(call, excused), call) for call in lane.calls]
    spans = sorted((span for span in spans if span[0] < span[1]), key=lambda span: span[0])
    for (_, ended, before), (began, _, call) in pairwise(spans):
        case = f"{call.n} {call.step} of {call.run_id}, and {before.n} {before.step}"
        earlier = lane.places.get(call.run_id, NEVER) < lane.places.get(before.run_id, 0)
        if began < ended:
            yield "overlap", case
        elif earlier and not history.is_forgotten_and_harmless(call):
            yield "order", case


def _shown(lane):
    """A model that takes over an event is shown its write, unless a restore has forgotten that."""
    for run in lane.answers if lane.agent.model else ():
        for call in lane.writes:
            carried = call.done and call.run_id != run.run_id and call.n in run.events
            forgotten = lane.history.restored(call.began, run.at)
            if carried and call.n not in run.receipts and not forgotten:
                yield "not_shown", f"{run.run_id} was not told of the refund for {call.n}"
