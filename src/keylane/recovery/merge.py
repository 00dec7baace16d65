"""Merges what Kafka has kept into PostgreSQL, and works out what Kafka must then be told.

All of it happens in one transaction of PostgreSQL's. If the process dies before Kafka has its
part, the next merge finds this one's runs among those that are known.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count

from msgspec import UNSET, Raw, structs

from keylane.clock import SECOND, from_datetime
from keylane.ids import time_of
from keylane.journal.changes import Change, as_text
from keylane.journal.record import SalvagedRecord
from keylane.lanes.event_ids import dedupe_span
from keylane.lanes.rows import SeenEvent
from keylane.messages.commands import Event, Finish, Signal, Submit
from keylane.messages.dispatch import Admit, Dismiss, Dispatch, Duplicate, Release
from keylane.operations.following import heir_in
from keylane.operations.queries import now, rows_of
from keylane.project.model import Project
from keylane.recovery import approvals, endings
from keylane.recovery.children import children_in_transit, settle_children
from keylane.recovery.diagnosis import SLACK, Diagnosis
from keylane.recovery.emits import remember_emits, waiting_emits
from keylane.recovery.lanes import Lanes
from keylane.recovery.republish import Republisher
from keylane.recovery.restarts import settle_restarts
from keylane.recovery.run_index import RunIndex
from keylane.recovery.runs import Runs, batches, timestamp_of
from keylane.recovery.signals import Signals
from keylane.recovery.sources import Routed, Sources
from keylane.recovery.states import MissedRuns
from keylane.recovery.ticks import settle_schedules, unarrived_ticks
from keylane.recovery.topic_reader import RunOutcome, RunReceipts, TopicReader, decode_outcome
from keylane.router.positions import ReadingJob
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL
from keylane.streams.output import KafkaRecord
from keylane.streams.stage import position_record

_LAST_SEQ = 2**48  # a place in a lane behind PostgreSQL's own runs, until all are renumbered


class Merge:
    def __init__(
        self,
        db: Database,
        kafka: TopicReader,
        diagnosis: Diagnosis,
        restored: bool,
        missed: MissedRuns,
    ) -> None:
        """`restored`: PostgreSQL may have forgotten calls."""
        self.counts: Counter[str] = Counter()
        self.lost_runs: list[str] = []
        self._missed = missed
        self.records: list[KafkaRecord] = []
        self.now = now(db)
        self._db, self._runs, self._kafka = db, Runs(db), kafka
        self._diagnosis, self._restored = diagnosis, restored
        self._kept_since = self.now - int(kafka.settings.retention_days * 86400 * SECOND)
        self.results_since = self._last_loss_of_results()
        self._outcomes: dict[str, RunOutcome] = {}  # of the runs that PostgreSQL has open
        self._continued: dict[str, RunOutcome] = {}  # of other runs, if a run took their events
        self._published: set[str] = set()
        self._abandoned: dict[str, str] = {}  # run ids that have a receipt and no run, and agents
        self._dismissed: set[str] = set()  # their receipts rode on `dispatch`

    def run(self, project: Project, router: ReadingJob, by: str) -> None:
        self._db.execute(SQL["release_all_workers"])
        self._read_scheduler()
        self._index_runs()
        self._catch_up()
        self._read_results()
        if self._restored:
            self._missed.mark(self._kept_since)
        receipts = self._end_runs()
        if self._restored:
            rows_of(self._db, "note_restore", detail=as_text({"by": by}))
        settle_restarts(self._db, self._runs)
        self._lanes.rebuild(self._db)
        self._signals.catch_up(self._kept_since)
        self._schedule(router)
        self._runs.link_retries()
        settle_schedules(self._db, project, self._published, self._restored)
        self._signals.expire_again(self._commands, self._diagnosis.is_lost("commands"))
        approvals.release_lost_runs(self._db, self._published.union(self.lost_runs))
        if "commands" in self._diagnosis.lost:
            self._find_abandoned(router.starts.topology.agents)
        settle_children(self._db, self._published)
        self._republish(receipts)
        self._set_positions()

    def _last_loss_of_results(self) -> int:
        """When `results` was last lost. Both stores keep that, as either may be lost next."""
        stamp = self._diagnosis.stamp
        if self._diagnosis.topics_are_new:
            return min(stamp.at, self.now)
        if "results" in self._diagnosis.lost:
            return self.now
        return max(stamp.results_since, scalar(self._db, SQL["results_since"]) or 0)

    def _read_scheduler(self) -> None:
        diagnosis = self._diagnosis
        rows, positions = self._kafka.lanes()
        known_place = not diagnosis.lost.keys() & {"lanes", "commands"}
        commands = [*self._kafka.commands(positions if known_place else {})]
        commands += [*self._runs.take_commands(), *children_in_transit(self._db)]
        self._submits = [each for each in commands if isinstance(each, Submit | Signal)]
        self._commands = commands
        self._finishes = {each.run_id: each for each in commands if isinstance(each, Finish)}
        self._open_in_kafka = {r.run_id for _, r in rows.values() if not isinstance(r, SeenEvent)}
        oldest = min([self.now, *(submit.event.at for submit in self._submits)])
        self._lanes = Lanes(rows, self.now, oldest)
        self._signals = Signals(self._db, self._kafka, self._lanes, self.now)
        admitted = (d.event.run_id for d in self._kafka.decisions() if isinstance(d, Admit))
        unknown = self._open_in_kafka.difference(admitted, self._finishes)
        self._without_record = unknown - self._runs.known(unknown)
        self._submits += unarrived_ticks(self._db, self._without_record, self.now)

    def _index_runs(self) -> None:
        """Index the events and event ids of PostgreSQL's runs, as far back as Kafka has gaps."""
        diagnosis = self._diagnosis
        in_transit = (
            diagnosis.is_lost("commands", "dispatch")
            or bool(self._without_record)
            or (self._restored and diagnosis.is_lost("lanes"))
        )
        self._since = 0 if in_transit else diagnosis.kafka_complete_until
        self._run_index = RunIndex(lost_in_transit=in_transit, kept_since=self._kept_since // 1000)
        [self._span] = rows_of(self._db, "count_runs")
        for admit in self._runs.admissions(self._since):
            self._index(admit)

    def _index(self, admit: Admit) -> None:
        event = admit.event
        if event.source and not (event.retry_of or event.collected or event.decided):
            timestamp = timestamp_of(admit.payload)
            self._run_index.add(event.run_id, event.agent, event.source, timestamp)
        if admit.seen is not UNSET:
            event_id, until = admit.seen
            self._lanes.remember(event.lane, event_id, event.run_id, until, event)

    def _has_other_run(self, event: Event, payload: Raw) -> bool:
        if event.retry_of or event.rewind or event.collected or event.decided or not event.source:
            return False
        return event.agent in self._run_index.runs(event.source, timestamp_of(payload))

    def _catch_up(self) -> None:
        """Copy `dispatch` as the intake would, except for events that already have a run."""
        places, remembered_since = count(_LAST_SEQ), self._kept_since
        if not self._diagnosis.is_lost("lanes"):
            remembered_since = max(remembered_since, self._kafka.results_complete_since())
        for batch in batches(self._kafka.decisions()):
            admits = [each for each in batch if isinstance(each, Admit)]
            known = self._runs.known(admit.event.run_id for admit in admits)
            unknown = (admit for admit in admits if admit.event.run_id not in known)
            missed = (admit for admit in unknown if self._is_wanted(admit, remembered_since))
            self._runs.admit(structs.replace(admit, seq=next(places)) for admit in missed)
            self._runs.admit(self._unstored(batch))

    def _unstored(self, batch: list[Dispatch]) -> Iterator[Dispatch]:
        """Those that PostgreSQL may lack, besides the admissions. No run is interrupted now."""
        about = [each.run_id for each in batch if isinstance(each, Dismiss | Release)]
        held = self._runs.ids("held_runs", ids=about)
        dismissals = {
            it.run_id: it for it in batch if isinstance(it, Dismiss) and it.run_id in held
        }
        self._dismissed.update(dismissals)
        appends = self._runs.missing_appends(_collected(dismissals.values()))
        for each in batch:
            if isinstance(each, Dismiss) and each.run_id in appends:
                yield appends[each.run_id]
            if isinstance(each, Duplicate) or (
                isinstance(each, Dismiss | Release) and each.run_id in held
            ):
                yield each

    def _is_wanted(self, admit: Admit, remembered_since: int) -> bool:
        if admit.at < remembered_since and admit.event.run_id not in self._open_in_kafka:
            return False  # it has ended, and retention has removed the run or its result
        if self._has_other_run(admit.event, admit.payload):
            self._abandoned[admit.event.run_id] = admit.event.agent
            return False
        self._index(admit)
        self.counts["runs_added"] += 1
        return True

    def _read_results(self) -> None:
        """Read them from the earliest time at which the two stores may have diverged."""
        self._open = self._runs.ids("open_runs")
        times = [self._span.latest or 0, *map(time_of, self._open | self._open_in_kafka)]
        self._diverged_at = min(self._since, min(times) - SLACK)
        for outcome in self._kafka.results(self._diverged_at):
            self._published.add(outcome.run_id)
            self._runs.linked.note(outcome.run_id, outcome.context)
            self._note_outcome(outcome)
        for finish in self._finishes.values():
            self._note_outcome(decode_outcome(finish.result))
        lost = self._without_record - self._published
        self.lost_runs = sorted(lost)
        self._lanes.lost_runs = lost | self._unanswered()

    def _unanswered(self) -> set[str]:
        """Runs known only by a result that names another, which never got their events."""
        continued, ended = self._continued, self._published | self._finishes.keys()
        unanswered = set()
        for run_id in continued.keys() - self._runs.known(continued):
            last = run_id
            while last in continued:
                last = _successor(continued[last]) or ""
            if last in ended:
                self._index_outcome(continued[run_id])
            else:
                unanswered.add(run_id)
        return unanswered

    def _note_outcome(self, outcome: RunOutcome) -> None:
        if self._restored and from_datetime(outcome.ended_at) > (self._span.latest or 0):
            self._signals.note_forgotten(outcome)
        self._missed.see(outcome)
        if outcome.run_id in self._open:
            self._outcomes.setdefault(outcome.run_id, outcome)
        elif self._since == 0 and _successor(outcome):
            self._continued[outcome.run_id] = outcome
        elif self._since == 0:
            self._index_outcome(outcome)

    def _index_outcome(self, outcome: RunOutcome) -> None:
        if outcome.source:
            latest = from_datetime(outcome.ended_at) // 1000
            run_id, agent = outcome.run_id, outcome.agent_name
            self._run_index.add(run_id, agent, outcome.source, latest, exact=False)

    def _owed_results(self) -> set[str]:
        """The runs that have ended in PostgreSQL, and that `results` has never been told of.

        A result that was written and then lost is not written again: it may have been acted on.
        """
        diagnosis, pending = self._diagnosis, set(self._open_in_kafka)
        if diagnosis.is_lost("lanes"):
            pending.update(self._finishes)
        since = self.results_since
        if not diagnosis.is_lost("results"):
            since = max(since, self._since, self._kafka.results_complete_since())
        ended = self._runs.ids("ended_runs", since=since, ids=list(pending))
        return (ended | (pending & self._finishes.keys())) - self._published

    def _end_runs(self) -> dict[str, RunReceipts]:
        """End the runs that had ended. Returns the receipts of those that concern a recovery."""
        waiting = waiting_emits(self._db)
        emitting = {each.run_id for each in waiting}
        in_full = self._open.union(self._owed_results(), self.lost_runs, emitting)
        forgotten = self._published if self._restored else ()
        receipts = self._kafka.receipts(self._diverged_at, in_full, forgotten)
        remember_emits(self._db, receipts, self._kafka.settings, waiting)
        self._held = self._runs.ids("held_runs", ids=list(self._open))
        ends = (self._outcome(id, receipts.get(id) or RunReceipts()) for id in self._held)
        self._runs.admit(self._runs.missing_appends(_collected(filter(None, ends))).values())
        self._runs.apply(self._endings(receipts))
        if self._restored:
            gone = receipts.keys() - self._runs.known(receipts)
            self._runs.apply(
                endings.forgotten_effects(id, None, receipts[id], self.now) for id in gone
            )
        return receipts

    def _endings(self, receipts: dict[str, RunReceipts]) -> Iterator[Change]:
        for run_id, rows in self._runs.journals(self._open & {*receipts, *self._outcomes}):
            record, reported = SalvagedRecord(rows), receipts.get(run_id) or RunReceipts()
            if self._restored:
                yield endings.forgotten_effects(run_id, record, reported, self.now)
            if outcome := self._outcome(run_id, reported):
                self.counts["runs_ended"] += 1
                self._signals.note_forgotten(outcome, record.event.lane)
                yield endings.ending(record, outcome, reported)
                if not record.started_at and outcome.status == "cancelled":
                    self._dismissed.add(run_id)
                if outcome.status == "completed" and not reported.end:  # nor its check, then
                    rows_of(self._db, "recheck_recovered", run_id=run_id, agent=record.event.agent)

    def _outcome(self, run_id: str, reported: RunReceipts) -> RunOutcome | None:
        # A receipt has no output. While the result is still owed, the run makes it again.
        if run_id in self._outcomes or run_id in self._open_in_kafka:
            return self._outcomes.get(run_id)
        return endings.outcome_in(reported, held=run_id in self._held)

    def _schedule(self, router: ReadingJob) -> None:
        """Give a run to each event that has none: those in the backlog, and those not routed."""
        deployed_at = {agent: at // 1000 for agent, at in rows_of(self._db, "first_deployments")}
        sources = Sources(self._kafka, router, self._diagnosis, self._run_index, deployed_at)
        early: list[Routed] = []
        late: list[Routed] = []  # they are read again, in their order among those that were lost
        for submit in self._submits:
            read_again = self._run_index.lost_in_transit and not (
                submit.announced
                or submit.event.retry_of
                or submit.event.rewind
                or submit.event.decided
            )
            (late if read_again else early).append(Routed(submit, None, None))
        from_start = self._run_index.lost_in_transit or (
            self._diagnosis.is_lost("lanes") and scalar(self._db, SQL["has_runs_without_event_ids"])
        )
        for batch in batches(chain(early, sources.route(self.now, from_start=from_start), late)):
            known = self._runs.known(each.submit.event.run_id for each in batch)
            decisions = [d for each in batch for d in self._decide(each, known)]
            self._runs.admit(decisions)
            self._signals.store(decisions)
        self.records += sources.records

    def _decide(self, routed: Routed, known: set[str]) -> list[Dispatch]:
        submit, timestamp, progress = routed
        if isinstance(submit, Signal):
            return self._signals.decide(submit, progress, self._run_index)
        event, index, in_doubt = submit.event, self._run_index, self._restored
        if progress and event.source:
            if earlier := index.run_of(event.source, timestamp, progress):
                self._remember(submit, earlier, (timestamp or 0) * 1000)
            if not index.needs_run(event.source, timestamp, progress):
                return []
            if until := self._lanes.seen_until(submit):
                passed = index.was_passed(event.source, timestamp, progress)
                if passed or (timestamp or 0) * 1000 < until:
                    return []
            in_doubt |= not index.knows_progress(event.source, progress)
        elif event.run_id in known or event.run_id in self._published:
            self._remember(submit, event.run_id, event.at)
            return []
        elif self._has_other_run(event, submit.payload):
            return []
        known.add(event.run_id)  # the outbox may have sent it twice
        decisions = self._lanes.schedule(submit, self.now if in_doubt else None)
        for admit in (each for each in decisions if isinstance(each, Admit)):
            self._index(admit)
            self.counts["runs_added"] += 1
        return decisions

    def _remember(self, submit: Submit, run_id: str, at: int) -> None:
        """For the runs of 0.1.0, whose admission has no event id."""
        if submit.event_id and not self._lanes.seen_until(submit):
            until = at + dedupe_span(submit)
            self._lanes.remember(submit.event.lane, submit.event_id, run_id, until)

    def _find_abandoned(self, agents: list[str]) -> None:
        """A scheduler reports a run as queued before it commits. Its command may then be lost."""
        queued = self._kafka.only_queued({*agents, *self._runs.ids("first_deployments")})
        unknown = queued.keys() - self._published - set(self.lost_runs)
        self._abandoned |= {
            run_id: queued[run_id] for run_id in unknown - self._runs.known(unknown)
        }

    def _republish(self, receipts: dict[str, RunReceipts]) -> None:
        still_open = self._runs.ids("open_runs")
        restated = still_open | self._dismissed | self._runs.ids("runs_with_unknown_effects")
        restated |= self._runs.ids("runs_with_open_approvals")
        republisher = Republisher(self._kafka.settings, self._runs, receipts, self.now)
        republisher.restate(restated, self._owed_results(), self._finishes)
        republisher.fail_lost(self.lost_runs)
        republisher.disown(approvals.lost(self._db, receipts, still_open))
        if self._restored:
            republisher.disown(self._runs.linked.unanswered(self._outcomes.values(), receipts))
        republisher.cancel_abandoned(self._abandoned)
        counts = (len(self._kafka.partitions(name)) for name in ("commands", "results"))
        self.records += (results := republisher.results(*counts))
        self.counts.update(runs_open=len(still_open), results_written=len(results))

    def _set_positions(self) -> None:
        changelog, ends = self._kafka.settings.topic("lanes"), self._kafka.ends("commands")
        self.records += self._lanes.records(changelog, len(ends))
        self.records += [position_record(changelog, n, end, len(ends)) for n, end in ends.items()]
        copied = self._kafka.ends("dispatch")
        rows_of(self._db, "set_positions", partitions=list(copied), offsets=list(copied.values()))


def _collected(ends: Iterable[Dismiss | RunOutcome]) -> dict[str, str]:
    """The run that each was collected into, if any."""
    return {it.run_id: into for it in ends if (into := it.context.get("collected_into"))}


def _successor(outcome: RunOutcome) -> str | None:
    return heir_in(outcome.context, taken_over=False)
