"""Runs a project's agents in a test."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import structs

from keylane.errors import UsageError
from keylane.journal.values import encode
from keylane.lanes.headers import GivenHeaders
from keylane.lanes.keys import key_text, lane_id
from keylane.lanes.signals import DEFAULT_KEEP_FOR
from keylane.lanes.submits import rules_of
from keylane.messages.events import Address
from keylane.operations.decisions import checked_address, checked_value
from keylane.testing import connectors, schedules
from keylane.testing.burst import run_burst
from keylane.testing.crashes import CrashTest, Story
from keylane.testing.environment import Environment
from keylane.testing.report import CrashReport
from keylane.testing.restarts import run_restarts
from keylane.testing.sandbox_run import TESTER, SandboxRun
from keylane.testing.script import Report, Resolution, Script
from keylane.testing.signals import sending


class Sandbox(Environment):
    def run(
        self,
        agent: str,
        payload: Any = None,
        *,
        key: Any = None,
        headers: GivenHeaders | None = None,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        effects: Resolution | Callable[[Report], Resolution] = None,
        skip_sleeps: bool = True,
    ) -> SandboxRun:
        """Run an agent until it ends, or waits for something that these arguments do not answer.

        `key` and `headers` are those of its Kafka record. Backoffs and settle times are skipped.
        Tools are really called.
        """
        script = Script(approvals, signals or {}, effects, skip_sleeps)
        event, given = self.new_event(agent), self.payload_of(payload, key, headers)
        return SandboxRun(self, event, given, script).advance()

    def burst(
        self,
        agent: str,
        events: Iterable[Any],
        *,
        key: Any = None,
        headers: GivenHeaders | None = None,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        effects: Resolution | Callable[[Report], Resolution] = None,
        skip_sleeps: bool = True,
    ) -> list[SandboxRun]:
        """Send events all at once, under the agent's concurrency rule. Returns a run for each.

        The `answer` of each is the run that got its event. The other arguments are as for `run`.
        """
        script = Script(approvals, signals or {}, effects, skip_sleeps)
        payloads = [self.payload_of(each, key, headers) for each in events]
        return run_burst(self, agent, payloads, script)

    def restart(
        self,
        agent: str,
        events: Iterable[Any],
        *,
        during: str | None = None,
        key: Any = None,
        headers: GivenHeaders | None = None,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        effects: Resolution | Callable[[Report], Resolution] = None,
        skip_sleeps: bool = True,
    ) -> list[SandboxRun]:
        """Send each event while the run before it is at work. Returns a run for each.

        An event comes as that run calls the tool `during`, or else at its first request, call or
        sleep. The other arguments are as for `run`.
        """
        script = Script(approvals, signals or {}, effects, skip_sleeps)
        payloads = [self.payload_of(each, key, headers) for each in events]
        return run_restarts(self, agent, payloads, during, script)

    def tick(
        self,
        connector: str,
        at: datetime | str | None = None,
        *,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        effects: Resolution | Callable[[Report], Resolution] = None,
        skip_sleeps: bool = True,
    ) -> list[SandboxRun]:
        """Run a schedule's first tick from `at` on, or else its next. Returns a run for each agent.

        A time with no zone is in the schedule's. The other arguments are as for `run`.
        """
        script = Script(approvals, signals or {}, effects, skip_sleeps)
        spec, payload = schedules.tick_of(self, connector, at)
        events = (structs.replace(self.new_event(it), connector_id=spec.name) for it in spec.agents)
        return [SandboxRun(self, event, payload.text, script).advance() for event in events]

    def tick_payload(self, connector: str, at: datetime | str | None = None) -> dict[str, Any]:
        """The payload of that tick, as for `crash_test`."""
        return schedules.tick_of(self, connector, at)[1].value

    def signal(
        self,
        agent: str,
        name: str,
        value: Any = None,
        *,
        key: Any,
        keep_for: float = DEFAULT_KEEP_FOR,
    ) -> SandboxRun | None:
        """Send a signal to a key. Returns the run that waited for it, or None if it is kept."""
        address = checked_address(name, key_text(key), keep_for, TESTER)
        return self._signal(agent, address, checked_value(encode(value, "the value")))

    def signal_from(
        self, connector: str, event: Any, *, key: Any = None, headers: GivenHeaders | None = None
    ) -> list[SandboxRun]:
        """Send an event through a connector's `when` and `signal`. Returns the runs that waited.

        `key` and `headers` are those of its Kafka record.
        """
        found, payload = (
            connectors.named(self.project, connector),
            self.payload_of(event, key, headers),
        )
        if not (address := sending.address_in(found, payload)):
            return []
        return [run for it in found.spec.agents if (run := self._signal(it, address, payload))]

    def _signal(self, agent: str, address: Address, value: bytes) -> SandboxRun | None:
        memory, rules = self.memory, rules_of(self.agents[self.new_event(agent).agent], self.names)
        row = sending.row_for(rules, address, value, memory.now())
        if not (wait := memory.signals.keep(row, memory.open_waits())):
            return None
        wait.decision = row.decision
        memory.note(wait.waiter, "signalled", by=address.by, token=wait.token)
        run: SandboxRun = memory.family.runs[wait.waiter]
        return run.advance()

    @property
    def kept_signals(self) -> list[Report]:
        """Those that no run has taken, each with its `agent_name`, `key`, `name` and `value`."""
        return [row.shown for row in self.memory.signals.kept()]

    @property
    def expired_signals(self) -> list[Report]:
        """Those that would have become dead letters by the sandbox's clock."""
        return [row.shown for row in self.memory.signals.expired()]

    def state(self, agent: str, key: Any) -> dict[Any, Any]:
        """A copy of a key's state, as the last run to complete has left it."""
        return self.memory.states.value(self._state_lane(agent, key))

    def set_state(self, agent: str, key: Any, state: Mapping[Any, Any]) -> None:
        """Replace a key's state. As with a clear, a run that has read it stores no change."""
        lane, spec = self._state_lane(agent, key), self.agents[agent].spec
        self.memory.states.replace(lane, state, spec)

    def _state_lane(self, agent: str, key: Any) -> str:
        if not self.agents[self.new_event(agent).agent].spec.state:
            raise UsageError(f"{agent} does not say `state: true`.")
        self.project.code.activate()  # for the classes of its values
        return lane_id(self.names.original(agent), key_text(key))

    def decode(
        self, connector: str, value: bytes | None, headers: GivenHeaders | None = None
    ) -> Any:
        """The event that a connector's format makes of a record, if any. Raises `BadRecord`."""
        return connectors.decoded(self.settings, self.project, connector, value, headers or {})

    def written(self, connector: str, output: Any) -> connectors.Written | None:
        """The record that a connector would write for an output, if any. Raises `BadRecord`."""
        return connectors.written(self.settings, self.project, connector, output)

    def crash_test(
        self,
        agent: str,
        payload: Any = None,
        *,
        key: Any = None,
        headers: GivenHeaders | None = None,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        observe: Callable[[], Any] | None = None,
        reset: Callable[[], object] | None = None,
        check: bool = True,
        cancel: bool = False,
        retry: bool | Callable[[], object] = False,
        stands: Callable[[Report], bool] | None = None,
        earlier: Sequence[Any] = (),
    ) -> CrashReport:
        """Crash a run at every step boundary, and compare each with a run that did not crash.

        `observe` returns what the tools have done to their destination, and `reset` undoes that.
        With `check`, a repeated effect, a changed outcome or a workflow that cannot be replayed
        raises `AssertionError`, with the report as its message.

        With `cancel`, each run is cancelled at its first sleep or unanswered wait. With `retry`, it
        is retried or reopened once, after a call to `retry` if that is a function. `stands` answers
        the retry's questions. The crashes then fall in the handlers and the retry too.

        Under `collect`, `earlier` are the events that the run has collected before `payload`.
        """
        __tracebackhide__ = True
        if observe and not reset:
            raise TypeError("observe needs reset, so that each run finds the same destination")
        script = Script(approvals, signals or {}, skip_sleeps=not cancel)
        story = Story(cancel, retry, stands)
        test = CrashTest(
            self, agent, [*earlier, payload], script, story, observe, reset, key, headers
        )
        report = test.perform()
        if check and not report.passed:
            raise AssertionError(str(report))
        return report
