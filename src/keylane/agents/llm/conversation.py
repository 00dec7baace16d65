"""What a model is shown of a conversation: the stored history and this run's turn, or less."""

from keylane.agents.llm.compression import find_cut, summarise
from keylane.agents.sessions import Session
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.messages.conversations import Message


class Conversation:
    def __init__(self, steps: Steps, session: Session | None) -> None:
        self.turn: list[Message] = []  # all that this run has added, whatever is shown
        self._steps = steps
        self._session = session
        self._terms = steps.agent.spec.context_compression
        self._summary: list[Message] = []
        # Where the verbatim messages begin, counted from the turn's first: so, if negative, in
        # the history. That still holds if the session is deleted under a resumed run.
        self._start: int | None = None
        self._reported = session.head.prompt_tokens if session else 0
        # The most that was reported. The stored history is no shorter for a request's summary.
        self.prompt_tokens = self._reported

    def note_usage(self, prompt_tokens: int) -> None:
        self._reported = prompt_tokens
        self.prompt_tokens = max(self.prompt_tokens, prompt_tokens)

    async def shown(self) -> list[Message]:
        """Call it within a step."""
        if self._start is not None and self._start >= 0:
            return [*self._summary, *self.turn[self._start :]]
        history = await self._session.history() if self._session else []
        return [*self._summary, *history[self._start :], *self.turn]

    async def compress_if_long(self) -> None:
        limit = self._terms and self._terms.max_prompt_tokens
        if self._steps.takes("cut", limit and self._reported >= limit):
            await self.compress()

    async def compress(self) -> bool:
        """Shorten what is shown from now on. Says whether that worked."""

        async def choose(step: Step) -> int | None:
            await step.execution.save()
            messages = await self.shown()
            cut = find_cut(messages, self._terms.keep_recent_messages) if self._terms else 0
            return len(messages) - cut if cut else None

        async def older() -> list[Message]:
            return (await self.shown())[:-kept]

        kept = await self._steps.replay.ask("cut", "request", choose)
        if not (kept and (summary := await summarise(self._steps, older))):
            return False
        self._summary, self._start = [Message("summary", summary)], len(self.turn) - kept
        return True

    async def summarise_stored(self) -> tuple[int, str] | None:
        """If this is an Nth run: the last run that the session's new summary covers, and that."""
        session, terms = self._session, self._terms and self._terms.session_history
        assert session
        number = session.head.runs + 1
        due = terms and terms.interval and session.terms.history and number % terms.interval == 0

        async def choose(_: Step) -> int | None:
            last = number - terms.keep_recent_runs if terms else 0
            return last if last > session.head.summarised else None

        async def older() -> list[Message]:
            return [*await session.history(through), *(self.turn if through == number else ())]

        if not self._steps.takes("cut", due):
            return None
        through = await self._steps.replay.ask("cut", "session", choose)
        summary = await summarise(self._steps, older) if through else None
        return (through, summary) if summary else None
