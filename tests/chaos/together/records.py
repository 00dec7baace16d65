"""What is known of the agents that work together. Not all of their runs come from an event."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from chaos.agents import ORIGINALS
from msgspec import Struct


class Sent(Struct, gc=False):
    """An event or a signal."""

    agent: str
    key: str
    n: int
    sent: int = 0
    fate: str | None = None
    serial: int = 0  # of a family
    name: str | None = None  # of a signal
    twice: bool = False
    spare: bool = False


class Run(Struct, eq=False, gc=False):
    """A result."""

    run_id: str
    agent_name: str
    status: str
    ended_at: datetime
    key: str | None = None
    source: dict[str, Any] | None = None
    output: Any = None
    error: str | None = None
    context: dict[str, Any] = {}

    @property
    def agent(self):
        return ORIGINALS.get(self.agent_name, self.agent_name)

    @property
    def ended(self):
        return self.ended_at.timestamp()


class Letter(Struct):
    """Of a signal."""

    key: str
    n: int
    in_doubt: bool = False


@dataclass
class Together:
    """Keylane stamps a result by the wall clock, so the harness's times here are by that too."""

    events: dict[str, Sent] = field(default_factory=dict)  # by `place`
    runs: list[Run] = field(default_factory=list)
    letters: list[Letter] = field(default_factory=list)
    verdicts: dict[str, str] = field(default_factory=dict)  # the last, by run id
    alarms: dict[str, Any] = field(default_factory=dict)  # the last verdict of a schedule's report
    # These come from the harness.
    ticking: tuple[int, int] = (0, 0)  # from the first node's start to the end of the faults
    forgotten: list[tuple[float, float]] = field(default_factory=list)  # from a dump to its restore
    commands_lost: list[tuple[float, float]] = field(default_factory=list)
    missed_runs: dict[str, int] = field(default_factory=dict)  # by key, as `recover` reported them
    retries: dict[str, float] = field(default_factory=dict)  # when each family was retried
    decisions: dict[int, bool] = field(default_factory=dict)  # whether a call was approved

    def of(self, agent):
        """Its events by key and `n`, each with the runs that have its source."""
        runs = defaultdict(list)
        for run in self.runs:
            if run.source:
                runs[place(**run.source)].append(run)
        pairs = [(event, runs[at]) for at, event in self.events.items() if event.agent == agent]
        return sorted(pairs, key=lambda pair: (pair[0].key, pair[0].n))

    def forgot(self, at):
        return any(dumped <= at <= restored for dumped, restored in self.forgotten)

    def may_precede_restore(self, at):
        return any(at <= restored for _, restored in self.forgotten)

    def was_on_its_way(self, at):
        """Whether a command of that time may have been lost with its topic."""
        return any(since <= at <= until for since, until in self.commands_lost)


def place(topic, partition, offset):
    return f"{topic} {partition} {offset}"
