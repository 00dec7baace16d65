"""Conversations, requests and replies, in a form that does not depend on the provider."""

from typing import Any, Literal, Protocol

from msgspec import Struct

from keylane.messages.results import TokenUsage
from keylane.rates import Rate

ReasoningEffort = Literal["off", "minimal", "low", "medium", "high", "xhigh", "auto"]


class File(Struct, frozen=True, omit_defaults=True):
    """An image or a document in a user's message, or in a tool's result."""

    mime_type: str
    data: str  # in Base64; empty where only its name is kept
    name: str | None = None


class ToolUse(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str  # as the model wrote them, so perhaps not JSON


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["user", "assistant", "tool", "summary"]
    text: str = ""
    calls: tuple[ToolUse, ...] = ()
    call_id: str | None = None  # of the call that a tool message answers
    tool: str | None = None
    native: str | None = None  # the reply with its signed reasoning, which a provider wants back
    files: tuple[File, ...] = ()
    unmade: bool = False  # of a tool message: its run ended, and the call had no effect
    doubt: str | None = None  # of a tool message: the token of the wait for its unknown effect


class Doubt(Struct, frozen=True, omit_defaults=True):
    token: str
    call: ToolUse
    digest: str | None = None  # stands for the call's arguments, once those are erased


class Turn(Struct, frozen=True, omit_defaults=True):
    """What one run adds to a session, or the summary that replaces several turns."""

    v: Literal[1]
    run_id: str
    messages: list[Message]
    agent: str | None = None
    slot: str | None = None  # which of the run's turns it is
    doubts: tuple[Doubt, ...] = ()  # of a summary: those that were open in the turns it replaces
    within: tuple[str, ...] = ()  # the runs during whose turns it came about, the nearest first


class ToolSchema(Struct, frozen=True):
    """A tool, as a model is told of it."""

    name: str
    description: str
    schema: dict[str, Any]


class Request(Struct, frozen=True):
    instructions: str | None
    messages: list[Message]
    tools: list[ToolSchema] = []
    temperature: float | None = None
    output_schema: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort = "auto"
    max_tokens: int | None = None


# filtered: a content filter refused the prompt or the reply, and would again.
FaultKind = Literal["transient", "permanent", "filtered", "overflow", "truncated", "invalid"]


class Fault(Struct, frozen=True, omit_defaults=True):
    """Why a request gave no usable reply."""

    kind: FaultKind
    error: str
    retry_after: float | None = None
    too_many: bool = False  # the provider refused it for its rate


class Reply(Struct, frozen=True):
    """A message or a fault. A faulty reply may still have used tokens."""

    message: Message | None = None
    fault: Fault | None = None
    usage: TokenUsage = TokenUsage()


class Models(Protocol):
    def rate(self, model: str) -> Rate | None:
        """Its provider's limit."""

    def is_warm(self, model: str) -> bool:
        """Whether its client has made a request before, and so has nothing left to load."""

    async def request(self, model: str, request: Request) -> Reply:
        """Ask `provider/model-id` once. Called on the loop that async tools share."""
