"""One request to one model, through pydantic-ai. Retries are steps, so the SDKs make none."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai import exceptions as errors
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from keylane.agents.llm.providers import Endpoint
from keylane.errors import KeylaneError
from keylane.journal.failures import describe
from keylane.messages.conversations import Fault, Message, Reply, Request, ToolUse
from keylane.messages.results import TokenUsage

# llama.cpp's type for an overflow, which pydantic-ai takes for any other rejection.
_LLAMA_OVERFLOW = "exceed_context_size_error"
_PERMANENT = (errors.ModelRequestRejectedError, errors.ModelQuotaExceededError, errors.UserError)
_NO_TIMEOUT = 86400.0  # `attempt_timeout` is applied by the step


class ModelClient:
    def __init__(self, endpoint: Endpoint, model_id: str) -> None:
        self._model = _connect(endpoint, model_id)
        password = urlsplit(endpoint.base_url or "").password
        self._secrets = [secret for secret in (endpoint.api_key, password) if secret]

    async def request(self, request: Request) -> Reply:
        settings = ModelSettings(timeout=_NO_TIMEOUT)
        if request.temperature is not None:
            settings["temperature"] = request.temperature
        try:
            response = await model_request(
                self._model,
                _history(request),
                model_settings=settings,
                model_request_parameters=self._parameters(request),
                instrument=False,
            )
            return _reply(response)
        except Exception as error:
            return Reply(fault=self._fault(error))

    def _parameters(self, request: Request) -> ModelRequestParameters:
        tools = [
            ToolDefinition(name=t.name, description=t.description, parameters_json_schema=t.schema)
            for t in request.tools
        ]
        schema = request.output_schema
        # A model that is constrained to a schema cannot call tools, so then only the prompt asks.
        constrained = schema and schema.get("type") == "object" and not tools
        if schema and constrained and self._model.profile.get("supports_json_schema_output"):
            output = OutputObjectDefinition(json_schema=schema, name="output")
            return ModelRequestParameters(output_mode="native", output_object=output)
        return ModelRequestParameters(function_tools=tools)

    def _fault(self, error: Exception) -> Fault:
        text = str(error)
        if isinstance(error, errors.ModelHTTPError):
            text = f"HTTP {error.status_code}: {_error_message(error.body)}"
        else:  # a reply that does not parse comes with a line for each of its fields
            text = text.partition("\n")[0]
        if isinstance(error, errors.ModelAuthenticationError):  # its body may quote part of the key
            text = (
                f"{text.partition(':')[0]}: the provider refused the key, or its use of the model"
            )
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        text = describe(KeylaneError(text or type(error).__name__))
        body = str(getattr(error, "body", ""))
        if isinstance(error, errors.ModelContextWindowExceededError) or _LLAMA_OVERFLOW in body:
            return Fault("overflow", text)
        if isinstance(error, (*_PERMANENT, errors.ContentFilterError)):
            return Fault("permanent", text)
        return Fault("transient", text, getattr(error, "retry_after", None))


def _error_message(body: Any) -> str:
    while isinstance(body, dict) and (inner := body.get("message") or body.get("error")):
        body = inner
    return str(body or "no explanation")


def _connect(endpoint: Endpoint, model_id: str) -> Model:
    """Each SDK takes up to a second to import, so only those in use are."""
    key, url = endpoint.api_key, endpoint.base_url
    if endpoint.api == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        anthropic = AsyncAnthropic(api_key=key, base_url=url, max_retries=0)
        return AnthropicModel(model_id, provider=AnthropicProvider(anthropic_client=anthropic))
    if endpoint.api == "google":
        from google.genai.types import HttpRetryOptions
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        once = HttpRetryOptions(attempts=1)
        google = GoogleProvider(api_key=key, base_url=url, retry_options=once)
        return GoogleModel(model_id, provider=google)
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    # Given no key, the SDK would send OPENAI_API_KEY to whichever server this is.
    client = AsyncOpenAI(api_key=key or "none", base_url=url, max_retries=0)
    if endpoint.api == "openai":
        return OpenAIResponsesModel(model_id, provider=OpenAIProvider(openai_client=client))
    provider = OpenAICompatibleProvider(endpoint.provider, openai_client=client)
    return OpenAIChatModel(model_id, provider=provider)


def _history(request: Request) -> list[ai.ModelMessage]:
    """Neighbouring messages to the model share a request, as the results of parallel calls must."""
    history: list[ai.ModelMessage] = []
    parts: list[ai.ModelRequestPart] = []
    if request.instructions:
        parts.append(ai.SystemPromptPart(request.instructions))
    for message in _alternating(request.messages):
        if message.role == "assistant":
            history += [ai.ModelRequest(parts)] if parts else []
            history.append(_response(message))
            parts = []
        elif message.role == "tool":
            parts.append(ai.ToolReturnPart(message.tool or "", message.text, message.call_id or ""))
        else:
            parts.append(ai.UserPromptPart(message.text))
    return [*history, ai.ModelRequest(parts)]


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Some chat templates refuse two messages in a row from the user."""
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.role != "summary":
            yield message
            continue
        yield Message("user", f"A summary of the conversation so far:\n\n{message.text}")
        if following and following.role == "user":
            yield Message("assistant", "Understood.")


def _response(message: Message) -> ai.ModelMessage:
    if message.native:
        return ai.ModelMessagesTypeAdapter.validate_json(message.native)[0]
    text = [ai.TextPart(message.text)] if message.text else []
    calls = [ai.ToolCallPart(call.name, call.arguments, call.id) for call in message.calls]
    return ai.ModelResponse([*text, *calls])


def _reply(response: ai.ModelResponse) -> Reply:
    used = response.usage
    usage = TokenUsage(used.input_tokens, used.output_tokens, used.total_tokens)
    seen: set[str] = set()
    for number, part in enumerate(response.tool_calls):
        if part.tool_call_id in seen:  # a result must name one call
            part.tool_call_id += f"_{number}"
        seen.add(part.tool_call_id)
    calls = tuple(ToolUse(p.tool_call_id, p.tool_name, _arguments(p)) for p in response.tool_calls)
    text, reason = response.text or "", response.finish_reason
    if reason == "length":
        fault = Fault("truncated", "its reply was cut off by the token limit")
    elif reason == "content_filter":
        fault = Fault("permanent", "the provider's content filter stopped its reply")
    elif reason == "error" or (reason == "tool_call" and not calls):
        fault = Fault("transient", "its reply was malformed")
    elif not all(call.name for call in calls):
        fault = Fault("transient", "it called a tool without naming it")
    elif not (calls or text.strip()):
        fault = Fault("transient", "its reply was empty")
    else:
        return Reply(Message("assistant", text, calls, native=_native(response)), None, usage)
    return Reply(None, fault, usage)


def _arguments(part: ai.ToolCallPart) -> str:
    return (part.args.strip() or "{}") if isinstance(part.args, str) else part.args_as_json_str()


def _native(response: ai.ModelResponse) -> str | None:
    plain = ai.TextPart | ai.ToolCallPart
    if all(isinstance(part, plain) and not part.provider_details for part in response.parts):
        return None
    response.provider_url = None  # it may hold a password
    return ai.ModelMessagesTypeAdapter.dump_json([response], exclude_none=True).decode()
