"""Holds the records of a chaos run against Keylane's promises. It imports nothing of Keylane's.

The promises have one exception. Nothing can stop a frozen worker from finishing, when it thaws,
the call that it had already stored as attempted. Such a *stray* call no longer holds a slot. If
another worker has made the same call, it no longer holds the key either. It is never an excuse
for an undeclared effect that happened twice.

A restore forgets calls. After it a step may have another operation id, and a call that has no
effect may be made again. No effect may.

The rules for poison events are in `bystanders`, those of flow control in `flow/`, and those of
children, signals, schedules and state in `together/`.
"""

from bisect import bisect
from collections import defaultdict
from itertools import accumulate, pairwise

from chaos.agents import AGENTS, NEW_NAMES
from chaos.bystanders import Harm
from chaos.flow import bursts, limits, turns
from chaos.records import NEVER, grouped, name_of
from chaos.together import rules as together

# A call that was about to begin when its worker froze does so within this time of the thaw.
STRAY_NANOSECONDS = 1_000_000_000
# Verdicts that say how a run ended. None may be given wrongly, even for a moment.
CONCLUSIONS = {"healthy_complete", "false_success", "failed", "cancelled"}


def check(records):
    """Each kind of violation, with a description of every case. Empty means that all held."""
    history, found = History(records), defaultdict(list)
    rules = _results, _rules, _senders, _steps, _keys, _slots, _verdicts, _remains, _harm
    for rule in (*rules, bursts.check, limits.check, turns.check, together.check):
        for kind, case in rule(history):
            found[kind].append(case)
    return dict(found)


def exercised(history):
    """How often each mode and limit of flow control made a difference. None may have 0."""
    return bursts.exercised(history) | limits.exercised(history) | turns.exercised(history)


class History:
    """The records, sorted by event."""

    def __init__(self, records):
        self.records = records
        self.events = {name_of(event): event for event in records.events.values()}
        self.results = grouped(
            records.results,
            lambda r: r.source in records.events and name_of(records.events[r.source]),
        )
        self.calls = grouped(records.calls, name_of)
        self.runs = [
            (name, event, self.results[name][0])
            for name, event in self.events.items()
            if name in self.results
        ]
        self.calls_of = grouped(records.calls, lambda call: call.agent)
        self.harm = Harm(records)
        self.strays = self._strays()
        self.overtaken = {
            call
            for call in self.strays
            if any(other.step == call.step and other != call for other in self.calls[name_of(call)])
        }

    def era(self, call):
        return bisect(self.records.restores, call.began)

    def restored(self, since, until):
        return any(since < at < until for at in self.records.restores)

    def first_call(self, name, step=None):
        """When the destination first heard of that event, if it has."""
        calls = self.calls.get(name, ())
        return min((call.began for call in calls if step in (None, call.step)), default=None)

    def ready_after(self, name):
        """A queued run cannot be ready before it is sent, or before the one ahead makes a call."""
        agent, key, n = name
        return max(self.events[name].sent, self.first_call((agent, key, n - 1)) or 0)

    def most_at_once(self, calls):
        """A run makes one call at a time, so this many runs were executing."""
        spans = [self.span(call, self.strays) for call in calls]
        changes = [c for began, ended in spans if began < ended for c in ((began, 1), (ended, -1))]
        return max(accumulate(change for _, change in sorted(changes)), default=0)

    def is_forgotten_and_harmless(self, call):
        """Whether it had no effect, and was first made before a restore."""
        return (call.step == "read_only" or not call.done) and any(
            other.step == call.step and self.era(other) < self.era(call)
            for other in self.calls[name_of(call)]
        )

    def end(self, call):
        return call.ended or max(self.records.exits.get(call.pid, NEVER), call.began + 1)

    def span(self, call, excused):
        """When the call counts as executing: an excused one only until its worker froze."""
        return call.began, self.strays[call] if call in excused else self.end(call)

    def _strays(self):
        """Each with the time at which its worker froze. A freeze leaves at most one in a run."""
        strays = {}
        for freeze in self.records.freezes:
            caught = [
                call
                for call in self.records.calls
                if call.pid == freeze.pid
                and call.began < freeze.thawed + STRAY_NANOSECONDS
                and self.end(call) > freeze.thawed
            ]
            for calls in grouped(caught, name_of).values():
                strays.setdefault(min(calls, key=lambda call: call.began), freeze.frozen)
        for pid, frozen in self.harm.freezes_without_a_lease():  # these never thaw
            for call in self.records.calls:
                if call.pid == pid and not call.ended:
                    strays[call] = min(frozen, strays.get(call, NEVER))
        return strays


def _results(history):
    """Every event has one result, of a run of its own."""
    for name in history.events:
        if (count := len(history.results.get(name, ()))) != 1:
            yield "result_twice" if count else "event_lost", f"{name} has {count} results"
    for result in history.results.get(False, ()):
        yield "wrong_result", f"{result.run_id} comes from no event"
    for run_id, runs in grouped(history.runs, lambda run: run[2].run_id).items():
        if len(runs) > 1:
            yield "wrong_result", f"{run_id} stands for several events"
    for name, event, result in history.runs:
        if result.agent_name not in (event.agent, NEW_NAMES[event.agent]):
            yield "wrong_result", f"{name} was run by {result.agent_name}"
        if event.fate == "poison" or (result.status == "failed" and event.fate != "fail"):
            continue  # `Harm` judges these
        if result.tenant != event.tenant:
            yield "wrong_result", f"{name} is of the tenant {result.tenant}"
        if AGENTS[event.agent].burst:
            continue
        wanted = ("failed", None) if event.fate == "fail" else ("completed", event.n)
        if result.status != "cancelled" and (result.status, result.output) != wanted:
            yield "wrong_result", f"{name} is {result.status}, with {result.output!r}"


