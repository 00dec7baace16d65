"""Keeps every process away from the stores during a recovery, and fences the frozen ones."""

import threading
import time
from contextlib import closing

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from keylane.errors import Conflict
from keylane.identity.database import store_refusal
from keylane.recovery.diagnosis import BEGUN, Diagnosis
from keylane.router.positions import ReadingJob
from keylane.settings import Settings
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.fencing import take_over
from keylane.streams.stamps import StampLog

_GROUPS = {"router": "events", "scheduler": "commands", "aggregator": "health"}
_HAS_MEMBERS = (
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.REBALANCE_IN_PROGRESS,
)
_GRACE_SECONDS = 15  # seconds beyond a lease, in which a killed process is still taken for alive


def require_stopped(settings: Settings, db: Database) -> None:
    deadline = time.monotonic() + settings.lease_seconds + _GRACE_SECONDS
    while role := _running_role(settings, db):
        if time.monotonic() > deadline:
            raise Conflict(
                f"A Keylane process is still running, as {role}. Stop every process of the "
                f"environment '{settings.environment}', then run `keylane recover` again."
            )
        time.sleep(0.5)


def _running_role(settings: Settings, db: Database) -> str | None:
    # The lock stays with this connection, so nothing is trimmed or swept meanwhile.
    if not scalar(db, SQL["try_housekeeping_lock"]) or scalar(db, SQL["any_lease"]):
        return "worker or api"
    busy = (group for group, topic in _GROUPS.items() if _has_members(settings, group, topic))
    return next(busy, None)


def _has_members(settings: Settings, group: str, topic: str) -> bool:
    """Only an empty group takes offsets from an outsider. `fencing` says why no admin asks."""
    name = settings.topic(group)
    with closing(clients.consumer(settings, name, isolation_level="read_uncommitted")) as outsider:
        asked = TopicPartition(settings.topic(topic), 0)
        [stored] = outsider.committed([asked], timeout=clients.TIMEOUT)
        same = TopicPartition(asked.topic, 0, max(stored.offset, 0), stored.metadata or "")
        try:
            outsider.commit(offsets=[same], asynchronous=False)
        except KafkaException as failure:
            if failure.args[0].code() not in _HAS_MEMBERS:
                raise
            return True
    return False


def close_stores(settings: Settings, db: Database, diagnosis: Diagnosis) -> None:
    """Make every role refuse until the recovery ends, and keep the diagnosis for a retry."""
    with closing(StampLog(settings)) as log:
        log.catch_up()
        if not log.stamp:
            log.propose(diagnosis.stamp.refused(BEGUN, diagnosis.lost))
        log.refuse(BEGUN, diagnosis.lost)
    if diagnosis.finding:
        store_refusal(db, diagnosis.stamp.id, diagnosis.finding)
    if diagnosis.identity:
        store_refusal(db, diagnosis.identity.id, BEGUN)


def fence_stages(settings: Settings, admin: AdminClient, jobs: list[ReadingJob]) -> None:
    """A process that is only frozen must not commit what it was working on."""
    inputs = {job.role: list(job.topics(admin)) for job in jobs}
    inputs |= {group: [settings.topic(_GROUPS[group])] for group in ("scheduler", "aggregator")}
    for group, names in inputs.items():
        partitions = [each for name in names for each in clients.partitions_of(admin, name)]
        take_over(settings, f"{settings.topic(group)}.recovery", partitions, threading.Event())
