"""The harness as the operator on call. It does what a careful person would, and nothing more."""

import time
from collections import Counter, defaultdict
from contextlib import suppress

from chaos.agents import AGENTS, ORIGINALS, POISONS, TICKING
from chaos.checker import STRAY_NANOSECONDS
from chaos.records import Quarantine, read_calls
from chaos.together import duties

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, Unreachable
from keylane.messages.results import ENDED
from keylane.operations.audit import show_run
from keylane.operations.control import decide_quarantine, list_quarantined
from keylane.operations.runs import list_runs
from keylane.operations.waits import decide_approval, list_approvals, list_effects, resolve_effect
from keylane.store.database import connect

NAME = "chaos"
OF_ONE_EVENT = (
    "pay",
    "refund",
    "write",
)  # the tools whose argument `n` names one of a run's events

WATCHED = [name for name, it in AGENTS.items() if it.ranked or (it.burst and it.burst.restart)]


class Operator:
    def __init__(self, settings, destination, records):
        self.decided = Counter()
        self._settings, self._records = settings, records
        self._artifacts = Artifacts(settings)
        self._destination, self._read_to = destination, 0
        self._lines = defaultdict(list)  # by run id and tool, which outlast a restore
        self._payments = defaultdict(list)  # by agent, key and n, since they outlast a run too
        self._noticed = {}  # when each unknown effect was first listed

    def attend(self):
        with suppress(Unreachable), connect(self._settings) as db:
            for effect in list_effects(db, limit=1000):
                with suppress(Conflict):  # the call's own late result came first
                    self._resolve(db, effect)
            for run in list_quarantined(db):
                with suppress(Conflict):  # a worker has it still
                    self._inspect(db, run)
            for approval in list_approvals(db, agent="chat"):
                with suppress(Conflict):
                    self._decide(db, approval)
            for name in WATCHED:
                for run in list_runs(db, agent=name, status="queued"):
                    self._records.listed.setdefault(run.run_id, time.monotonic_ns())
            duties.attend(db, NAME, self._records.together, self._written)

    def waiting(self):
        """The first of whatever has not ended, or still needs a person. Ticks never cease."""
        with connect(self._settings) as db:
            statuses = "queued", "running", "waiting", "quarantined"
            runs = [run for status in statuses for run in list_runs(db, status=status)]
            runs = [r for r in runs if ORIGINALS.get(r.agent_name, r.agent_name) not in TICKING]
            return [f"{run.agent_name} {run.run_id} is {run.status}" for run in runs] + [
                f"the effect {effect.operation_id} is unknown" for effect in list_effects(db)
            ]

    def _inspect(self, db, listed):
        """It notes every quarantine for the checker, and ends only that of a poison."""
        run = show_run(db, listed.run_id)
        agent, event = ORIGINALS.get(run.agent_name, run.agent_name), run.payload
        why = "; ".join(listed.quarantine), "\n".join(each.text for each in run.tracebacks)
        seen = Quarantine(run.run_id, agent, event["key"], event.get("n"), event.get("fate"), *why)
        if seen not in self._records.quarantines:
            self._records.quarantines.append(seen)
        if seen.fate == "poison":
            decide_quarantine(db, run.run_id, "abort", NAME)
            self.decided["aborted"] += 1

    def _decide(self, db, approval):
        """It lets no refund be paid twice."""
        n = approval.arguments["n"]
        self._records.attended.add(approval.run_id)
        approved = not any(call.done for call in self._paid("chat", approval.key, n))
        decide_approval(db, approval.resume_token, approved, NAME)
        self._records.approvals.append((approval.key, n, approved))
        self.decided["approved" if approved else "rejected"] += 1

    def _resolve(self, db, effect):
        token = effect.resume_token
        self._records.attended.add(effect.run_id)
        noticed = self._noticed.setdefault(token, time.monotonic_ns())
        may_yet_begin = self._a_stray_may_begin(noticed)
        tool = effect.target.rpartition(".")[2]
        if tool in OF_ONE_EVENT and effect.request is None:  # a restore has lost its arguments
            calls = self._calls(effect.run_id, "undeclared")
            calls = [call for call in calls if call.operation_id == effect.operation_id]
        elif tool in OF_ONE_EVENT:
            calls = self._paid(effect.agent_name, effect.key, effect.request["n"])
        else:
            calls = self._calls(effect.run_id, POISONS[tool].step if tool in POISONS else tool)
        if done := [call for call in calls if call.done]:
            if tool in POISONS and show_run(db, effect.run_id).status not in ENDED:
                self._records.vouched_for.add(effect.run_id)
            result = (b'"receipt-%d"' if tool == "refund" else b"%d") % done[0].n
            resolve_effect(db, self._artifacts, token, True, result, NAME)
            self.decided["happened"] += 1
        elif not may_yet_begin and all(c.ended or c.pid in self._records.exits for c in calls):
            resolve_effect(db, self._artifacts, token, False, None, NAME)
            self.decided["not_happened"] += 1

    def _a_stray_may_begin(self, noticed):
        """Nobody can say that a call did not happen while a worker that may have it is frozen."""
        return any(
            freeze.thawed is None or time.monotonic_ns() < freeze.thawed + 2 * STRAY_NANOSECONDS
            for freeze in self._records.freezes
            if freeze.frozen < noticed
        )

    def _calls(self, run_id, step):
        self._read()
        return read_calls(self._lines[run_id, step])

    def _paid(self, agent, key, n):
        self._read()
        return read_calls(self._payments[ORIGINALS.get(agent, agent), key, str(n)])

    def _written(self, agent, key, n):
        return any(call.done for call in self._paid(agent, key, n))

    def _read(self):
        with self._destination.open() as file:
            file.seek(self._read_to)
            *lines, _ = file.read().split("\n")
        for line in lines:
            self._read_to += len(line) + 1
            fields = line.split()
            self._lines[fields[4], fields[8]].append(line)
            agent = ORIGINALS.get(fields[5], fields[5])
            if AGENTS[agent].has_own_rules and fields[8] == "undeclared":
                self._payments[agent, fields[6], fields[7]].append(line)
