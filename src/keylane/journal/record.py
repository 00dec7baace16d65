"""A run's state, as a pure fold of its journal."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any, assert_never

from msgspec import Raw, Struct, structs

from keylane.journal import entries as e
from keylane.journal.collected import Sent, collects, events_of, packed, payload_of
from keylane.journal.entries import Artifact
from keylane.journal.state.patches import Edit
from keylane.journal.state.rows import Held
from keylane.journal.usage import Spending, with_request
from keylane.messages.commands import Submit
from keylane.messages.dispatch import Admit, Append, Dismiss
from keylane.messages.results import NO_USAGE

# What folding raises when an entry does not follow from those before it.
DOES_NOT_FOLD = (AssertionError, LookupError, TypeError, ValueError)
# A suspect that has finished so many steps since the loss need not finish those that call no code.
STEPS_TO_CLEAR = 64
_IDLE = (e.AGENT, "signal", "sleep")


def payload_argument(payload: bytes | Raw) -> bytes:
    return b'{"payload":%b}' % payload


def calls_in(steps: Iterable[e.StepState]) -> Iterator[e.StepState]:
    """Without emitted records, which nothing undoes and nobody is asked about."""
    return (step for step in steps if step.asked.kind != e.EMIT)


class WaitState(Struct):
    opened: e.Opened
    decision: e.Decision | None = None


class Record:
    """It changes only through `apply` and `_read`, so a run and its replay see the same."""

    # Most runs never change most of these, so their defaults live on the class.
    version = 0
    spent = 0
    advancing = False
    started_at: int | None = None
    plan_started_at = 0
    deployment: str | None = None
    seed: str | None = None
    usage = NO_USAGE
    spending = Spending()
    losses = 0  # workers lost since a step last finished
    crashes: tuple[e.Note, ...] = ()  # the losses since it was last cleared whose cause is known
    suspect_until: int | None = None  # it may have caused a loss, until so many steps have finished
    conviction: e.Note | None = None  # the crash of a worker that was trying it alone
    lost_at: int | None = None  # when the latest was declared lost, until the run is taken up
    timed_out: e.TimedOut | None = None
    has_ledger = False
    has_called = False  # it has attempted a call or an emit itself, or asked a model
    quarantine: list[str] | None = None
    choice: e.Note | None = None  # an operator's migrate or replan, not yet carried out
    cancel: e.Note | None = None
    forced = False  # it was cancelled, and its handlers are to be skipped
    cancelling: e.Cancelling | None = None
    cancelled_after: int | None = None  # so many outcomes come before the CancelledError
    withheld: tuple[e.Finished, ...] = ()  # of the steps that have ended since it began to stop
    together: frozenset[int] = frozenset()  # steps whose outcome is handed over with the next
    cancel_began_at = 0
    migrated_at = 0
    inherited_at = 0
    restarting = False  # it has used an effect that was undone, so it starts over
    followed = -1  # its code has run, and been stored, past so many outcomes
    logged = 0, 0  # its log's lines, and their characters
    has_doubts = False  # a step has failed with its effect unknown
    has_undone = False  # its ledger has an effect that was taken back
    missed = False  # its code has asked for a field of the context that was lost
    recovered = False
    restores: tuple[int, ...] = ()  # the recoveries before which it may have made unrecorded calls
    suspended: e.Suspended | None = None
    ended: e.Ended | None = None
    last_check: e.Delivered | None = None  # the latest that answered
    dismissed: Dismiss | None = None
    state: Held | None = None  # of its key, as it found that
    state_kept: tuple[Edit, ...] | None = None
    interruption: e.Interruption | None = None
    unpublished = False  # a step has stopped it, and no connector is to write its result
    signalled = False  # as far as its notes tell
    restarts: str | None = None  # the run whose place it took
    interrupted: tuple[e.Interrupted, ...] = ()  # what it knows of that run, and of those before it
    collects = False  # its payload has `_events`
    _carried: tuple[Sent, ...] = ()
    _payload: Raw | None = None
    _executing = False
    _alone = False
    _outcomes_at_loss = 0

    def __init__(self, rows: Sequence[e.Row]) -> None:
        admission = rows[0]
        assert isinstance(admission, Admit)
        self.admission = admission
        self.event = admission.event
        self._appended: list[Append] = []
        self.collects = collects(admission)
        if self.event.restored_at:
            self.restores = (self.event.restored_at,)
        self.last_at = self._checkpoint_at = admission.at
        self.steps: list[e.StepState] = []
        self.outcomes: list[e.Finished] = []
        self.waits: dict[str, WaitState] = {}
        self._open_waits: dict[str, e.Opened] = {}
        self.inherited: dict[str, e.StepState] = {}  # by operation id, until a step takes them
        self.converted: dict[str, e.Stored] = {}
        self.emits: dict[tuple[str, str | None], int] = {}  # how often, by topic and digest
        self.marks: list[str] = []  # of the progress that its steps have made
        for row in rows[1:]:
            self._read(row)

    @property
    def events(self) -> list[Sent]:
        """Oldest first. Only a run that `collects` has more than one."""
        return [*self._carried, *self.own_events]

    @property
    def own_events(self) -> list[Sent]:
        return events_of((self.admission, *self._appended))

    @property
    def payload(self) -> Raw:
        """As its code gets it."""
        if self._payload is None:
            self._payload = payload_of(self.events) if self.collects else self.admission.payload
        return self._payload

    @property
    def collected_payloads(self) -> list[Raw]:
        """Those under `_events`, if it `collects`."""
        return [each.payload for each in self.events] if self.collects else []

    @property
    def has_predecessor(self) -> bool:
        """It may meet the writes of a run that it retries, or whose place it took."""
        return bool(self.inherited_at or self.interrupted)

    @property
    def has_parent(self) -> bool:
        """Whether a run has asked for any of its events."""
        if self.event.parent or not self.collects:
            return bool(self.event.parent)
        return any(each.event.parent for each in self.events)

    @property
    def collected_into(self) -> str | None:
        return self.dismissed.context.get("collected_into") if self.dismissed else None

    def _carry(self, carried: e.Carried) -> None:
        """The events that it redoes go before its own, and their writes into its ledger.

        A model's do not, for nothing says which event it makes a call for.
        """
        self.interrupted = tuple(carried.runs)
        redone = [run for run in carried.runs if run.redone]
        self._carried, self._payload = tuple(it for run in redone for it in run.events), None
        for run in redone:
            for call in run.steps:
                if (
                    (call.effect == "verified" or (call.attempts and call.asked.kind == e.AGENT))
                    and call.asked.kind != "notify"
                    and not call.asked.call
                ):
                    self.inherited[call.asked.operation_id or ""] = structs.replace(
                        call,
                        finished=None,
                        wait=None,
                        origin=run.run_id,
                        inherited_attempts=call.attempts,
                    )

    def fork(self) -> "Record":
        """A copy to try something on."""
        fork = copy(self)
        vars(fork).update({k: copy(v) for k, v in vars(self).items() if type(v) in (list, dict)})
        fork.steps = [structs.replace(step) for step in self.steps]
        fork.inherited = {id: structs.replace(call) for id, call in self.inherited.items()}
        return fork

    def read_on(self, rows: Iterable[e.Row]) -> bool:
        """Take in the notes of decisions. Says whether there was nothing else that matters."""
        before = dict(vars(self))
        for row in rows:
            if not isinstance(row, e.Note):
                return False
            self._read(row)
        changed = {name for name, value in vars(self).items() if before.get(name) is not value}
        return changed <= {"last_at", "signalled"}

    def stored(self, version: int, spent: int, advancing: bool, missed: bool) -> None:
        """The entries so far are in a checkpoint, which says this."""
        self.version, self.spent, self.advancing = version, spent, advancing
        self.missed |= missed
        self._checkpoint_at = self.last_at

    def _read(self, row: e.Row) -> None:
        if isinstance(row, e.Checkpoint):
            for entry in row.entries:
                self.apply(entry)
            for line in row.log:
                self.logged = self.logged[0] + 1, self.logged[1] + len(line.text)
                self.followed = max(self.followed, -1 if line.after is None else line.after)
            self.stored(row.version, row.spent, row.advancing, row.missed)
        elif isinstance(row, e.Note):
            self._note(row)
            self.last_at = max(self.last_at, row.at)
        elif isinstance(row, Dismiss):
            self.dismissed = row
        elif isinstance(row, e.Carried):
            self._carry(row)
        elif isinstance(row, Append):
            self._appended.append(row)

    def _note(self, note: e.Note) -> None:
        match note.action:
            case "lease_lost":
                if self._executing:
                    self.spent += max(0, note.detail["last_seen"] - self._checkpoint_at)
                self._executing = False
                self.losses += 1
                self.lost_at = note.at
                # The next step may have been under way, and not yet stored.
                self.suspect_until = len(self.steps) + 1
                self._outcomes_at_loss = len(self.outcomes)
                if "cause" in note.detail:
                    self.crashes += (note,)
                    self.conviction = note if self._alone else self.conviction
                self._alone = False
            case "tried_alone":
                self._alone = True
            case "quarantined":
                self.quarantine, self.choice = note.detail["reasons"], None
                self._executing, self._alone, self.conviction = False, False, None
            case "migrate" | "replan":
                self.choice, self.losses = note, 0
            case "cancel":
                self.cancel = note
                self.forced |= bool(note.detail.get("force"))
            case "recover":
                self.recovered = True
            case "signalled":
                self.signalled = True
            case "interrupted":
                self.interruption = e.Interruption(note.detail["run_id"], note.at)
            case "interrupt_withdrawn":
                self.interruption = None
            case "restarts":
                self.restarts = note.detail["run_id"]
            case "restored":
                self.restores += (note.at,)
            case "renumbered":
                self.admission = structs.replace(self.admission, seq=note.detail["seq"])

    def apply(self, entry: e.Entry) -> None:
        if entry.at > self.last_at:
            self.last_at = entry.at
        # These three are most of a journal, and `match` takes several times as long.
        if type(entry) is e.Advanced:
            self._advanced(entry)
        elif type(entry) is e.Asked:
            self._asked(entry)
        elif type(entry) is e.Finished:
            self._finished(entry)
        else:
            self._apply_other(entry)

    def _apply_other(self, entry: e.Entry) -> None:
        match entry:
            case e.Started():
                self._started(entry)
            case e.Ended():
                self.ended = entry
            case e.Opened():
                self.waits[entry.token] = WaitState(entry)
                if not entry.outlives:
                    self._open_waits[entry.token] = entry
                self.steps[entry.step].wait = entry.token
            case e.Closed():
                self.waits[entry.token].decision = entry.decision
                self._open_waits.pop(entry.token, None)
            case e.Suspended():
                self.suspended, self._executing, self._alone = entry, False, False
                self.followed = self._handed
                if self.suspect_until and self.cleared:
                    self.suspect_until, self.crashes = None, ()
            case e.TimedOut():
                self.timed_out = entry
            case e.Delivered():
                self.last_check = entry if entry.answered else self.last_check
            case e.Inherited():
                self.has_ledger, self.interrupted = True, entry.interrupted
                self._inherit(entry.calls)
            case e.Rewritten():
                self._rewritten(entry)
            case e.Cancelling():
                self._cancelling(entry)
            case e.Reordered():
                self._reordered(entry)
            case e.Converted():
                self.converted[entry.digest] = entry.value
            case e.StateRead():
                self.state = entry.value
            case e.StateKept():
                self.state_kept = entry.value
            case e.Reviewed():
                self._reviewed(entry)
            case e.Advanced() | e.Asked() | e.Finished():
                raise TypeError("`apply` takes these")
            case _:
                assert_never(entry)

    def _started(self, entry: e.Started) -> None:
        if self.suspended and self.suspended.counted_until:
            self.spent += max(0, min(self.suspended.counted_until, entry.at) - self.suspended.at)
        if entry.seed:
            self.seed, self.plan_started_at = entry.seed, entry.at
            self.spent, self.timed_out = 0, None
            self.restarting = self.unpublished = False
        if entry.migrated:
            self.migrated_at = entry.at
        if entry.collects:
            self.collects, self._payload = True, None
        self.started_at = self.started_at or entry.at
        self.deployment = entry.deployment
        self.suspended = self.quarantine = self.choice = None
        self._executing = True

    def _asked(self, entry: e.Asked) -> None:
        assert entry.step == len(self.steps)
        self.followed = self._handed
        if entry.kind == e.EMIT:
            self.emits[entry.name, entry.digest] = self.emits.get((entry.name, entry.digest), 0) + 1
        if earlier := self.inherited.pop(entry.operation_id or "", None):
            self.steps.append(structs.replace(earlier, asked=entry))
        else:
            self.steps.append(e.StepState(entry))

    def _advanced(self, entry: e.Advanced) -> None:
        step = self.steps[entry.step]
        if entry.phase == "attempted":
            if step.effect == "none":
                step.attempted_at = entry.at
            step.attempts += 1
            self.has_called = True
            step.safety, step.settle, step.undoes = entry.safety, entry.settle, entry.undoes
            step.request = entry.request or step.request
            step.context, step.standing, step.doubts, step.refuted = None, None, 0, False
        else:
            step.context = entry.context or step.context
            step.standing = None if entry.phase == "verified" else step.standing
            step.doubts += entry.anew
            step.refuted |= entry.refuted
        step.phase = entry.phase
        step.effect = entry.state or step.effect
        step.result = entry.result or step.result
        step.evidence = entry.evidence
        step.error = entry.error or step.error
        step.not_before = entry.not_before
        step.failures += entry.counts
        step.failure = entry.failure
        step.cleared_at = entry.cleared_at or step.cleared_at
        step.lost = entry.lost

    def _finished(self, entry: e.Finished) -> None:
        (step := self.steps[entry.step]).finished = entry
        if step.effect == "unknown":
            self.has_doubts = True
        if self.cancelling and self.cancelling.stage == "stopping":
            self.withheld += (entry,)
        elif not self.timed_out:
            self.outcomes.append(entry)
        if entry.result.unpublished:
            self.unpublished = True
        if entry.mark:
            self.marks.append(entry.mark)
        if entry.usage:
            self.has_called = True
            self.usage = with_request(self.usage, entry.usage)
            self.spending = self.spending.with_request(entry.usage)
        self.losses = 0

    def _rewritten(self, entry: e.Rewritten) -> None:
        self.steps = [structs.replace(step) for step in entry.steps]
        finished = (step.finished for step in self.steps if step.finished)
        outcomes = sorted(finished, key=lambda outcome: outcome.at)
        if [each.step for each in self.outcomes] != [each.step for each in outcomes]:
            self.together = frozenset()
        if self.cancelled_after is not None:  # what came after the cancel still does
            self.cancelled_after = max(0, self.cancelled_after + len(outcomes) - len(self.outcomes))
        self.outcomes, self.withheld = outcomes, ()
        self.followed = self._handed if self.steps else -1
        if not self.steps:
            self.converted = {}
        self._inherit(entry.left_out)

    def _inherit(self, calls: list[e.StepState]) -> None:
        self.inherited_at = self.last_at
        for call in calls:
            assert call.asked.operation_id
            self.has_undone |= call.standing == "undone"
            at = call.made_at  # 0.1.0 did not store it
            self.inherited[call.asked.operation_id] = structs.replace(
                call, attempted_at=at, inherited_attempts=call.attempts
            )

    @property
    def _handed(self) -> int:
        """A cancel is handed to the code as an outcome is."""
        return len(self.outcomes) + (self.cancelled_after is not None)

    def _cancelling(self, entry: e.Cancelling) -> None:
        self.cancelling, self.cancel_began_at = entry, self.cancel_began_at or entry.at
        if entry.stage == "raised":
            self.outcomes += [each for each in self.withheld if each.step in entry.handed]
            self.cancelled_after = len(self.outcomes)
            self.outcomes += [each for each in self.withheld if each.step not in entry.handed]
            self.withheld = ()

    def _reordered(self, entry: e.Reordered) -> None:
        late = self.steps[entry.step].finished
        assert late
        self.outcomes.remove(late)
        # A migration sorts outcomes by their times.
        early = structs.replace(late, at=self.outcomes[entry.before].at - 1)
        self.steps[entry.step].finished = early
        self.outcomes.insert(entry.before, early)
        self.together |= {entry.step}
        self.followed = entry.before
        dropped, self.steps = self.steps[entry.keep :], self.steps[: entry.keep]
        taken = {step.asked.operation_id or "": step for step in dropped if step.origin}
        self.inherited = taken | self.inherited

    def _reviewed(self, entry: e.Reviewed) -> None:
        for call in self.writes():
            id = call.asked.operation_id
            if id in entry.stand:
                call.confirmed_at = entry.at
                call.standing = None if call.standing == "stale" else call.standing
            elif id in entry.undone:
                call.standing, self.has_undone = "undone", True
                self.restarting |= id not in self.inherited
            elif id in (*entry.stale, *entry.disputed):
                call.standing = "stale" if id in entry.stale else "disputed"

    def request(self, step: e.StepState) -> e.Stored:
        """A call's arguments. They are not stored again if they are just the event's payload."""
        return step.request or e.Stored(Raw(payload_argument(self.payload)))

    @property
    def cleared(self) -> bool:
        """Whether it has come past all that it may have been doing when its worker was lost."""
        count = self.suspect_until or 0
        if len(self.outcomes) - self._outcomes_at_loss >= STEPS_TO_CLEAR:
            return all(step.finished or step.asked.kind in _IDLE for step in self.steps[:count])
        return len(self.steps) >= count and all(step.finished for step in self.steps[:count])

    @property
    def pausable(self) -> bool:
        """Whether a pause of its agent holds it in the line of a rate limit."""
        return not (self.has_called or self.cancel or self.cancelling)

    @property
    def check_failed(self) -> bool:
        return self.last_check is not None and not self.last_check.passed

    @property
    def restart_links(self) -> dict[str, str]:
        """For its context."""
        links = {"restarts": self.restarts, "restarted_by": self.ended and self.ended.restarted_by}
        return {name: run_id for name, run_id in links.items() if run_id}

    @property
    def replanning(self) -> bool:
        return self.restarting or bool(self.choice and self.choice.action == "replan")

    def time_ready(self, now: int) -> int:
        """At most how long it has been ready to go on, by its timer or by a decision."""
        until = self.suspended and self.suspended.until
        if self.suspended and self.last_at == self.suspended.at and until and until <= now:
            return now - until
        return now - self._checkpoint_at

    def inheritable(self, call: e.StepState) -> e.StepState:
        """The call as a later step takes it over: with its effect, and with fresh attempts."""
        phase = "again" if call.phase in ("refused", "denied") else call.phase
        failed_at, bypassing, cleanup = call.failed_at, call.bypassing, call.cleanup
        if call.finished:
            cleanup = bool(self.ended and self._fatal and call.asked.at > self._fatal.at)
        if call.finished and call.finished.error and call.effect != "verified":
            failed_at = failed_at or call.made_at
            if not call.origin:
                bypassing = any(each.effect != "none" for each in calls_in(self.inherited.values()))
        confirmed_at = call.confirmed_at
        if call.asked.kind == e.AGENT and call.finished and call.attempts > call.inherited_attempts:
            confirmed_at = call.finished.at  # a child that began before that did not undo it
        return structs.replace(
            call,
            cleanup=cleanup,
            confirmed_at=confirmed_at,
            bypassing=bypassing,
            failed_at=failed_at,
            finished=None,
            wait=None,
            failures=0,
            phase=phase,
            not_before=None if phase == "again" else call.not_before,
            request=self.request(call) if call.effect == "unknown" else call.request,
            origin=call.origin or self.event.run_id,
        )

    def linked(self, run_id: str, at: int, ledger: str | None, **fields: Any) -> Submit:
        """Asks for its events again, as a run that inherits the ledger of the run `ledger`."""
        event = structs.replace(self.event, run_id=run_id, at=at, retry_of=ledger, **fields)
        event, payload = packed(event, self.events) if self.collects else (event, self.payload)
        # The outbox may deliver it twice, and the event id makes that one run.
        v: Any = 3 if event.decided else 2 if self.collects else 1
        return Submit(v=v, event=event, payload=payload, event_id=run_id)

    def last_failure(self) -> e.Finished | None:
        return next((each for each in reversed(self.outcomes) if each.failure == "failed"), None)

    @cached_property
    def _fatal(self) -> e.Finished | None:
        """The last failure, if it ended the run. One that its error only quotes was caught."""
        last, ended = self.last_failure(), self.ended
        return last if last and ended and (ended.wraps or last.error == ended.error) else None

    def unknown_calls(self, tool: str) -> list[e.StepState]:
        """This run's calls to the tool that failed with their effect unknown."""
        steps = self.steps
        return [s for s in steps if s.effect == "unknown" and s.finished and s.asked.name == tool]

    def open_waits(self) -> list[e.Opened]:
        """Those that a step waits for."""
        return list(self._open_waits.values())

    @property
    def has_open_waits(self) -> bool:
        return bool(self._open_waits)

    def outliving_waits(self) -> list[e.Opened]:
        """Only their rows say whether they have been decided."""
        return [wait.opened for wait in self.waits.values() if wait.opened.outlives]

    def open_questions(self) -> dict[str, e.StepState]:
        """The reused effects of which an operator is asked whether they stand, by token."""
        waits = (wait for wait in self.open_waits() if wait.question)
        return {wait.token: self.steps[wait.step] for wait in waits}

    def writes(self) -> list[e.StepState]:
        """The ledger: every call that a writing tool was given, inherited ones included."""
        calls = [*self.steps, *self.inherited.values()]
        return [call for call in calls if call.attempts and call.safety not in (None, "read_only")]

    def stored_values(self) -> Iterator[e.Stored]:
        """Every value that a replay may hand back."""
        for step in (*self.steps, *self.inherited.values()):
            yield step.result
            yield step.context or e.NOTHING
            if step.finished:
                yield step.finished.result
                yield step.finished.context or e.NOTHING
        yield from self.converted.values()

    def secrets(self) -> set[str]:
        """The texts of the secret types that have crossed its steps."""
        requests = (call.request for call in (*self.steps, *self.inherited.values()))
        values = (*self.stored_values(), *filter(None, requests))
        held = self.state.secrets if self.state else ()
        return {secret for value in values for secret in value.secrets}.union(held)

    def artifacts(self) -> list[Artifact]:
        values = [*self.stored_values(), *(step.request or e.NOTHING for step in self.steps)]
        if self.ended:
            values.append(self.ended.output)
        found = (value.artifact or value.file for value in values)
        return list({artifact.sha256: artifact for artifact in found if artifact}.values())


class SalvagedRecord(Record):
    """For operators: leaves out the entries that do not fit. No code is ever run against one."""

    def apply(self, entry: e.Entry) -> None:
        with suppress(*DOES_NOT_FOLD):
            super().apply(entry)

    def _note(self, note: e.Note) -> None:
        with suppress(*DOES_NOT_FOLD):
            super()._note(note)
