"""The agent loop: ask the model, make the calls that it asks for, and ask again."""

from itertools import count
from typing import Any

import msgspec
from msgspec import structs

from keylane.agents.browser.tools import BrowserTools
from keylane.agents.llm.conversation import Conversation
from keylane.agents.llm.model_call import ModelCall
from keylane.agents.llm.prompts import Instructions, as_text, text_of
from keylane.agents.llm.toolbox import Toolbox
from keylane.agents.sessions import Session, open_session
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.errors import StepFailed, StopProcessing
from keylane.journal.replies import ModelAnswer
from keylane.messages.conversations import Message, Request


async def converse(steps: Steps, content: Any) -> Any:
    """Only a whole turn is saved, so a run that fails leaves its session as it was."""
    question = Message("user", text_of(content))
    loop = _Loop(steps, await open_session(steps))
    try:
        response = await loop.answer(question)
    except StopProcessing as stop:
        await loop.save(Message("assistant", as_text(stop.response, "the response").strip() or "-"))
        raise
    finally:
        loop.browser.close()  # a suspension or a lost lease comes here too, as a cancellation
    await loop.save()
    return response


class _Loop:
    def __init__(self, steps: Steps, session: Session | None) -> None:
        self._steps = steps
        self._agent = steps.agent
        self._session = session
        self._conversation = Conversation(steps, session)
        self._instructions = Instructions(steps, steps.agent.output_schema)
        store = session if session and session.terms.browser else None
        self.browser = BrowserTools(steps.agent, steps.execution.record.event.run_id, store)
        builtin = [(self.browser.get(name), rule) for name, rule in steps.agent.builtin_tools]
        self._toolbox = Toolbox(steps, [*steps.agent.tools, *builtin])

    async def answer(self, question: Message) -> Any:
        conversation, limit = self._conversation, self._agent.spec.max_iterations
        self._add(question)
        for iteration in count(1):
            await conversation.compress_if_long()
            call = ModelCall(self._steps, self._compose, self._accept, conversation.compress)
            answer = msgspec.convert(await call.make(), ModelAnswer)
            conversation.note_usage(answer.prompt_tokens)
            self._add(answer.message)
            if not answer.message.calls:
                return answer.output if answer.parsed else answer.message.text
            # No model would see the results of these calls, so they are not made.
            if iteration >= limit and not self._steps.replay.upcoming():
                break
            with self._steps.replay.raising_stops():
                await self._toolbox.answer(answer.message, answer.refusals, conversation.turn)
        raise StepFailed(f"the model gave no final answer within max_iterations ({limit})")

    def _add(self, message: Message) -> None:
        if self._session and not self._steps.replay.upcoming():
            self._session.check([message])
        self._conversation.turn.append(message)

    async def _compose(self, step: Step, retrying: bool) -> Request:
        return Request(
            await self._instructions.text(step, retrying),
            await self._conversation.shown(),
            self._toolbox.schemas(),
            self._agent.spec.temperature,
            self._agent.output_schema,
            self._agent.spec.reasoning_effort,
            self._agent.spec.max_tokens,
        )

    def _accept(self, request: Request, answer: ModelAnswer) -> ModelAnswer:
        message, refusals = self._toolbox.check(answer.message, request.tools)
        return structs.replace(answer, message=message, refusals=refusals)

    async def save(self, *closing: Message) -> None:
        if not self._session:
            return
        conversation = self._conversation
        conversation.turn += closing
        summary = await conversation.summarise_stored()
        await self._session.save(conversation.turn, conversation.prompt_tokens, summary)
