"""The checker's rules for poison events, and its count of what the other runs suffer by them.

A *strike* is one go of a poison. A fatal poison may strike once among other runs, and its next
strike, alone, must convict it. Keylane cannot act on a loss that it could not record, so a strike
may be repeated if a restore forgot it, or if a fault took its node or its lease meanwhile.
"""

from collections import Counter
from itertools import pairwise

from chaos.agents import LEASE_SECONDS, MAX_ABANDONED_THREADS, POISONS
from chaos.records import NEVER, SECOND, Outage, grouped, name_of

LEASE = LEASE_SECONDS * SECOND
WITH_ITS_PARENT = SECOND // 4  # by which a child may be seen to end before the parent that ended it
AFTERMATH = 10 * SECOND  # for which a poison that should end nothing is blamed for a loss
# A worker with too many abandoned threads notices, and has heard of its last claims, within this.
RETIRING = 2 * LEASE


class Harm:
    """What the poisons did. `violations` are (kind, case) pairs."""

    def __init__(self, records):
        self._records = records
        self.violations, self.excused = [], Counter()
        self._calls = grouped(records.calls, lambda call: call.pid)
        self._strikes = grouped(sorted(records.strikes, key=lambda s: s.at), name_of)
        self._fatal = [strike for strike in records.strikes if POISONS[strike.agent].fatal]
        self._hangs = grouped((s for s in records.strikes if s.agent == "hangs"), lambda s: s.pid)
        # The end of a worker is an outage to the runs that go on apart under its lease.
        self._outages = records.outages + [
            Outage(self._process(s.pid).place, s.at, self._end(s.pid), gentle=True)
            for s in self._fatal
            if self._process(s.pid).kind == "service"
        ]
        for rule in (self._endings, self._losses, self._repeats, self._threads):
            self.violations += rule()

    def counts(self):
        cut = [call for strike in self._fatal for call in self._cut_off(strike)]
        by_run = Counter(map(name_of, cut))
        return {
            "strikes": dict(sorted(Counter(s.agent for s in self._records.strikes).items())),
            "shared_processes_ended": len({s.pid for s in self._fatal if self._is_shared(s)}),
            "workers_replaced": sum(self._process(pid).exited for pid, _ in self._overloaded()),
            "runs_cut_off": len(by_run),
            "undeclared_calls_cut_off": sum(call.step == "undeclared" for call in cut),
            "most_cuts_of_a_run": max(by_run.values(), default=0),
            "quarantined": sum(kind == "bystander_quarantined" for kind, _ in self.violations),
            "failed": sum(kind == "bystander_failed" for kind, _ in self.violations),
            "excused": dict(self.excused),
        }

    def freezes_without_a_lease(self):
        """(pid, since when), where a poison held the GIL while a fault kept the lease from it."""
        held = (strike for strike in self._fatal if strike.agent == "backtracks")
        return [(s.pid, s.at) for s in held if self._disturbed(s, gently=False)]

    def _process(self, pid):
        return self._records.processes[pid]

    def _end(self, pid):
        return self._records.exits.get(pid, NEVER)

    def _family(self, pid):
        """It, and the descendants that ended with it."""
        yield pid
        for child, process in self._records.processes.items():
            if process.parent == pid and self._end(child) > self._end(pid) - WITH_ITS_PARENT:
                yield from self._family(child)

    def _cut_off(self, strike):
        calls = (call for pid in self._family(strike.pid) for call in self._calls.get(pid, ()))
        return [call for call in calls if not call.ended and name_of(call) != name_of(strike)]

    def _is_shared(self, strike):
        return self._process(strike.pid).kind == "service" or bool(self._cut_off(strike))

    def _outage(self, pid, began, ended, *, gently):
        """Whether one met its node within a lease of that time."""
        return any(
            outage.place in (None, self._process(pid).place)
            and (gently or not outage.gentle)
            and outage.began < ended + LEASE
            and outage.ended > began - LEASE
            and (outage.began, outage.ended) != (began, ended)  # a strike does not excuse itself
            for outage in (self._outages if gently else self._records.outages)
        )

    def _disturbed(self, strike, *, gently):
        return self._outage(strike.pid, strike.at, self._end(strike.pid), gently=gently)

    def _endings(self):
        """Each poison ends in its own way, and no other run fails or is quarantined."""
        records = self._records
        quarantines = grouped(records.quarantines, name_of)
        for name, (first, *_) in quarantines.items():
            if not (first.fate == "poison" and POISONS[first.agent].fatal):
                kind = "poison_ending" if first.fate == "poison" else "bystander_quarantined"
                yield kind, f"{name} {first.run_id} was quarantined: {first.reason}"
        for result in records.results:
            if not (event := records.events.get(result.source)):
                continue
            name = name_of(event)
            if event.fate == "poison":
                yield from self._poison_ending(name, result, quarantines.get(name, ()))
            elif result.status == "failed" and event.fate != "fail":
                yield "bystander_failed", f"{name} {result.run_id}: {result.error}"

    def _poison_ending(self, name, result, quarantines):
        poison = POISONS[name[0]]
        if result.status == "completed" and result.run_id in self._records.vouched_for:
            self.excused["resolved_by_operator"] += 1  # nobody had seen it raise
            return
        said = [f"{q.reason}\n{q.stack}" for q in quarantines] if poison.fatal else [result.error]
        told = said and all(word in (text or "") for text in said for word in poison.words)
        if name not in self._strikes:
            yield "poison_ending", f"{name} {result.run_id} is {result.status}, but never struck"
        elif result.status != poison.status or not told:
            yield "poison_ending", f"{name} {result.run_id} is {result.status}, with {said}"

    def _losses(self):
        """Only the harness and a fatal poison end a process. An isolated one ends its own."""
        records, explained = self._records, set()
        for strike in records.strikes:
            if POISONS[strike.agent].fatal:
                explained.update(self._family(strike.pid))
            elif strike.agent == "isolated" and not self._is_shared(strike):
                explained.add(strike.pid)
        used = self._calls.keys() | {strike.pid for strike in records.strikes}
        for pid, process in records.processes.items():
            vanished = (
                pid in used and pid in records.exits and not (process.exited or process.killed)
            )
            if pid in explained or not (vanished or process.reported_lost):
                continue
            blamed = [
                strike
                for strike in records.strikes
                if pid in (strike.pid, self._process(strike.pid).parent)
                and strike.at > self._end(pid) - AFTERMATH
            ]
            case = f"{process.node} lost its {process.kind} {pid}"
            if blamed:
                yield "poison_spread", f"{case} after {name_of(blamed[-1])}"
            else:
                yield "crash", case

    def _repeats(self):
        for name, strikes in self._strikes.items():
            if POISONS[name[0]].fatal:
                yield from self._repeats_of(name, strikes)

    def _repeats_of(self, name, strikes):
        unknown = True  # whether Keylane had no loss with a cause on record before this strike
        cuts = Counter({name_of(call) for call in self._cut_off(strikes[0])})
        for before, strike in pairwise(strikes):
            case, was_unknown = f"{name} struck {before.pid}, and then {strike.pid}", unknown
            restored = any(before.at < at < strike.at for at in self._records.restores)
            unknown = restored or (was_unknown and self._disturbed(before, gently=False))
            on_worker = self._process(strike.pid).kind == "service"
            if self._is_shared(strike):
                if restored or (unknown and not on_worker):
                    self.excused["shared_again"] += 1
                    cuts.clear()
                else:
                    yield "shared_twice", f"{case}, which had other runs"
            elif not (was_unknown or self._is_shared(before)):
                if restored or self._disturbed(before, gently=True):
                    self.excused["alone_again"] += 1
                else:
                    yield "not_convicted", f"{case}, although it had been alone"
            for bystander in {name_of(call) for call in self._cut_off(strike)}:
                cuts[bystander] += 1
                if cuts[bystander] == 2:
                    yield "cut_off_twice", f"{case}, and cut off {bystander} again"

    def _overloaded(self):
        """The workers that came to have too many abandoned threads, each with when."""
        for pid, hangs in self._hangs.items():
            if len(hangs) >= MAX_ABANDONED_THREADS and self._process(pid).kind == "service":
                yield pid, hangs[MAX_ABANDONED_THREADS - 1].at

    def _threads(self):
        """Such a worker takes no more work, and lets its calls finish."""
        for pid, at in self._overloaded():
            calls = self._calls.get(pid, ())
            late = [call for call in calls if call.began > at + RETIRING]
            if late and not self._outage(pid, at, at + RETIRING, gently=False):
                yield "not_replaced", f"{pid} still called for {name_of(late[-1])}"
            cut = [name_of(call) for call in calls if not call.ended]
            if cut and self._process(pid).exited:
                yield "poison_spread", f"{pid} was replaced, and cut off {cut}"
