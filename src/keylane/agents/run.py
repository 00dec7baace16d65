"""What a workflow function is given."""

import hashlib
import os
import uuid
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from keylane.agents import children
from keylane.agents.callables import invocation
from keylane.agents.emitting import GivenHeaders, emit
from keylane.agents.llm.generate import generate
from keylane.agents.steps import Steps
from keylane.clock import to_datetime
from keylane.engine.resume import file_digest
from keylane.engine.state.run_state import RunState
from keylane.engine.step import Step
from keylane.engine.waits import DecisionStep, check_name
from keylane.errors import StepFailed
from keylane.journal.values import encode
from keylane.project.spec import Approval

if TYPE_CHECKING:
    from keylane.agents.call_type import Call

DEFAULT_SIGNAL_TIMEOUT = 3600


class Run:
    """Each awaited method is a step: it is stored, and a resumed run is handed its outcome."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._execution = steps.execution
        self._uuids = 0

    @property
    def id(self) -> str:
        return self._execution.record.event.run_id

    @property
    def context(self) -> dict[str, Any]:
        """A copy of the run's context."""
        context = self._steps.context()
        if self._steps.replay.state:
            context["state"] = self.state
        return context

    @property
    def state(self) -> dict[Any, Any]:
        """The key's state. What the run changes in it is stored when the run completes."""
        return self._state().live

    @state.setter
    def state(self, value: dict[Any, Any]) -> None:
        self._state().live = value

    def _state(self) -> RunState:
        if not (state := self._steps.replay.state):
            raise StepFailed(
                f"run.state needs `state: true` in the agent {self._execution.agent.name}"
            )
        return state

    def now(self) -> datetime:
        """When the latest step finished, or the run started. The same on every replay."""
        return to_datetime(self._steps.replay.loop.now)

    def uuid(self) -> uuid.UUID:
        """A new random id, and the same one on every replay."""
        self._uuids += 1
        name = f"{self._execution.record.seed}/uuid/{self._steps.name}/{self._uuids}"
        return uuid.UUID(bytes=hashlib.sha256(name.encode()).digest()[:16], version=4)

    async def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a tool. Its arguments and its result keep their types. Raises `StepFailed`."""
        if not callable(function):
            raise TypeError("run.call takes the function itself, as in run.call(send, to=...)")
        return await self._steps.call(invocation(function, args, kwargs))

    if TYPE_CHECKING:
        call: Call
    else:
        call = _call

    async def generate(self, prompt: str) -> str:
        """Ask the agent's model, with its system prompt and no tools. Raises `StepFailed`."""
        return await generate(self._steps, prompt)

    async def approval(
        self, message: str, *, owner: str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Wait for a person. Returns `by` and `reason`, or raises `Rejected`."""
        terms = self._steps.agent.spec.approval or Approval()
        seconds = terms.timeout if timeout is None else timeout
        return dict(await self._steps.approval(str(message), owner or terms.owner, seconds))

    async def signal(
        self, name: str, *, owner: str = "anyone", timeout: float = DEFAULT_SIGNAL_TIMEOUT
    ) -> Any:
        """Wait for `keylane signal`, and return its value. Raises `WaitTimeout`."""
        check_name(name, "a signal's name")
        return await DecisionStep(self._steps.replay, "signal", name, owner, timeout, {}).decided

    async def emit(
        self, topic: str, value: Any, *, key: Any = None, headers: GivenHeaders = None
    ) -> None:
        """Write a record to one of your topics, exactly once. It returns when that is stored.

        Bytes are written as they are, text as UTF-8, None as a tombstone, and all else as JSON.
        """
        self._steps.require_sound_state()
        await emit(self._steps.replay, topic, value, key, headers)

    async def agent(self, name: str, payload: Any = None) -> Any:
        """Run another agent, under its own key, slots and limits, and return its output.

        Raises `StepFailed` unless it completes. A child that is no longer awaited is cancelled.
        """
        self._steps.require_sound_state()
        return await children.agent(self._execution, name, payload)

    async def start(self, name: str, payload: Any = None, delay: float = 0) -> str:
        """Start another agent, now or in `delay` seconds, and return its run's id at once."""
        self._steps.require_sound_state()
        return await children.start(self._execution, name, payload, delay)

    async def sleep(self, seconds: float) -> None:
        await self._execution.sleep(seconds)

    async def file(self, path: str | os.PathLike[str]) -> None:
        """Rely on a file as it is now. If it has changed at a resume, the run is quarantined."""
        name = os.fspath(path)
        encode(name, "the file's name")

        async def pin(step: Step) -> Any:
            try:
                return await step.invoke(file_digest, (name,))
            except (OSError, ValueError) as error:
                raise StepFailed(f"cannot read {name}: {error}") from None

        await self._steps.replay.ask("file", name, pin)
