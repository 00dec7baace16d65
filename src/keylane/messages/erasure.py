"""Erasures, as the command and the API show them. None of these says who the person is."""

from datetime import datetime

from msgspec import Struct


class AgentFinds(Struct, frozen=True, kw_only=True):
    """What one agent holds of the person."""

    agent_name: str
    matched_by: str  # the subject, or the keys under which the value was found
    ambiguous: bool  # its two keys have the value for different events, so it cannot be erased
    runs: int
    open_runs: int  # of those
    arriving: int  # events that are still in Kafka, and have no run
    children: int  # the descendants of its runs, of any agent. They go too
    sessions: int
    shared_sessions: int  # these keep the turns of others
    artifacts: int
    unknown_effects: int
    dead_letters: int
    signals: int = 0  # for a key
    states: int = 0
    shared_states: int = 0  # others have changed these too, so they stay


class TopicWait(Struct, frozen=True):
    """A topic that may hold the person's text until its records go."""

    topic: str
    holds: str
    until: datetime | None  # null if the topic's settings give no date
    note: str


class ErasurePreview(Struct, frozen=True):
    agents: list[AgentFinds]
    topics: list[TopicWait]
    unread: str | None  # why there may be more dead letters of the person


class Erasure(Struct, frozen=True, kw_only=True):
    """A line of the audit history."""

    erasure_id: int | None  # null if nothing was found, and so nothing recorded
    erased_at: datetime
    erased_by: str
    runs: int = 0
    cancelled: int = 0  # of those
    uncompensated: int = 0  # of those: cancelled runs that have not taken back what they did
    runs_left: int = 0  # they have yet to end, and are removed then
    sessions: int = 0
    shared_sessions: int = 0  # these lost only their turns
    states: int = 0
    summaries: int = 0  # other people's runs that lost a summary of those turns
    summaries_left: int = 0  # such runs that are open, and lose it when they end
    dead_letters: int = 0
    unknown_effects: int = 0  # they stay, without their content
    topics: list[TopicWait]


class Erased(Erasure, frozen=True, kw_only=True):
    ok: bool  # all is gone that need not wait for a topic
    message: str
    notes: list[str]
