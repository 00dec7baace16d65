"""A conversation as every API accepts it: the roles take turns, and no message is blank."""

import re
from collections.abc import Iterator

from msgspec import structs
from pydantic_ai import messages as ai

from keylane.agents.llm.wire.call_ids import CallIds
from keylane.agents.llm.wire.files import content_for
from keylane.agents.llm.wire.target import Target
from keylane.messages.conversations import Message, Request

NO_REPLY, NO_MESSAGE, NO_RESULT = "(no reply)", "(no message)", "(no output)"


def history_for(target: Target, request: Request) -> list[ai.ModelMessage]:
    """Neighbouring messages to the model share a request, as the results of parallel calls must."""
    history: list[ai.ModelMessage] = []
    parts: list[ai.ModelRequestPart] = []
    ids, offered = CallIds(target), {tool.name for tool in request.tools}
    if request.instructions and request.instructions.strip():
        parts.append(ai.SystemPromptPart(request.instructions))
    # With a schema, the last message may only ask for a correction to the question before it.
    asked = [message for message in request.messages if message.role == "user"]
    current = asked[-2:] if request.output_schema else asked[-1:]
    for message in _alternating(request.messages):
        if message.role == "assistant":
            history += [ai.ModelRequest(parts), _response(target, message, ids, offered)]
            parts = []
        elif message.role == "tool":
            shown = content_for(target, message, earlier=True) or NO_RESULT
            call_id = ids.for_result(message.call_id or "")
            name = _tool_name(message.tool or "", offered)
            parts.append(ai.ToolReturnPart(name, shown, call_id))
        else:
            earlier = not any(message is each for each in current)
            parts.append(ai.UserPromptPart(content_for(target, message, earlier) or NO_MESSAGE))
    return [*history, ai.ModelRequest(parts)]


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Many chat templates refuse a role twice in a row, and the user right after a tool."""
    last = "assistant"
    for message in messages:
        if message.role in ("user", "summary") and last != "assistant":
            yield Message("assistant", "Understood." if last == "summary" else NO_REPLY)
        elif message.role == last == "assistant":
            yield Message("user", NO_MESSAGE)
        last = message.role
        if message.role == "summary":
            text = f"A summary of the conversation so far:\n\n{message.text}"
            message = structs.replace(message, role="user", text=text)
        yield message


def _response(
    target: Target, message: Message, ids: CallIds, offered: set[str]
) -> ai.ModelResponse:
    if not (message.text.strip() or message.calls):
        return ai.ModelResponse([ai.TextPart(NO_REPLY)])
    response = _native(message) or ai.ModelResponse(
        [ai.TextPart(message.text), *(ai.ToolCallPart(c.name, c.arguments) for c in message.calls)]
    )
    own = (response.metadata or {}).get("model") == target.name
    for part, call in zip(response.tool_calls, message.calls, strict=True):
        part.tool_call_id = ids.for_call(call.id, own)
        part.tool_name = _tool_name(call.name, offered)
    response.parts = [
        part
        for part in response.parts
        if not isinstance(part, ai.TextPart)
        or part.content.strip()
        or (own and part.provider_details)  # a signature
    ]
    return response


def _tool_name(name: str, offered: set[str]) -> str:
    """A model may make up a name that no API accepts, even in a history."""
    return name if name in offered else re.sub("[^A-Za-z0-9_-]", "_", name[:64]) or "_"


def _native(message: Message) -> ai.ModelResponse | None:
    """The reply as its provider gave it, unless the message has been changed since."""
    if not message.native:
        return None
    [response] = ai.ModelMessagesTypeAdapter.validate_json(message.native)
    assert isinstance(response, ai.ModelResponse)
    same = (response.text or "") == message.text and len(response.tool_calls) == len(message.calls)
    return response if same else None
