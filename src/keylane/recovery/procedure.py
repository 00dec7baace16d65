"""The steps of a recovery, in their order. It may be cut off anywhere, and begun again."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from confluent_kafka import KafkaError, KafkaException
from msgspec import structs

from keylane.errors import Conflict
from keylane.identity import kafka
from keylane.operations.events import produce
from keylane.operations.letters.indexing import catch_up
from keylane.operations.queries import now, rows_of
from keylane.project.model import Project
from keylane.recovery import quiesce
from keylane.recovery.derived import rederive_verdicts, restore_starts
from keylane.recovery.diagnosis import Diagnosis, Facts, diagnose
from keylane.recovery.merge import Merge
from keylane.recovery.project_check import require_deployed_project
from keylane.recovery.states import MissedRuns
from keylane.recovery.topic_reader import TopicReader
from keylane.router.service import reading_jobs
from keylane.settings import Settings
from keylane.store.artifact_marks import accept_artifact_store
from keylane.store.database import Database, connect, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL
from keylane.streams import clients, replication, topics
from keylane.streams.stamps import StampLog
from keylane.streams.transactions import transactional_producer

_TRANSACTION_SECONDS = 600  # a broker allows 900 by default
_COUNTS = ("runs_added", "runs_ended", "runs_open", "results_written")


def inspect(settings: Settings, restored: bool | None) -> Facts:
    """What each store knows, and whether a recovery would take PostgreSQL to be restored."""
    with _connected(settings) as db:
        diagnosis = diagnose(settings, db)
        return diagnosis.facts | {"restored": _was_restored(diagnosis, restored)}


def recover(
    settings: Settings, project: Project, restored: bool | None, removed: Collection[str], by: str
) -> Facts:
    """`restored`: whether PostgreSQL may have forgotten calls. With None, the stores are asked."""
    inspect(settings, restored)  # it refuses an unknown environment before any table is made
    migrate(settings)
    with _connected(settings) as db:
        diagnosis = diagnose(settings, db)
        restored = _was_restored(diagnosis, restored)
        reader, jobs = TopicReader(settings), reading_jobs(settings, project)
        require_deployed_project(db, reader, diagnosis, project, jobs[0].starts.topology, removed)
        topics.ensure_topics(settings, replace_lost=True)
        quiesce.require_stopped(settings, db)
        accept_artifact_store(settings)
        quiesce.close_stores(settings, db, diagnosis)
        # Before anything is read, because it ends the transaction of an attempt that was cut off.
        name = settings.topic("recovery")
        producer = transactional_producer(settings, name, _TRANSACTION_SECONDS)

        restore_starts(db, reader, diagnosis, jobs[0].starts)
        quiesce.fence_stages(settings, reader.admin, jobs)
        with db.transaction():
            db.execute(SQL["allow_idle_transaction"])
            merge = Merge(db, reader, diagnosis, restored, missed := MissedRuns(db, project))
            merge.run(project, jobs[0], by)
            records = [*merge.records, *rederive_verdicts(db, reader, diagnosis)]

        producer.begin_transaction()
        for topic, value, key, partition, headers in records:
            produce(producer, topic, value, key, partition, headers=headers or [])
        producer.commit_transaction(_TRANSACTION_SECONDS)

        identity = _open_stores(settings, db, diagnosis, restored, merge.results_since)
        catch_up(settings, db)  # it marks erased dead letters again, if `replays` was lost
        return diagnosis.facts | {
            "restored": restored,
            "new_identity": identity,
            **{name: merge.counts[name] for name in _COUNTS},
            "lost_runs": [{"run_id": run_id} for run_id in merge.lost_runs],
            **missed.report(),
        }


@contextmanager
def _connected(settings: Settings) -> Iterator[Database]:
    with topics.connected(settings), connect(settings) as db:
        try:
            yield db
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError._TIMED_OUT:
                raise
            raise replication.explain(settings, failure.args[0]) from None


def _was_restored(diagnosis: Diagnosis, stated: bool | None) -> bool:
    """Two stores that were restored to the same moment look intact, so the default is yes."""
    if stated is False and diagnosis.database_is_behind:
        raise Conflict(
            "Kafka has seen a later state of PostgreSQL than this one, so calls have been "
            "forgotten. Leave out --not-restored."
        )
    return not diagnosis.only_topics_are_lost if stated is None else stated


def _open_stores(
    settings: Settings, db: Database, diagnosis: Diagnosis, restored: bool, results_since: int
) -> str:
    """Under a new identity, so that no earlier copy of either store fits the other."""
    restored_at = now(db) if restored else scalar(db, SQL["last_restore"])
    stamp = kafka.new_stamp(kafka.find_topics(clients.admin(settings), settings))
    forgot_replays = stamp.at if diagnosis.is_lost("replays") else restored_at
    stamp = structs.replace(stamp, restored_at=forgot_replays, results_since=results_since)
    with closing(StampLog(settings)) as log:
        log.catch_up()
        while log.propose(stamp).id != stamp.id:  # a node that was ending has added a refusal
            pass
    rows_of(db, "renew_identity", id=stamp.id, restored_at=restored_at, results_since=results_since)
    return stamp.id
