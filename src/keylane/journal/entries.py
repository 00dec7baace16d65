"""The journal's format. A run's journal is its admission, then checkpoints and notes.

Times are microseconds. Everything else about a run is worked out from these: see `record`.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Raw, Struct

from keylane.journal.collected import Sent
from keylane.journal.state.patches import Edit, Patch
from keylane.journal.state.rows import Held
from keylane.messages.dispatch import Admit, Append, Dismiss
from keylane.messages.receipts import EffectState
from keylane.messages.results import Ending, TokenUsage
from keylane.project.tools import Safety

NULL = Raw(b"null")
RUN_ID = r"\A[0-9A-Za-z][0-9A-Za-z_-]{0,127}\Z"
SHA256 = r"\A[0-9a-f]{64}\Z"
_MARK = "$artifact"
EMIT = "emit"  # the kind of step that writes a record to a topic
AGENT, START = CHILDREN = "agent", "start"  # and those that ask for a child: awaited, and not

# Where a tool call stands. `engine.tool_call` has the moves between these.
Phase = Literal[
    "new",
    "attempted",  # stored before the call
    "returned",  # its `verify` has not answered yet
    "again",  # may be attempted again
    "verified",
    "refused",  # TransientError
    "denied",  # PermanentError
    "raised",  # any other exception, or a failed `verify`
    "cut_off",  # by a crash, a lost lease or a timeout
]
WaitKind = Literal["approval", "signal", "effect", "sleep", "backoff", "settle", "child"]
# These have a row in `waits`, where someone decides them. The other kinds are timers.
DECIDED_OUTSIDE: tuple[WaitKind, ...] = ("approval", "signal", "effect")
Failure = Literal["failed", "rejected", "expired", "stopped", "aborted", "abandoned"]


class Artifact(Struct, frozen=True, kw_only=True, rename={"v": _MARK}):
    """A reference to stored bytes. In JSON, its `$artifact` field holds the format's version."""

    v: Literal[1] = 1
    run_id: Annotated[str, msgspec.Meta(pattern=RUN_ID)]
    sha256: Annotated[str, msgspec.Meta(pattern=SHA256)]
    size: Annotated[int, msgspec.Meta(ge=0)]
    name: str | None = None  # the file's name, to show; never part of a path

    @classmethod
    def parse(cls, value: Any) -> "Artifact | None":
        """The reference that a decoded JSON value is, if it is one."""
        if not isinstance(value, dict) or _MARK not in value:
            return None
        try:
            return msgspec.convert(value, cls)
        except msgspec.ValidationError:
            return None


class Stored(Struct, frozen=True, omit_defaults=True, gc=False):
    """A value: its JSON, or the artifact that holds that JSON, or a file that a tool returned.

    Where JSON would change the value, `exact` has it whole. That is for code, and is never shown.
    """

    json: Raw = NULL
    artifact: Artifact | None = None
    file: Artifact | None = None
    exact: "Stored | None" = None
    secrets: tuple[str, ...] = ()  # the texts of its secret types, to mask wherever they turn up
    types: str | None = None  # as in `value_types`, if a connector writes the output with a schema
    signal: str | None = None  # the id of the key's signal whose value it is
    unpublished: bool = False  # a stop's response, which no outbound connector is to write
    state: Patch | None = None  # with a call's context: its change of the state, never shown


NOTHING = Stored()


