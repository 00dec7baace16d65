"""The agent loop: ask the model, make the calls that it asks for, and ask again."""

from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

import msgspec
from msgspec import structs

from keylane.agents.browser.tools import BrowserTools
from keylane.agents.content import question_of
from keylane.agents.llm.conversation import Conversation
from keylane.agents.llm.conversation_key import with_conversation_key
from keylane.agents.llm.decided import DecidedCall
from keylane.agents.llm.deferring import Deferring
from keylane.agents.llm.model_call import ModelCall
from keylane.agents.llm.prompts import Instructions, as_text
from keylane.agents.llm.toolbox import Toolbox, open_toolbox
from keylane.agents.sessions import Session, open_session
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.errors import StepFailed, StopProcessing
from keylane.journal.conversation import doubts
from keylane.journal.conversation.replies import ModelAnswer
from keylane.journal.conversation.turns import with_named_files
from keylane.messages.conversations import Message, Request


async def converse(steps: Steps, content: Any) -> "Chat":
    """The caller saves the turn. If it never does, `journal.conversation.drafts` makes one.

    In a run that a decision has started, the `content` is its `DecidedCall`.
    """
    decided = content if isinstance(content, DecidedCall) else None
    asked = decided.notice if decided else question_of(content, steps.headers)
    question = steps.redactions.message(asked)
    session = await open_session(steps, question, decided.session if decided else None)
    chat = Chat(steps, session, decided)
    await chat.answer(question)
    return chat


class Chat:
    response: Any = None
    stopped = False  # by `StopProcessing`, whose response it has
    _toolbox: Toolbox
    _deferring: Deferring
    _calls_cut_off = False

    def __init__(self, steps: Steps, session: Session | None, decided: DecidedCall | None) -> None:
        self._steps = steps
        self._agent = steps.agent
        self._session = session
        self._decided = decided
        self._conversation = Conversation(steps, session, decided)
        self._instructions = Instructions(steps, steps.agent.output_schema)

    @property
    def text(self) -> str:
        """Of the final reply."""
        return self._conversation.turn[-1].text

    async def answer(self, question: Message) -> None:
        steps, session = self._steps, self._session
        store = session if session and session.terms.browser else None
        browser = BrowserTools(steps.agent, steps.execution.record.event.run_id, store)
        builtin = [(browser.get(name), rule) for name, rule in steps.agent.builtin_tools]
        # A suspension or a lost lease closes these too, as a cancellation.
        with closing(browser), closing(toolbox := await open_toolbox(steps, builtin)):
            self._toolbox = toolbox
            whose, decided = session.head.session_id if session else None, self._decided
            turn, tool = self._conversation.turn, decided.tool if decided else None
            toolbox.deferring = self._deferring = Deferring(steps, whose, turn, tool)
            steps.amend_trigger = partial(with_conversation_key, steps, whose) if whose else None
            try:
                self.response = await self._loop(question)
            except StopProcessing as stop:
                self.response, self.stopped = stop.response, True
                text = as_text(stop.response, "the response").strip() or "-"
                self._conversation.turn.append(Message("assistant", text))

    async def _loop(self, question: Message) -> Any:
        conversation, limit = self._conversation, self._agent.spec.max_iterations
        self._add(question)
        if self._decided:
            await self._follow(self._decided, question)
        is_first = len(conversation.turn) == 1
        for iteration in count(1):
            await conversation.compress_if_long()
            first = with_named_files(question) if iteration == 1 and is_first else None
            call = ModelCall(self._steps, self._compose, self._accept, conversation.compress, first)
            answer = msgspec.convert(await call.make(), ModelAnswer)
            conversation.note_usage(answer.prompt_tokens)
            self._add(answer.message)
            if not answer.message.calls:
                return answer.output if answer.parsed else answer.message.text
            # No model would see the results of these calls, so they are not made.
            if iteration >= limit and not self._steps.replay.upcoming():
                break
            self._deferring.put_off = answer.put_off
            self._calls_cut_off = len(answer.message.calls) > 1
            with self._steps.replay.raising_stops():
                await self._toolbox.answer(answer.message, answer.refusals, conversation.turn)
            self._calls_cut_off = False
        raise StepFailed(f"the model gave no final answer within max_iterations ({limit})")

    async def _follow(self, decided: DecidedCall, question: Message) -> None:
        if not decided.approved:
            decided.check_rejection()
            return
        turn = self._conversation.turn
        turn.append(reply := await decided.reply(question))
        call = decided.invocation(self._toolbox.named(decided.tool))
        with self._steps.replay.raising_stops():
            await self._toolbox.answer(reply, {}, turn, call)
        turn += decided.closing

    def _add(self, message: Message) -> None:
        if self._session and not self._steps.replay.upcoming():
            self._session.check([message])
        self._conversation.turn.append(message)

    async def _compose(self, step: Step, retrying: bool) -> Request:
        if self._session:
            await self._session.read()  # for its doubts
        return Request(
            await self._instructions.text(step, retrying),
            await self._conversation.shown(),
            self._toolbox.schemas(),
            self._agent.spec.temperature,
            self._agent.output_schema,
            self._agent.spec.effort,
            self._agent.spec.max_tokens,
        )

    async def _accept(self, request: Request, answer: ModelAnswer) -> ModelAnswer:
        message, refusals = self._toolbox.check(answer.message, request.tools)
        if self._session:
            refusals = doubts.refusals(message.calls, self._session.doubts) | refusals
        put_off = await self._deferring.tools_put_off() if message.calls else ()
        return structs.replace(answer, message=message, refusals=refusals, put_off=put_off)

    async def save(self, reply: str | None = None) -> None:
        """`reply` is kept in place of the final one."""
        conversation, stored = self._conversation, self._steps.replay.upcoming()
        # If one call stopped the run, only the journal will know how those beside it ended.
        whole = stored.asked.kind in ("cut", "session") if stored else not self._calls_cut_off
        if not (self._session and whole):
            return
        if reply is not None and reply != self.text:
            conversation.turn[-1] = Message("assistant", reply)
        summary = await conversation.summarise_stored()
        await self._session.save(conversation.turn, conversation.prompt_tokens, summary)
