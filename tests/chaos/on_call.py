"""The harness as the operator on call. It does what a careful person would, and nothing more."""

import time
from collections import Counter, defaultdict
from contextlib import suppress

from chaos.agents import ORIGINALS, POISONS
from chaos.checker import STRAY_NANOSECONDS
from chaos.records import Quarantine, read_calls

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, Unreachable
from keylane.messages.results import ENDED
from keylane.operations.audit import show_run
from keylane.operations.control import decide_quarantine, list_quarantined
from keylane.operations.runs import list_runs
from keylane.operations.waits import list_effects, resolve_effect
from keylane.store.database import connect

NAME = "chaos"


class Operator:
    def __init__(self, settings, destination, records):
        self.decided = Counter()
        self._settings, self._records = settings, records
        self._artifacts = Artifacts(settings)
        self._destination, self._read_to = destination, 0
        self._lines = defaultdict(list)  # by run id and tool, which outlast a restore
        self._noticed = {}  # when each unknown effect was first listed

    def attend(self):
        with suppress(Unreachable), connect(self._settings) as db:
            for effect in list_effects(db, limit=1000):
                with suppress(Conflict):  # the call's own late result came first
                    self._resolve(db, effect)
            for run in list_quarantined(db):
                with suppress(Conflict):  # a worker has it still
                    self._inspect(db, run)

    def waiting(self):
        """The first of whatever has not ended, or still needs a person."""
        with connect(self._settings) as db:
            statuses = "queued", "running", "waiting", "quarantined"
            runs = [run for status in statuses for run in list_runs(db, status=status)]
            return [f"{run.agent_name} {run.run_id} is {run.status}" for run in runs] + [
                f"the effect {effect.operation_id} is unknown" for effect in list_effects(db)
            ]

    def _inspect(self, db, listed):
        """It notes every quarantine for the checker, and ends only that of a poison."""
        run = show_run(db, listed.run_id)
        agent, event = ORIGINALS.get(run.agent_name, run.agent_name), run.payload
        why = "; ".join(listed.quarantine), "\n".join(each.text for each in run.tracebacks)
        seen = Quarantine(run.run_id, agent, event["key"], event["n"], event.get("fate"), *why)
        if seen not in self._records.quarantines:
            self._records.quarantines.append(seen)
        if seen.fate == "poison":
            decide_quarantine(db, run.run_id, "abort", NAME)
            self.decided["aborted"] += 1

    def _resolve(self, db, effect):
        token = effect.resume_token
        noticed = self._noticed.setdefault(token, time.monotonic_ns())
        may_yet_begin = self._a_stray_may_begin(noticed)
        tool = effect.target.rpartition(".")[2]
        calls = self._calls(effect.run_id, POISONS[tool].step if tool in POISONS else tool)
        if done := [call for call in calls if call.done]:
            if tool in POISONS and show_run(db, effect.run_id).status not in ENDED:
                self._records.vouched_for.add(effect.run_id)
            resolve_effect(db, self._artifacts, token, True, b"%d" % done[0].n, NAME)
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
        with self._destination.open() as file:
            file.seek(self._read_to)
            *lines, _ = file.read().split("\n")
        for line in lines:
            self._read_to += len(line) + 1
            fields = line.split()
            self._lines[fields[4], fields[8]].append(line)
        return read_calls(self._lines[run_id, step])
