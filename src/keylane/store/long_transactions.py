"""Watches for a transaction that keeps PostgreSQL from removing dead rows."""

import math

import structlog
from psycopg.rows import dict_row

from keylane import metrics
from keylane.store.database import Database
from keylane.store.sql import SQL

LONG_SECONDS = 60
REMINDER_SECONDS = 600

log = structlog.get_logger()


class LongTransactions:
    """PostgreSQL hides when another role's transaction began, so that is timed from first sight."""

    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self._warned_at = -math.inf

    def check(self, db: Database, now: float) -> float:
        """Returns the age of the oldest, in seconds. `now` is by any steady clock."""
        found = db.cursor(row_factory=dict_row).execute(SQL["open_transactions"]).fetchall()
        holders = {row.pop("id"): row for row in found}
        self._began = {
            id: min(self._began.get(id, now), now - row.pop("seconds"))
            for id, row in holders.items()
        }
        oldest = min(self._began, key=self._began.__getitem__, default="")
        age = now - self._began.get(oldest, now)
        metrics.OLDEST_TRANSACTION.set(age)
        if age >= LONG_SECONDS and now >= self._warned_at + REMINDER_SECONDS:
            self._warned_at = now
            holder = {name: value for name, value in holders[oldest].items() if value}
            event = "a long transaction keeps PostgreSQL from removing dead rows"
            log.warning(event, seconds=round(age), **holder)
        elif age < LONG_SECONDS and self._warned_at > -math.inf:
            self._warned_at = -math.inf
            log.info("the long transaction has ended")
        return age
