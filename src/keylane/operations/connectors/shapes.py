"""What the commands and the API say of connectors."""

from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct

State = Literal["current", "behind", "rewinding", "waiting", "no_topic", "denied", "not_started"]
Outcome = Literal["run", "signal", "filtered", "dead_letter", "tombstone"]


class ConnectorWarning(Struct, frozen=True):
    connector: str
    kind: str  # key, event_id, condition or waiting
    path: str | None
    message: str


class PartitionPosition(Struct, frozen=True):
    """`position` is the offset of the next record to read."""

    partition: int
    position: int
    end: int


class AgentPosition(Struct, frozen=True, kw_only=True):
    """`lag` counts committed records. `lost` counts offsets that retention has removed unread."""

    agent_name: str
    state: State
    lag: int | None = None
    lag_exact: bool = True
    lost: int = 0
    partitions: list[PartitionPosition] = []


class ConnectorSummary(Struct, frozen=True, kw_only=True):
    """Its state and lag are those of its agent that is furthest behind.

    An outbound connector's positions are on `results`.
    """

    name: str
    mode: Literal["inbound", "outbound"]
    topic: str
    state: State
    lag: int | None
    lag_exact: bool
    agents: list[AgentPosition]
    warnings: list[ConnectorWarning]


class Fate(Struct, frozen=True, kw_only=True):
    """What would become of a record for one agent. `condition` is null if there is none."""

    agent_name: str
    outcome: Outcome
    key: str | None = None
    event_id: str | None = None
    condition: bool | None = None
    reason: str | None = None
    signal: str | None = None  # its name, if the connector makes signals


class Peeked(Struct, frozen=True, kw_only=True):
    topic: str
    partition: int
    offset: int
    timestamp: datetime | None
    payload: Raw | None
    agents: list[Fate]


class AgentHistory(Struct, kw_only=True):
    """`records` is the sum of the other counts."""

    agent_name: str
    records: int = 0
    runs: int = 0
    signals: int = 0
    filtered: int = 0
    duplicates: int = 0
    dead_letters: int = 0
    tombstones: int = 0
    erased: int = 0
    left_out: int = 0  # they cannot be read, and may be duplicates of erased events


class RewindReport(Struct, frozen=True, kw_only=True):
    connector: str
    topic: str
    to: datetime
    agents: list[AgentHistory]
    notes: list[str]
    rewound: bool = False
