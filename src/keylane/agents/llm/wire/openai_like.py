"""The adapters that use OpenAI's SDK: for Responses, and for each dialect of Chat Completions."""

import json
import re
from typing import Any, cast

from openai import AsyncAzureOpenAI, AsyncOpenAI
from openai.types.chat import ChatCompletion
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelAuthenticationError,
    ModelHTTPError,
    ModelRequestRejectedError,
)
from pydantic_ai.models import Model
from pydantic_ai.models.deepseek import DeepSeekChatModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.openrouter import OpenRouterModel
from pydantic_ai.profiles import ModelProfile, merge_profile
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.azure import AzureProvider
from pydantic_ai.providers.deepseek import DeepSeekProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from pydantic_ai.providers.openrouter import OpenRouterProvider
from pydantic_ai.providers.together import TogetherProvider

from keylane.agents.llm.providers import Endpoint

_NEVER_REASONS = re.compile("(.*/)?(gpt-[34]|chatgpt-)", re.IGNORECASE)
_OPENROUTER_REASONS = ("stop", "length", "tool_calls", "content_filter", "error")
_CATEGORIES: dict[int, Any] = {
    **dict.fromkeys((400, 402, 404, 413, 422), ModelRequestRejectedError),
    **dict.fromkeys((401, 403), ModelAuthenticationError),
}


def openai_adapter(endpoint: Endpoint, model_id: str) -> Model:
    # Given no key, the SDK would send OPENAI_API_KEY to whichever server this is.
    key = endpoint.api_key or "none"
    client = AsyncOpenAI(api_key=key, base_url=endpoint.base_url, max_retries=0)

    def profile(known: ModelProfile) -> ModelProfile:
        """For where a model may have any name, so that pydantic-ai may know nothing of it."""
        # OpenAI's reasoning models refuse `max_tokens`. Other servers may know nothing else.
        newer = endpoint.provider == "azure" or bool(known.get("openai_supports_reasoning"))
        assumed = OpenAIModelProfile(
            supports_thinking=not _NEVER_REASONS.match(model_id),
            openai_chat_supports_max_completion_tokens=newer,
        )
        return merge_profile(known, assumed)

    match endpoint.api:
        case "openai":
            return OpenAIResponsesModel(model_id, provider=OpenAIProvider(openai_client=client))
        case "azure":  # its v1 API takes the plain client
            azure = AzureProvider(openai_client=cast(AsyncAzureOpenAI, client))
            return OpenAIResponsesModel(model_id, provider=azure, profile=profile)
        case "deepseek":
            return _DeepSeek(model_id, provider=DeepSeekProvider(openai_client=client))
        case "together":
            return _Chat(model_id, provider=TogetherProvider(openai_client=client), profile=profile)
        case "openrouter" if "/" in model_id:  # its adapter refuses any other name
            return _OpenRouter(model_id, provider=OpenRouterProvider(openai_client=client))
    provider = OpenAICompatibleProvider(endpoint.provider, openai_client=client)
    return _Chat(model_id, provider=provider, profile=profile)


class _Chat(OpenAIChatModel):
    def validate_completion(self, response: ChatCompletion) -> Any:
        return super().validate_completion(_mended(response))


class _DeepSeek(DeepSeekChatModel):
    def validate_completion(self, response: ChatCompletion) -> Any:
        return super().validate_completion(_mended(response))


class _OpenRouter(OpenRouterModel):
    def validate_completion(self, response: ChatCompletion) -> Any:
        loose: Any = response
        for choice in loose.choices or ():  # a proxy in front of it may be less exact
            loose.provider = getattr(loose, "provider", None) or "unknown"
            if (reason := choice.finish_reason) not in _OPENROUTER_REASONS:
                choice.native_finish_reason, choice.finish_reason = reason, "error"
        return super().validate_completion(_mended(response))


def _mended(response: ChatCompletion) -> ChatCompletion:
    """Servers leave out a call's id or arguments, and gateways send errors with status 200."""
    if error := getattr(response, "error", None):
        code = error.get("code") if isinstance(error, dict) else None
        if isinstance(code, int) and 400 <= code < 600:
            raise ModelHTTPError.for_category(
                _CATEGORIES.get(code), status_code=code, model_name=response.model, body=error
            )
        raise ModelAPIError(response.model, "the provider sent an error", body=error)
    for choice in response.choices or ():
        for call in getattr(choice.message, "tool_calls", None) or ():
            call.id = "" if call.id is None else str(call.id)
            function = getattr(call, "function", None)
            if function and not isinstance(function.arguments, str):
                given = function.arguments
                function.arguments = "{}" if given is None else json.dumps(given)
    return response
