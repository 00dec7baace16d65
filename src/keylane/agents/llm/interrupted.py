"""What a model is told of the runs whose place its own has taken."""

from contextlib import suppress
from functools import partial
from typing import Any

from keylane.agents.session_opening import guards_output
from keylane.agents.sessions import Session
from keylane.agents.steps import Steps
from keylane.artifacts.folder import ArtifactError
from keylane.engine.values import Values
from keylane.journal.conversation import restarts
from keylane.journal.entries import Stored
from keylane.journal.values import decode
from keylane.messages.conversations import Message


class Interrupted:
    def __init__(self, steps: Steps, session: Session | None) -> None:
        self._steps, self._session = steps, session
        self._chat = steps.replay.chats
        steps.replay.chats += 1

    async def messages(self) -> list[Message]:
        """Their turns, but for those that the session has. Call it within a step."""
        steps, messages = self._steps, list[Message]()
        if not (runs := steps.execution.record.interrupted):
            return messages
        values, history = (
            steps.execution.values,
            await self._session.read() if self._session else [],
        )
        kept = {turn.run_id for _, turn in history}
        terms = bool(steps.agent.hook_after), guards_output(steps), partial(_load, values)
        for run in (run for run in runs if run.run_id not in kept):
            for value in restarts.values_of(run):
                with suppress(ArtifactError):
                    await values.fetch(value)
            messages += restarts.turn_of(run, self._chat, *terms)
        return messages


def _load(values: Values, value: Stored) -> Any:
    return decode(values.json(value))
