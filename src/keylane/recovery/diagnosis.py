"""What each store knows of the environment, and which of them has lost something."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from keylane.clock import SECOND
from keylane.errors import UsageError
from keylane.identity import kafka
from keylane.identity.database import Identity, examine, read_identity, stored_refusal
from keylane.operations.queries import moment, rows_of
from keylane.settings import Settings
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL
from keylane.streams import clients, topics
from keylane.streams.stamps import Beat, Stamp, StampLog

BEGUN = "A recovery was begun, and has not been finished."
# Allowed between two machines' clocks, and between a record's time and its arrival.
SLACK = 3600 * SECOND
_COUNTED = ("results", "health")

Facts = dict[str, Any]


@dataclass(frozen=True)
class Diagnosis:
    stamp: Stamp  # the current one, or the one that these topics would be given
    beat: Beat | None
    identity: Identity | None
    lost: dict[str, str]  # what became of each lost topic, by short name
    finding: str | None  # about PostgreSQL
    facts: Facts

    @property
    def paired(self) -> bool:
        """Whether the stores have been used together. Those of 0.1.0 are taken to have been."""
        return self.identity is None or self.identity.id == self.stamp.id

    @property
    def topics_are_new(self) -> bool:
        """Whether the topics are new ones, which know nothing of PostgreSQL's runs."""
        return self.stamp.born_empty and (
            not self.paired or (not self.identity and not self.beat and self.finding is not None)
        )

    def is_lost(self, *names: str) -> bool:
        return self.topics_are_new or any(name in self.lost for name in names)

    @property
    def database_is_behind(self) -> bool:
        """Whether Kafka proves that PostgreSQL has lost commits."""
        reached = self.identity.beat if self.identity else 0
        return self.paired and self.beat is not None and self.beat.number > reached

    @property
    def only_topics_are_lost(self) -> bool:
        return bool(self.lost) and not self.finding and not self.topics_are_new

    @property
    def kafka_complete_until(self) -> int:
        """The scheduler and the routers know of every run that was made before this time."""
        if self.is_lost("lanes", "positions", "commands", "dispatch") or not self.paired:
            return 0
        return self.beat.at - SLACK if self.beat else 0


def diagnose(settings: Settings, db: Database) -> Diagnosis:
    """It changes nothing, and takes any schema and any set of topics, or none."""
    with closing(StampLog(settings)) as log:
        has_identities = scalar(db, SQL["has_table"], {"name": "environment"})
        identity = read_identity(db) if has_identities else None
        found = kafka.find_topics(log.admin, settings)
        if "replays" in found:
            log.catch_up()
        if not (found or scalar(db, SQL["has_table"], {"name": "migrations"})):
            raise UsageError(
                f"Neither store has the environment '{settings.environment}', so there is nothing "
                "to recover. Check KEYLANE_ENVIRONMENT and the addresses."
            )
        stamp = log.stamp or kafka.first_stamp(log.admin, settings, found)
        lost = kafka.lost_topics(stamp, found)
        finding = stored_refusal(db, stamp.id) if has_identities else None
        if has_identities and finding in (None, BEGUN):
            dispatch = None if "dispatch" in lost else found["dispatch"]
            examined = examine(db, settings, log, stamp, dispatch, identity)
            finding = examined.reason if examined else None
        facts = {
            "findings": _findings(settings, stamp, lost, finding),
            "kafka_identity": log.stamp and log.stamp.id,
            "kafka_last_activity": moment(log.beat.at if log.beat else None),
            **{f"kafka_{name}_offsets": _size(log, found.get(name)) for name in _COUNTED},
            "database_identity": identity and identity.id,
            **_database_facts(db),
        }
        return Diagnosis(stamp, log.beat, identity, lost, finding, facts)


def _findings(
    settings: Settings, stamp: Stamp, lost: dict[str, str], finding: str | None
) -> list[Facts]:
    reasons = stamp.refusal, topics.describe_lost(settings, lost), finding
    return [{"finding": reason} for reason in dict.fromkeys(reasons) if reason]


def _size(log: StampLog, topic: kafka.TopicInfo | None) -> int | None:
    if topic is None:
        return None
    first = clients.first_offsets(log.admin, topic.partitions)
    return sum(clients.end_offsets(log.admin, topic.partitions).values()) - sum(first.values())


def _database_facts(db: Database) -> Facts:
    if not scalar(db, SQL["has_table"], {"name": "ended"}):
        return {"database_last_activity": None, "database_open_runs": 0, "database_ended_runs": 0}
    [row] = rows_of(db, "count_runs")
    return {
        "database_last_activity": moment(row.latest),
        "database_open_runs": row.open,
        "database_ended_runs": row.ended,
    }
