"""What kind of fault an error is, and whether a reply is whole."""

import json
import re
from typing import Any

from pydantic_ai import exceptions as errors
from pydantic_ai.messages import ModelResponse

from keylane.agents.llm.wire.target import Target
from keylane.agents.llm.wire.wordings import (
    FILTERED,
    OVERFLOW,
    RATE_LIMIT,
    leaves_no_room,
    wait_asked_for,
)
from keylane.messages.conversations import Fault, Request

# Finish reasons as providers write them, in lower case.
_FINISHED = {
    *("stop", "tool_calls", "function_call"),  # Chat Completions, Gemini
    *("eos", "eos_token", "stop_sequence"),  # Together, TGI
    *("end_turn", "tool_use"),  # Anthropic, Bedrock
    *("completed", "complete", "tool_call"),  # Responses, Cohere
}
_CUT_OFF = {"length", "max_tokens", "max_output_tokens"}
_WINDOW_FULL = {"model_context_window_exceeded", "model_length"}
_STOPPED_BY_FILTER = {
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "sensitive"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
}
# OpenRouter says "stop" for some of these, and passes on reasons that nobody has listed.
_BROKEN = re.compile("error|abort|other|incomplete|cancel|fail|malformed|insufficient|unexpected")

_PERMANENT = (errors.ModelRequestRejectedError, errors.ModelQuotaExceededError, errors.UserError)
_MAX_READ = 4000  # characters of an error


def unfinished(target: Target, request: Request, response: ModelResponse) -> Fault | None:
    """Why the reply cannot be used, if it cannot. Then none of its calls is made either."""
    details, reason = response.provider_details or {}, response.finish_reason
    raw = str(details.get("finish_reason") or "").lower()
    if raw in _WINDOW_FULL:
        return Fault("overflow", "the context window filled up during its reply")
    if reason == "length" or raw in _CUT_OFF:
        limit = f"`max_tokens` ({request.max_tokens})" if request.max_tokens else "the token limit"
        return Fault("truncated", f"its reply was cut off by {limit}")
    if reason == "content_filter" or raw in _STOPPED_BY_FILTER:
        return Fault("filtered", "the provider's content filter refused the prompt or the reply")
    error = details.get("unmapped", {}).get("choice", {}).get("error")
    if error or reason == "error" or not _finished(target, response, raw):
        how = f"finish reason `{raw}`" if raw else "no finish reason"
        if raw in _FINISHED:
            how = "finish reason `error`"
        text = f"its reply did not finish ({how})" + (f": {_explanation(error)}" if error else "")
        return _told_by_wording(request, text, error) or Fault("transient", text)
    if not all(call.tool_name for call in response.tool_calls):
        return Fault("transient", "it called a tool without naming it")
    if response.tool_calls:
        return None
    if reason == "tool_call" or raw in ("tool_use", "tool_call"):
        return Fault("transient", "its reply was malformed")
    # When a tool has done the work, a model may have nothing to add.
    after_tools = bool(raw and request.messages) and request.messages[-1].role == "tool"
    if not (after_tools or (response.text or "").strip()):
        return Fault("transient", "its reply was empty")
    return None


def _finished(target: Target, response: ModelResponse, raw: str) -> bool:
    if not raw:
        # Some servers never give a reason. They count the tokens once the reply is whole.
        return target.api in ("compatible", "together") and response.usage.output_tokens > 0
    if target.api == "openrouter":
        return not _BROKEN.search(raw)
    return raw in _FINISHED


def fault_of(request: Request, error: Exception) -> Fault:
    status, body = getattr(error, "status_code", None), getattr(error, "body", None)
    # A reply that does not parse comes with a line for each of its fields.
    text = str(error).partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.UnexpectedModelBehavior):  # a repr in it may quote the reply
        text = re.split(r"[ (]*\b\w+[=(]", text)[0] or type(error).__name__
    if isinstance(error, errors.ModelInvalidResponseError | errors.UserError) and not status:
        return Fault("permanent" if isinstance(error, errors.UserError) else "transient", text)
    if status:
        text = f"HTTP {status}: {_explanation(body)}"
    elif type(error) is errors.ModelAPIError and body:
        text = f"{text}: {_explanation(body)}"
    retry_after = getattr(error, "retry_after", None)
    if isinstance(error, errors.ModelQuotaExceededError):
        return Fault("permanent", text)
    if status == 429:
        if retry_after is None:
            retry_after = _informal_wait(error, text)
        return Fault("transient", text, retry_after, too_many=True)
    known = isinstance(error, errors.ModelContextWindowExceededError)
    # Whatever the status: Together's for an overflow is 403, and a gateway's may be 500.
    if status != 401 and (fault := _told_by_wording(request, text, body, overflow=known)):
        return fault
    if isinstance(error, errors.ContentFilterError):
        return Fault("filtered", text)
    if isinstance(error, errors.ModelAuthenticationError):  # its body may quote part of the key
        text = f"{text.partition(':')[0]}: the provider refused the key, or its use of the model"
    if isinstance(error, _PERMANENT):
        return Fault("permanent", text)
    return Fault("transient", text, retry_after)


def _informal_wait(error: Exception, text: str) -> float | None:
    """From a `Retry-After` with a fraction, which HTTP does not allow, or else from the message."""
    header = (getattr(error, "headers", None) or {}).get("retry-after", "")
    if re.fullmatch(r"[0-9]{1,9}\.[0-9]+", header):
        return float(header)
    return wait_asked_for(text[:_MAX_READ].lower())


def _told_by_wording(
    request: Request, text: str, body: Any, overflow: bool = False
) -> Fault | None:
    error = _innermost(body)
    fields = error if isinstance(error, dict) else {}
    said = f"{text[:_MAX_READ]} {fields.get('code')} {fields.get('type')}".lower()
    metadata = fields.get("metadata")
    if FILTERED.search(said) or (isinstance(metadata, dict) and "flagged_input" in metadata):
        return Fault("filtered", text)
    if RATE_LIMIT.search(said) or not (overflow or OVERFLOW.search(said)):
        return None
    if leaves_no_room(said, request.max_tokens):
        return Fault("permanent", f"{text.rstrip('. ')}. Set a lower `max_tokens`")
    return Fault("overflow", text)


def _innermost(body: Any) -> Any:
    """The error itself, out of its envelopes."""
    if isinstance(body, list) and body:
        return _innermost(body[0])
    if isinstance(body, dict):
        for key in ("error", "Error", "detail", "message"):
            if body.get(key) and isinstance(body[key], dict | list):
                return _innermost(body[key])
    return body


def _explanation(body: Any) -> str:
    """Its message, and not the other fields, which may quote the prompt."""
    error = _innermost(body)
    if not isinstance(error, dict):
        return str(error or "no explanation")
    said = (error.get(key) for key in ("message", "Message", "msg", "error", "detail"))
    text = str(next(filter(None, said), error or "no explanation"))
    if isinstance(place := error.get("loc"), list):
        text += f" (at {'.'.join(map(str, place))})"
    metadata = error.get("metadata")  # OpenRouter's, with what the provider behind it said
    if isinstance(metadata, dict) and (raw := metadata.get("raw") or metadata.get("reasons")):
        source = metadata.get("provider_name") or "the provider"
        text += f" ({source}: {_explanation(_parsed(raw))})"
    return text


def _parsed(raw: Any) -> Any:
    try:
        return json.loads(raw)
    except (TypeError, ValueError, RecursionError):
        return raw
