"""Checks a node's stores before its roles start, and then every two seconds."""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from confluent_kafka import KafkaException

from keylane.errors import Mismatch, Unreachable
from keylane.identity import kafka
from keylane.identity.kafka import TopicInfo
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.stamps import StampLog

if TYPE_CHECKING:
    from keylane.identity.database import SchemaCheck

CHECK_SECONDS = 2
RETRY_SECONDS = 0.25  # after PostgreSQL restarts, workers wait for the next check
# A broker that has just started may give an old answer, so a finding must hold for this long.
CONFIRM_SECONDS = 2


class IdentityGuard:
    """A `Service`. A mismatch ends the node."""

    name = "identity"
    ready = True  # runs go on while a store is away, and the roles that need it say so

    def __init__(self, settings: Settings, schema: "SchemaCheck | None") -> None:
        self._settings = settings
        self._schema = schema
        self._id: str | None = None  # the identity under which the node's roles began
        self._log: StampLog | None = None
        self._passed_at = 0.0  # when the last check that found nothing began

    def verify(self) -> None:
        """Return if the stores belong together. Those without an identity are given one."""
        deadline = None
        while self._check(final=deadline is not None and time.monotonic() > deadline):
            deadline = deadline or time.monotonic() + CONFIRM_SECONDS
            self._close_log()
            time.sleep(RETRY_SECONDS)

    def run(self, stop: threading.Event) -> None:
        pause: float = CHECK_SECONDS
        try:
            while not stop.wait(pause):
                try:
                    began = time.monotonic()
                    self.verify()
                    self._passed_at = began
                    pause = CHECK_SECONDS
                except Unreachable as outage:
                    event = "The stores cannot be compared now"
                    clients.problems.report(self.name, event, cause=str(outage))
                    pause = RETRY_SECONDS
            if self._schema and pause == CHECK_SECONDS:
                with suppress(Unreachable):
                    self._check(final=False)  # a last beat, after the worker's last commit
        finally:
            self.close()

    def await_check(self, stop: threading.Event) -> None:
        """Wait for a check after a service has failed: a lost store may be the real cause."""
        asked = time.monotonic()
        deadline = asked + 2 * (CHECK_SECONDS + CONFIRM_SECONDS)
        while self._passed_at < asked and time.monotonic() < deadline and not stop.wait(0.05):
            pass

    def close(self) -> None:
        self._close_log()
        if self._schema:
            self._schema.close()

    def _close_log(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()

    def _check(self, *, final: bool) -> bool:
        """Whether there is a mismatch. If `final`, it is stored and raised instead."""
        log = self._log = self._log or StampLog(self._settings)
        try:
            log.admin.poll(0)
            found = kafka.find_topics(log.admin, self._settings)
            reason = self._check_topics(log, found, final)
            if not reason and self._schema and log.stamp:
                reason = self._schema.check(log, log.stamp, found["dispatch"], final)
        except KafkaException as failure:
            self._close_log()
            raise clients.unreachable(self._settings, failure.args[0].str()) from None
        if reason and final:
            raise Mismatch(reason)
        return bool(reason)

    def _check_topics(self, log: StampLog, found: dict[str, TopicInfo], final: bool) -> str | None:
        settings = self._settings
        if missing := kafka.lost_topics(None, found):
            return topics.describe_lost(settings, missing)
        log.catch_up()
        if not (log.stamp or self._id):
            log.propose(kafka.first_stamp(log.admin, settings, found))
        stamp = log.stamp
        if stamp is None or self._id not in (None, stamp.id):
            return "Kafka's topics were replaced or recovered while this process ran."
        if stamp.refusal:
            raise Mismatch(stamp.refusal)
        if lost := kafka.lost_topics(stamp, found):
            reason = topics.describe_lost(settings, lost)
            if final:
                log.refuse(reason, lost)
            return reason
        if (amended := kafka.amended(stamp, found)) != stamp:
            log.propose(amended)
        self._id = stamp.id
        return None
