"""Runs that flow control keeps from starting: how many there are, and which wait for nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from keylane import metrics
from keylane.clock import SECOND
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Change, Outgoing
from keylane.messages.agents import AgentSummary
from keylane.messages.receipts import Status
from keylane.operations.queries import apply, now, rows_of
from keylane.operations.standing.holds import START_LIMITS
from keylane.project.spec import Concurrency
from keylane.store.database import Database

CAUSES = ("debounce", *(hold for hold, _ in START_LIMITS.values()))
MOST_OVERDUE = 1000  # held runs of one agent that are watched at a time
NOT_RELEASED = "its key is free and quiet, but the scheduler has not let it start"
NOT_TAKEN = "a slot is free and no limit holds it, but no worker has started it"

_Run = tuple[str, str, str]  # the agent's name that it bears, its id, and why it is overdue


@dataclass
class Backlog:
    """That of one agent with flow control."""

    limited: Counter[str] = field(default_factory=Counter)  # runs, by cause
    oldest_wait_seconds: float = 0  # without what its debounce and its limits explain
    startable: tuple[str, str] | None = None  # the oldest ready run that no limit holds


def read_backlog(db: Database, agent: AgentSummary) -> Backlog:
    backlog, rule = Backlog(), Concurrency.model_construct(None, **agent.concurrency or {})
    allowed = rule.debounce and rule.longest_wait
    for row in rows_of(db, "read_unstarted", agents=agent.names):
        if row.reason:
            backlog.limited[START_LIMITS[row.reason][0]] += row.runs - row.held_first
        else:
            backlog.oldest_wait_seconds = max(backlog.oldest_wait_seconds, row.seconds - allowed)
            if row.ready and (not backlog.startable or row.ready < backlog.startable[1]):
                backlog.startable = row.agent, row.ready
        if rule.debounce:
            backlog.limited["debounce"] += row.held_first
    return backlog


class Backlogs:
    """Every process measures them. One reports the runs that have become overdue."""

    def __init__(self) -> None:
        self._backlogs: dict[str, Backlog] = {}
        self._unreported: list[AgentSummary] | None = None  # those of a new measurement
        self._since: dict[_Run, int] = {}  # at every look since then, it could have started
        self._reported: set[_Run] = set()

    def measure(self, db: Database, agents: list[AgentSummary]) -> None:
        controlled = [agent for agent in agents if _has_flow_control(agent)]
        found = {
            it.agent_name: read_backlog(db, it) if it.queued else Backlog() for it in controlled
        }
        for agent in agents:
            waited = found.get(agent.agent_name, agent).oldest_wait_seconds
            metrics.OLDEST_WAIT.labels(agent.agent_name).set(waited)
        for cause in CAUSES:
            for name, backlog in found.items():
                metrics.LIMITED_RUNS.labels(name, cause).set(backlog.limited[cause])
            for name in self._backlogs.keys() - found.keys():
                metrics.LIMITED_RUNS.remove(name, cause)
        self._backlogs, self._unreported = found, controlled

    def report(self, db: Database) -> None:
        """A run is overdue once it could have started at every look for `stuck_after`."""
        agents, self._unreported = self._unreported, None
        if agents is None or not (agents or self._since):
            return
        at, since, overdue = now(db), {}, set()
        for agent in agents:
            for run in self._unexplained(db, agent):
                since[run] = self._since.get(run, at)
                if at - since[run] >= agent.stuck_after * SECOND:
                    overdue.add(run)
        receipts = [_receipt(run, at, "") for run in self._reported - overdue]
        receipts += [_receipt(run, at, run[2]) for run in overdue - self._reported]
        if receipts:
            apply(db, Change("", outgoing=receipts))
        self._since, self._reported = since, overdue

    def _unexplained(self, db: Database, agent: AgentSummary) -> Iterator[_Run]:
        if not agent.queued:
            return
        held = dict(rows_of(db, "list_held_first", agents=agent.names, limit=MOST_OVERDUE))
        quiet = rows_of(db, "read_quiet_times", ids=[*held]) if held else []
        for run_id in held.keys() - {row.run_id for row in quiet if row.ahead}:
            yield held[run_id], run_id, NOT_RELEASED
        has_room = agent.workers and not agent.paused and agent.running < agent.max_concurrent_runs
        if has_room and (run := self._backlogs[agent.agent_name].startable):
            yield *run, NOT_TAKEN


def _has_flow_control(agent: AgentSummary) -> bool:
    return bool(agent.flow_control) or (agent.concurrency or {}).get("on_conflict") == "collect"


def _receipt(run: _Run, at: int, overdue: str) -> Outgoing:
    return ReceiptBuilder(*run[:2]).send(Status, at, status="queued", overdue=overdue)
