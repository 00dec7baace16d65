"""What a child shares with the runs above it that have a session in its scope."""

from contextlib import suppress
from typing import NamedTuple

from keylane.agents.steps import Steps
from keylane.artifacts.folder import ArtifactError
from keylane.engine.child_rows import BY_MODEL
from keylane.journal.conversation.parents import OpenTurn, open_turn
from keylane.journal.record import SalvagedRecord
from keylane.journal.values import decode
from keylane.messages.conversations import Message
from keylane.messages.dispatch import Admit
from keylane.project.model import Agent


class Ancestor(NamedTuple):
    turn: OpenTurn  # as it was when the next run down was asked for
    agent: Agent
    by_its_model: bool  # its model wrote that run's payload

    @property
    def run_id(self) -> str:
        return self.turn.record.event.run_id

    async def messages(self, steps: Steps) -> list[Message]:
        values, rules = steps.execution.values, self.agent.spec.guardrails
        for value in self.turn.values:
            with suppress(ArtifactError):
                await values.fetch(value)
        hooked, guarded = bool(self.agent.hook_after), bool(rules and rules.output)
        return self.turn.messages(hooked, guarded, lambda value: decode(values.json(value)))


async def ancestors_in_scope(steps: Steps) -> list[Ancestor]:
    """The nearest first. Call it within a step."""
    host, event = steps.execution.host, steps.execution.record.event
    terms, found = steps.agent.spec.session, list[Ancestor]()
    while terms and terms.scope and (parent := event.parent):
        rows = await host.journal(parent.run_id)
        if not (rows and isinstance(rows[0], Admit)):
            break
        record = SalvagedRecord(rows)
        turn = open_turn(record, event.at)
        agent = await host.agent_named(turn.author) if turn else None
        if turn and agent and agent.spec.session and agent.spec.session.scope == terms.scope:
            found.append(Ancestor(turn, agent, parent.link.startswith(BY_MODEL)))
        if parent.depth == 1:  # above a run that scheduled it, there may be any number
            break
        event = record.event
    return found