class Decision(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How a wait was settled. It is stored in the wait's row, then in the journal."""

    v: Literal[1, 2]  # 2 for a key's signal: the run must say when it has taken that
    outcome: Literal[
        "approved",
        "rejected",
        "signalled",
        "happened",
        "not_happened",
        "returned",  # the cut-off call's own late result
        "expired",
        "withdrawn",  # the run no longer waits for it
    ]
    by: str | None = None
    at: int | None = None
    reason: str | None = None
    value: Stored = NOTHING
    context: Stored | None = None  # the fields that the call had set, if those are known


ACCEPTED = ("approved", "rejected", "signalled")  # the outcomes of an approval or a signal in time
EXPIRED = Decision(v=1, outcome="expired")
CHILD_ENDED = Decision(v=1, outcome="returned")
WITHDRAWN = Decision(v=1, outcome="withdrawn")


class _Entry(Struct, frozen=True, omit_defaults=True, tag_field="type", gc=False):
    at: int


class Started(_Entry, frozen=True, tag="started"):
    """A worker took the run up, for the first time or again."""

    deployment: str
    seed: str | None = None  # of its ids, tokens and digests; set once per plan
    migrated: bool = False  # its stored steps were made by other code
    collects: bool = False  # it was admitted under another rule, but its code expects `_events`


class Asked(_Entry, frozen=True, tag="asked"):
    """The run's code asked for a step. A replay must ask for the same."""

    step: int
    kind: str
    name: str
    digest: str | None = None  # of the request
    operation_id: str | None = None
    owner: str | None = None  # the object whose method is called: see `Request`
    defaults: tuple[str, ...] = ()  # the fields of models in the request that had their default
    call: str | None = None  # the id of the model's tool call that it helps to answer
    within: tuple[str, ...] = ()  # in a traced run: its members, each as its place and name


class Advanced(_Entry, frozen=True, tag="advanced"):
    """A call moved on. With `state`, its effect did."""

    step: int
    phase: Phase
    state: EffectState | None = None
    safety: Safety | None = None  # what the tool declared, stored with each attempt
    settle: float | None = None
    request: Stored | None = None
    result: Stored | None = None
    evidence: str | None = None
    error: str | None = None
    not_before: int | None = None  # the earliest time for the next move
    counts: bool = False  # whether this used up one of the attempts
    refuted: bool = False  # the call returned, but `verify` did not find its effect
    failure: Failure | None = None  # it took effect, yet stopped the run or failed its step
    context: Stored | None = None  # what the call set, in case the step's outcome is not stored
    cleared_at: int | None = None  # when an operator or `reconcile` found that it had not happened
    undoes: tuple[str, ...] = ()  # the tools whose effects it takes back, with each attempt
    lost: tuple[str, ...] = ()  # the fields of the context that it may have set, and nobody knows
    anew: bool = False  # this doubt follows an answer to an earlier one about the same attempt


class Opened(_Entry, frozen=True, tag="opened"):
    step: int
    token: str
    kind: WaitKind
    owner: str | None
    deadline: int | None
    wording: str | None = None  # a digest of an approval's message, or of its call's defaults
    question: bool = False  # it asks whether a reused effect stands, and not whether it happened
    # The rate limit that it waits for, in words. Such a wait is stored as a `backoff`, which every
    # release can read. It ends when its turn comes, which should be long before its deadline.
    limit: str | None = None
    child: str | None = None  # the run that it waits for, whose agent is the `owner`
    outlives: bool = False  # an approval that no step waits for, and that stays open after its run

    @property
    def shown_kind(self) -> str:
        return "rate_limit" if self.limit else self.kind


class Closed(_Entry, frozen=True, tag="closed"):
    token: str
    decision: Decision


class Finished(_Entry, frozen=True, tag="finished"):
    """A step's outcome. A replay hands these back in the order in which they were stored."""

    step: int
    result: Stored = NOTHING
    failure: Failure | None = None
    error: str | None = None
    context: Stored | None = None  # the fields that the step set in the run's context
    mark: str | None = None  # its progress digest
    usage: TokenUsage | None = None


class Suspended(_Entry, frozen=True, tag="suspended"):
    until: int | None
    counted_until: int | None = None  # a backoff counts toward the timeout
    bare: bool = False  # its code would take no step if it were cancelled now
    rests: bool = False  # its worker has kept its code, so nobody knows yet whether it is bare


class TimedOut(_Entry, frozen=True, tag="timed_out"):
    """From here on the run only settles the calls that it has made."""

    seconds: float


class Cancelling(_Entry, frozen=True, tag="cancelling"):
    """How far a workflow's cancel has come. `engine.cancelling` has the stages."""

    stage: Literal["deferred", "stopping", "raised"]
    deadline: int | None = None
    handed: tuple[int, ...] = ()  # steps that ended while it stopped, and come before the cancel
    unseen: tuple[int, ...] = ()  # writes that ended then, of which its handlers know nothing


class Reordered(_Entry, frozen=True, tag="reordered"):
    """A decision was accepted just as an outcome made the code drop its wait. It goes first."""

    step: int
    before: int  # the place of that outcome
    keep: int  # how many steps had been asked for until then. The others had not begun


class Converted(_Entry, frozen=True, tag="converted"):
    """A payload as its workflow's annotation has it. A model's defaults may differ each time."""

    digest: str
    value: Stored


class Reviewed(_Entry, frozen=True, tag="reviewed"):
    """What has become of inherited effects, by operation id. `ledger` has the rules."""

    stand: tuple[str, ...] = ()
    undone: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()
    disputed: tuple[str, ...] = ()


class StateRead(_Entry, frozen=True, tag="state_read"):
    """Its key's state, once, before its code runs."""

    value: Held


class StateKept(_Entry, frozen=True, tag="state_kept"):
    """What its event has changed in the state that it saw. It is in the commit of the run's end."""

    value: tuple[Edit, ...]


class Delivered(_Entry, frozen=True, tag="delivered"):
    """The deliverable check's answer."""

    check: str
    passed: bool
    evidence: str | None = None
    confidence: float | None = None
    answered: bool = True  # false if it could not be made, which proves nothing


class Ended(_Entry, frozen=True, tag="ended"):
    status: Ending
    output: Stored = NOTHING
    error: str | None = None
    wraps: bool = False  # its error was raised for the last step failure, in other words
    restarted_by: str | None = None  # the run that it made way for


class StepState(Struct, omit_defaults=True):
    """All that is known of one step."""

    asked: Asked
    finished: Finished | None = None
    wait: str | None = None  # the token of its latest wait
    phase: Phase = "new"
    effect: EffectState = "none"
    attempts: int = 0
    failures: int = 0
    safety: Safety | None = None
    settle: float | None = None
    request: Stored | None = None
    result: Stored = NOTHING
    evidence: str | None = None
    error: str | None = None
    not_before: int | None = None
    context: Stored | None = None
    refuted: bool = False
    failure: Failure | None = None
    origin: str | None = None  # the earlier run that made the call, if this one inherited it
    cleared_at: int | None = None
    attempted_at: int | None = None  # of the attempt that may have taken effect
    undoes: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    doubts: int = 0  # about its latest attempt, that were answered
    # undone: it was taken back. stale: it may have taken back another, so it is not reused.
    # disputed: a failed check speaks against it.
    standing: Literal["undone", "stale", "disputed"] | None = None
    confirmed_at: int | None = None  # when an operator said that it stands
    failed_at: int | None = None  # when it first failed, in the runs that it is inherited from
    cleanup: bool = False  # it came after the failure that ended its run
    bypassing: bool = False  # a run first made it without having come back to an inherited effect
    inherited_attempts: int = 0  # of its `attempts`

    @property
    def made_at(self) -> int:
        return self.attempted_at or self.asked.at

    @property
    def attempt_token(self) -> str:
        """Names the latest attempt, so that a late result can settle only its own doubt."""
        return f"{self.asked.operation_id}.{self.attempts}"

    @property
    def effect_token(self) -> str:
        """Names the present doubt. A failed `verify` has its own, which no late result ends."""
        token = f"{self.attempt_token}.verify" if self.refuted else self.attempt_token
        return f"{token}.{self.doubts}" if self.doubts else token


class Interruption(Struct, frozen=True, gc=False):
    """The latest request to make way for a newer event."""

    by: str  # that event's run
    at: int


class Interrupted(Struct, frozen=True):
    """What a run did before a restart ended it."""

    run_id: str
    events: list[Sent]  # its own
    steps: list[StepState]  # none if it made no call
    redone: bool  # its events are part of the payload of the run that holds this


class Carried(Struct, frozen=True, tag="carried"):
    """The chain of runs whose place this one takes, oldest first. It precedes the run's start."""

    v: Literal[1]
    runs: list[Interrupted]


class Inherited(_Entry, frozen=True, tag="inherited"):
    """The ledger of the run that this one retries."""

    calls: list[StepState]
    interrupted: tuple[Interrupted, ...] = ()  # the runs whose place that one had taken


class Rewritten(_Entry, frozen=True, tag="rewritten"):
    """A migration or a replan replaced the steps. Calls that it left out stay in the ledger."""

    steps: list[StepState]
    left_out: list[StepState]


Entry = (
    Started
    | Asked
    | Advanced
    | Opened
    | Closed
    | Finished
    | Suspended
    | TimedOut
    | Delivered
    | Ended
    | Inherited
    | Rewritten
    | Cancelling
    | Reordered
    | Converted
    | Reviewed
    | StateRead
    | StateKept
)
# A checkpoint that has one of these is of version 2.
SINCE_VERSION_2 = frozenset((Cancelling, Reordered, Converted, Reviewed, StateRead, StateKept))


class LogLine(Struct, frozen=True, omit_defaults=True, gc=False):
    at: int
    level: str
    logger: str
    text: str
    step: int | None = None
    after: int | None = None  # of a workflow's own line: how many outcomes it had been handed


class Traceback(Struct, frozen=True, omit_defaults=True, gc=False):
    at: int
    source: str  # a step's name, or the workflow, the check or the migration
    text: str
    step: int | None = None


class Checkpoint(Struct, frozen=True, omit_defaults=True, tag="checkpoint", gc=False):
    """The entries that one commit stored."""

    v: Literal[1, 2]
    version: int  # counts the run's checkpoints
    worker: int | None  # the lease owner; none for an operator's action
    spent: int  # of the run's timeout
    advancing: bool  # it has made progress since its last wait
    entries: list[Entry]
    log: tuple[LogLine, ...] = ()
    tracebacks: tuple[Traceback, ...] = ()
    missed: bool = False  # its code has asked for a field of the context that was lost


class Note(Struct, frozen=True, tag="note"):
    """Something that was done to the run from outside."""

    v: Literal[1]
    at: int
    action: str
    detail: dict[str, Any]


Row = Admit | Append | Dismiss | Checkpoint | Note | Carried

_rows: msgspec.json.Decoder[Row] = msgspec.json.Decoder(Row)


def decode_journal(bodies: Iterable[str]) -> list[Row]:
    return [_rows.decode(body) for body in bodies]
