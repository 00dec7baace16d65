"""A finished reply, as it is stored."""

import secrets

from pydantic_ai import messages as ai

from keylane.agents.llm.wire.call_ids import PORTABLE
from keylane.agents.llm.wire.target import Target
from keylane.messages.conversations import Message, Request, ToolUse


def message_of(target: Target, request: Request, response: ai.ModelResponse) -> Message:
    text = response.text or ""
    if not (text.strip() or response.tool_calls):
        return Message("assistant", "")
    seen = {call.id for message in request.messages for call in message.calls}
    for part in response.tool_calls:
        if not part.tool_call_id or part.tool_call_id in seen:  # a result must name one call
            part.tool_call_id = f"call_{secrets.token_hex(8)}"
        seen.add(part.tool_call_id)
    calls = tuple(ToolUse(p.tool_call_id, p.tool_name, _arguments(p)) for p in response.tool_calls)
    return Message("assistant", text, calls, native=_native(target, response))


def _arguments(part: ai.ToolCallPart) -> str:
    return (part.args.strip() or "{}") if isinstance(part.args, str) else part.args_as_json_str()


def _native(target: Target, response: ai.ModelResponse) -> str | None:
    """Only a reply with more than its text and calls, or with ids that few models accept."""
    plain = ai.TextPart | ai.ToolCallPart
    bare = all(isinstance(part, plain) and not part.provider_details for part in response.parts)
    if bare and all(PORTABLE.fullmatch(part.tool_call_id) for part in response.tool_calls):
        return None
    response.provider_url = None  # it may hold a password
    response.metadata = {**(response.metadata or {}), "model": target.name}
    (response.provider_details or {}).pop("unmapped", None)
    return ai.ModelMessagesTypeAdapter.dump_json([response], exclude_none=True).decode()