def _rules(history):
    """A run is cancelled only by its agent's rule, and then it never starts."""
    results = {name: result for name, _, result in history.runs if not AGENTS[name[0]].burst}
    holders = {}  # by lane, the result of the latest run that was given the key
    for name, result in sorted(results.items()):
        agent, key, n = name
        if result.status != "cancelled" or history.events[name].fate == "poison":
            holders[agent, key] = result
            continue
        if name in history.calls:
            yield "rule_broken", f"{name} was cancelled, but made a call"
        # One writer writes a lane's results, so the key was taken if its holder's came later.
        holder, successor = holders.get((agent, key)), results.get((agent, key, n + 1))
        taken = holder and holder.written >= result.written
        rightly = {
            "queue": False,
            "drop": result.context.get("dropped_by_concurrency_rule"),
            "coalesce": successor and result.context.get("superseded_by") == successor.run_id,
        }[AGENTS[agent].rule]
        if not (taken and rightly):
            yield "rule_broken", f"{name} was cancelled without cause"


def _senders(history):
    """To a sender that has been told its results, the key is free, whatever the scheduler knew."""
    for name, event, result in history.runs:
        if event.after_results and result.status == "cancelled":
            yield "told_too_soon", f"{name} was sent after its key's results, and was cancelled"


def _steps(history):
    """Every step of a completed run took effect, and no more often than its tool allows."""
    for name, _, result in history.runs:
        if AGENTS[name[0]].burst:
            continue
        calls = history.calls.get(name, ())
        if any(call.run_id != result.run_id for call in calls):
            yield "effect_twice", f"{name} was run under a second run id"
        done = {call.step for call in calls if call.done}
        if result.status == "completed" and done != set(AGENTS[name[0]].steps):
            yield "effect_lost", f"{name} completed with only {sorted(done)}"
    for name, calls in history.calls.items():
        if AGENTS[name[0]].has_own_rules:
            continue
        for step, attempts in grouped(calls, lambda call: call.step).items():
            eras = grouped(attempts, history.era).values()
            if any(len({call.operation_id for call in era}) > 1 for era in eras):
                yield "operation_id", f"{name} called {step} under several operation ids"
            effects = [call for call in attempts if call.done]
            if step == "reconciled":
                effects = [call for call in effects if call not in history.strays]
            if step == "idempotent":  # its destination removes the repeats under one id
                effects = {call.operation_id for call in effects}
            if step != "read_only" and len(effects) > 1:
                yield "effect_twice", f"{name} had its {step} effect {len(effects)} times"
    own = (c for c in history.records.calls if c.step != "read_only" or not AGENTS[c.agent].burst)
    own = (call for call in own if not AGENTS[call.agent].together)
    for operation_id, calls in grouped(own, lambda call: call.operation_id).items():
        if len({(name_of(call), call.step) for call in calls}) > 1:
            yield "operation_id", f"{operation_id} stands for several steps"


def _keys(history):
    """A key's calls are made one at a time, run after run and step after step."""
    for (agent, _), calls in grouped(history.records.calls, lambda c: (c.agent, c.key)).items():
        if AGENTS[agent].has_own_rules:
            continue
        spans = [(*history.span(call, history.overtaken), call) for call in calls]
        spans = sorted((span for span in spans if span[0] < span[1]), key=lambda span: span[0])
        for (_, ended, before), (began, _, call) in pairwise(spans):
            if began < ended:
                yield "overlap", f"{name_of(call)} {call.step}, during {before.n} {before.step}"
        place, started = AGENTS[agent].steps.index, set()
        counted = (call for _, _, call in spans if not history.is_forgotten_and_harmless(call))
        for before, call in pairwise(counted):
            started.add(before.n)
            case = f"{name_of(call)} {call.step}, after {before.n} {before.step}"
            if call.n != before.n and call.n in started:
                yield "overlap", case
            elif call.n < before.n:
                yield "order", case
            elif call.n == before.n and place(call.step) < place(before.step):
                yield "step_repeated", case


def most_at_once(history):
    return {agent: history.most_at_once(calls) for agent, calls in history.calls_of.items()}


def _slots(history):
    for agent, most in most_at_once(history).items():
        if most > AGENTS[agent].slots:
            yield "cap_exceeded", f"{agent} had {most} runs executing"


def right_verdict(event, result):
    if result.status != "completed":
        return result.status
    if not AGENTS[event.agent].checked:
        return "unverified"
    return "false_success" if event.fate == "undelivered" else "healthy_complete"


def _verdicts(history):
    verdicts = history.records.verdicts
    for name, event, result in history.runs:
        right, given = right_verdict(event, result), verdicts.get(result.run_id, [])
        if given[-1:] != [right] or CONCLUSIONS.intersection(given) - {right}:
            yield "wrong_verdict", f"{name} {result.run_id} is {right}, but was given {given}"
    for run_id in verdicts.keys() - {result.run_id for result in history.records.results}:
        # With `commands` an event may have lost its run id, and then it ran under another.
        if verdicts[run_id][-1] != "cancelled" or "commands" not in history.records.deleted:
            yield "left_waiting", f"{run_id} has no result, and is {verdicts[run_id][-1]}"


def _harm(history):
    return history.harm.violations


def _remains(history):
    records = history.records
    yield from (("left_waiting", what) for what in records.waiting)
    yield from (("dead_letter", repr(value)[:200]) for value in records.dead_letters)
    yield from (("node_exited", what) for what in records.node_exits)
    yield from (("crash", what) for what in records.crashes)
