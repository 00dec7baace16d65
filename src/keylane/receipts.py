"""A client with which any Python program reports on its runs.

with Receipts() as receipts:
    run = receipts.run("invoices", "2026-01-15")
    run.running(expects=["report"])
    run.progress("rows", 500)
    run.deliverable("report", passed=True)
    run.completed()
"""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message

from keylane import clock
from keylane.errors import Unreachable, UsageError
from keylane.messages.reading import BadReceipt, read_receipt
from keylane.messages.receipts import (
    Acknowledged,
    Deliverable,
    Effect,
    Heartbeat,
    Progress,
    Receipt,
    Status,
    Wait,
    receipt_key,
)
from keylane.messages.verdicts import EffectState, Method, Remedy, VerdictName
from keylane.scrubbing import scrub
from keylane.settings import Settings, load_settings
from keylane.streams import clients

FLUSH_SECONDS = 10.0

# Closed, and still sending. A receipt keeps its client alive until someone hears that it is stored.
_draining: set["Receipts"] = set()
os.register_at_fork(after_in_child=_draining.clear)


class Receipts:
    """Writes receipts to the `health` topic in the background. Threads may share one."""

    def __init__(self, settings: Settings | None = None) -> None:
        for earlier in _draining.copy():
            earlier._free_if_drained()
        self._settings = settings or load_settings()
        self._topic = self._settings.topic("health")
        # Receipts wait out an outage: a lost one would make a verdict wrong.
        self._producer = clients.producer(self._settings, patient=True, message_timeout_ms=0)
        self._lock = threading.Lock()
        self._last_time = 0
        self._refusal: KafkaError | None = None
        atexit.register(self._flush_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, workflow_id: str, run_id: str) -> "Reporter":
        return Reporter(self, workflow_id, run_id)

    def send(self, receipt: Receipt) -> None:
        """Queue a receipt. One that would become a dead letter is refused here."""
        try:
            data = msgspec.json.encode(receipt)
            read_receipt(data)
        except (BadReceipt, TypeError, UnicodeError) as error:
            raise UsageError(f"Cannot send this receipt: {error}") from None
        key = receipt_key(receipt.workflow_id, receipt.run_id)
        self._producer.poll(0)
        try:
            self._producer.produce(self._topic, data, key, on_delivery=self._delivered)
        except BufferError:
            raise self._unreachable("too many receipts are waiting") from None

    def flush(self, timeout: float = FLUSH_SECONDS) -> None:
        """Wait until Kafka has stored every receipt so far, or raise `Unreachable`."""
        waiting = self._producer.flush(timeout)
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise self._unreachable(refusal.str())
        if waiting:
            raise self._unreachable(f"{waiting} not stored after {timeout:g} s")

    def close(self, timeout: float = FLUSH_SECONDS) -> None:
        atexit.unregister(self._flush_at_exit)
        _draining.add(self)
        self.flush(timeout)
        _draining.discard(self)

    def now(self) -> datetime:
        """Strictly increasing, so that of two receipts the one sent later stands."""
        with self._lock:
            self._last_time = max(clock.now(), self._last_time + 1)
            return clock.to_datetime(self._last_time)

    def _free_if_drained(self) -> None:
        with suppress(KafkaException):  # a fatal error of this client is none of the next one's
            if not self._producer.flush(0):
                _draining.discard(self)

    def _flush_at_exit(self) -> None:
        try:
            self.flush()
        except Unreachable as error:
            print(f"keylane: {error}", file=sys.stderr)

    def _delivered(self, error: KafkaError | None, _: Message) -> None:
        self._refusal = self._refusal or error

    def _unreachable(self, cause: str) -> Unreachable:
        if trouble := clients.login_trouble(self._settings):
            return Unreachable(f"Cannot write receipts to {self._topic}: {cause}. {trouble}")
        return Unreachable(
            f"Cannot write receipts to {self._topic} at {self._settings.kafka_bootstrap_servers}: "
            f"{cause}. Check that Kafka is running, and that Keylane has run in this environment."
        )


class Reporter:
    """Reports on one run. Give it names, ids and digests: never payloads or secrets."""

    def __init__(self, receipts: Receipts, workflow_id: str, run_id: str) -> None:
        self._receipts = receipts
        self.workflow_id = workflow_id
        self.run_id = run_id

    def queued(self, behind: str | None = None) -> None:
        self._send(Status, status="queued", behind=behind)

    def running(
        self,
        *,
        expects: Sequence[str] | None = None,
        deadline: datetime | None = None,
        stuck_after: float | None = None,
        heartbeat_timeout: float | None = None,
        restarted: bool = False,
    ) -> None:
        """This counts as progress, so do not send it in a loop. `restarted` takes back an end."""
        self._send(
            Status,
            status="running",
            expects=expects,
            deadline=deadline,
            stuck_after=stuck_after,
            heartbeat_timeout=heartbeat_timeout,
            restarted_at=self._receipts.now() if restarted else None,
        )

    def completed(
        self,
        *,
        unanswered: Sequence[str] | None = None,
        resolved_by: str | None = None,
        proven: bool = False,
    ) -> None:
        """A false success is resolved by another run only if that one is `proven` by a check."""
        fields = {"unanswered": unanswered, "resolved_by": resolved_by, "proven": proven}
        self._send(Status, status="completed", **fields)

    def failed(self, *, resolved_by: str | None = None) -> None:
        """Send it again with `resolved_by`, once another run has succeeded in this one's place."""
        self._send(Status, status="failed", resolved_by=resolved_by)

    def cancelled(self, *, continued_in: str | None = None) -> None:
        """With `continued_in`, another run has taken over its work, and it is counted apart."""
        self._send(Status, status="cancelled", continued_in=continued_in)

    def heartbeat(self) -> None:
        self._send(Heartbeat)

    def progress(self, milestone: str, value: int | float | str) -> None:
        self._send(Progress, milestone=milestone, value=value)

    def wait(self, wait_id: str, *, owner: str, deadline: datetime, resume_token: str) -> None:
        """The token names the wait to its owner. It must not be a credential."""
        fields = {"owner": owner, "deadline": deadline, "resume_token": resume_token}
        self._send(Wait, wait_id=wait_id, state="open", **fields)

    def close_wait(self, wait_id: str) -> None:
        self._send(Wait, wait_id=wait_id, state="closed")

    def effect(
        self,
        operation_id: str,
        target: str,
        state: EffectState,
        evidence: str | None = None,
        *,
        remedy: Remedy | None = None,
    ) -> None:
        fields = {"state": state, "evidence": evidence, "remedy": remedy}
        self._send(Effect, operation_id=operation_id, target=target, **fields)

    def deliverable(
        self,
        check: str,
        *,
        passed: bool,
        method: Method = "deterministic",
        confidence: float | None = None,
        evidence: str | None = None,
    ) -> None:
        fields = {"method": method, "confidence": confidence, "evidence": evidence}
        self._send(Deliverable, check=check, passed=passed, **fields)

    def acknowledge(self, verdict: VerdictName, *, by: str) -> None:
        self._send(Acknowledged, verdict=verdict, by=by)

    def _send(self, kind: type[Receipt], **fields: Any) -> None:
        at = self._receipts.now()
        for name in ("evidence", "milestone", "value"):
            if isinstance(text := fields.get(name), str):
                fields[name] = scrub(text)
        self._receipts.send(
            kind(v=1, workflow_id=self.workflow_id, run_id=self.run_id, at=at, **fields)
        )
