"""pydantic-ai's adapter for each API. An SDK takes up to a second to import, so only if in use."""

from pydantic_ai.models import Model

from keylane.agents.llm.providers import Endpoint


def adapter_for(endpoint: Endpoint, model_id: str) -> Model:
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
    if endpoint.api == "bedrock":
        from keylane.agents.llm.wire.bedrock import bedrock_adapter

        return bedrock_adapter(endpoint, model_id)
    from keylane.agents.llm.wire.openai_like import openai_adapter

    return openai_adapter(endpoint, model_id)
