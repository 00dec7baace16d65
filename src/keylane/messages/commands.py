"""The records on the internal `commands` topic, keyed by lane. Times are microseconds."""

from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from keylane.clock import to_datetime
from keylane.messages.results import Source
from keylane.messages.traces import Span, Trace

# The lane modes. `lanes/rules.py` says what each does, and fails mypy until it handles them all.
OnConflict = Literal["queue", "drop", "coalesce", "collect"]
DecidedOutcome = Literal["approved", "rejected", "expired"]
# A key is compared in full, through its lane's digest. Only this much of it is kept to be shown.
SHOWN_LENGTH = 200
MAX_RESULT_KEY = 10_000  # characters. Every record of the run has to have room for them
_CUT = "…"


def shown_key(key: str) -> str:
    return key if len(key) <= SHOWN_LENGTH else key[: SHOWN_LENGTH - 1] + _CUT


def whole_key(key: str | None) -> str | None:
    """What a result needs besides `shown_key`."""
    return key if key and SHOWN_LENGTH <= len(key) <= MAX_RESULT_KEY else None


class Parent(Struct, frozen=True, gc=False):
    """The run that asked for a child."""

    run_id: str
    agent: str
    root: str  # the first of its ancestors
    depth: int  # of the child. 1 if the parent is the root
    link: str  # the same whenever the parent, or its retry, asks for this child again


class Decided(Struct, frozen=True, omit_defaults=True, gc=False):
    """The approval whose decision has started a run."""

    token: str
    run_id: str  # that asked for it
    outcome: DecidedOutcome
    reason: str | None = None

    def context(self) -> dict[str, str]:
        return {
            "approval_of": self.run_id,
            "approval_token": self.token,
            "approval_outcome": self.outcome,
        }


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Everything about a run's event but the payload."""

    run_id: str
    agent: str
    lane: str  # a digest of the agent and the key
    at: int  # when it was routed
    key: str | None = None  # for display, cut short if it is very long
    source: Source | None = None
    source_key: bytes | None = None
    connector_id: str | None = None
    retry_of: str | None = None  # the run whose ledger this one inherits
    parent: Parent | None = None
    original: str | None = None  # the name that its agent first had, if that is another
    restored_at: int | None = None  # a restore then may have forgotten an earlier run of it
    whole_key: str | None = None  # for its result, where `key` may have been cut
    trace: Trace | None = None
    rewind: str | None = None  # the id of the rewind that brought it
    key_schema: bytes | None = None  # the header that names the schema of `source_key`
    written_at: int | None = None  # with a rewind: its record's timestamp, in milliseconds
    # If set, text such as "42.00" in the payload is a format's decimal, except at these paths.
    decimals_but: tuple[str, ...] | None = None
    tenant: str | None = None  # as `lanes.keys.tenant_name` gives it
    priority: float = 0
    sent_by: str | None = None  # the name of a send token
    # Of a collected run's retry: each event's `run_id`, `at` and `decimals_but`.
    collected: tuple[tuple[str, int, tuple[str, ...] | None], ...] | None = None
    decided: Decided | None = None

    def result_key(self) -> str | None:
        """The whole key or none, since a part could be taken for another."""
        key = self.key
        return self.whole_key if key and len(key) == SHOWN_LENGTH and key[-1] == _CUT else key

    def has_decimal_at(self, path: str) -> bool:
        return self.decimals_but is not None and path not in self.decimals_but

    def context(self) -> dict[str, Any]:
        """The runtime's own fields of a run's context."""
        context: dict[str, Any] = {
            "run_id": self.run_id,
            "agent_name": self.agent,
            "connector_id": self.connector_id,
            "timestamp": to_datetime(self.at).isoformat(),
        }
        if self.parent:
            context["parent_run_id"] = self.parent.run_id
        if self.retry_of:
            context["retry_of"] = self.retry_of
        if self.sent_by:
            context["sent_by"] = self.sent_by
        if self.decided:
            context |= self.decided.context()
        if self.tenant is not None:
            context["tenant"] = self.tenant
        return context

    def context_with(self, added: dict[str, Any]) -> dict[str, Any]:
        """With what its code has set. That may have a `tenant` of its own, which stands."""
        context = added | self.context()
        if "tenant" in added:
            context["tenant"] = added["tenant"]
        return context


class Burst(Struct, frozen=True, kw_only=True, gc=False):
    """How a lane answers several events at once. Times are seconds."""

    debounce: float = 0
    max_wait: float = 0
    restart: bool = False
    max_events: int = 100  # of one run, under `collect`
    max_bytes: int = 0  # of those events' payloads together


class Submit(Struct, frozen=True, kw_only=True, tag="submit", gc=False):
    """Asks for a run. It carries the rule, so the scheduler needs no project."""

    v: Literal[1, 2, 3] = 1  # higher if a scheduler that ignored a field would do the wrong thing
    event: Event
    payload: Raw  # a JSON object
    on_conflict: OnConflict = "queue"
    event_id: str | None = None  # a digest
    dedupe_for: float = 86400
    announced: bool = False  # the sender was told the run id, so must be told of a duplicate
    burst: Burst | UnsetType = UNSET


class Finish(Struct, frozen=True, kw_only=True, tag="finish", gc=False):
    """Says that a run has ended. It may arrive twice, and before that of an earlier run."""

    v: Literal[1] = 1
    lane: str
    seq: int
    run_id: str
    result: Raw  # a Result
    source_key: bytes | None = None
    trace: Trace | None = None
    spans: tuple[Span, ...] = ()  # of the steps that an operator's cancel cut short
    key_schema: bytes | None = None
    types: str | None = None  # of its output
    restarted: bool | UnsetType = UNSET  # true if an `Interrupt` ended it


class Tick(Struct, frozen=True, kw_only=True, tag="tick", gc=False):
    """Says that a lane's timer was due. The scheduler writes it, behind the events that wait."""

    v: Literal[2] = 2
    lane: str
    at: int


class Signal(Struct, frozen=True, kw_only=True, tag="signal", gc=False):
    """For whichever run holds its lane's key. The scheduler passes it on to `dispatch`."""

    v: Literal[2] = 2
    event: Event  # its `run_id` is the signal's id
    name: str
    value: Raw
    keep_for: float
    by: str
    timestamp: int | None = None  # its record's, in milliseconds
    event_id: str | None = None  # this and the next two are as in a `Submit`
    dedupe_for: float = 86400
    announced: bool = False


class Expire(Struct, frozen=True, kw_only=True, tag="expire", gc=False):
    """Asks for the dead letter of a signal that nobody took. It may arrive twice."""

    v: Literal[2] = 2
    signal: Signal
    at: int
    in_doubt: bool = False  # a run that a restore forgot may have taken it


Command = Submit | Finish | Tick | Signal | Expire
