"""The outcomes of the steps that ask a model. These are stored formats."""

from typing import Any, Literal

from msgspec import Struct

from keylane.messages.conversations import FaultKind, Message

NextAction = Literal["retry", "fallback", "fail"]


class ModelAnswer(Struct, frozen=True, omit_defaults=True, tag="answer"):
    model: str
    message: Message
    prompt_tokens: int = 0
    output: Any = None  # the parsed text, under an output schema
    parsed: bool = False
    refusals: dict[str, str] = {}  # why a tool call is not to be made, by its id
    question: Message | None = None  # with a conversation's first request; its files have no data
    put_off: tuple[str, ...] = ()  # the tools that have had approvals which outlive their runs


class FailedAttempt(Struct, frozen=True, omit_defaults=True, tag="setback"):
    """The outcome of a step whose request failed. The tag is a stored format."""

    error: str
    then: NextAction  # unless a repair succeeds
    repair: bool = False
    not_before: int | None = None
    correction: list[Message] = []  # an invalid reply, and what was wrong with it
    kind: FaultKind | None = None
    over_budget: bool = False
    reply: Message | None = None  # the one that passed a `max_cost`. Its calls are not made
    question: Message | None = None
