"""What a model's tokens cost, from the data that comes with genai-prices. Nothing is fetched."""

from typing import Any

# genai-prices' name for each provider. Any other name is a server whose prices nobody knows.
_VENDORS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "google": "google",
    "gemini": "google",
    "deepseek": "deepseek",
    "openrouter": "openrouter",
    "together": "together",
    "azure": "azure",
    "bedrock": "aws",
}


def has_price(model: str) -> bool:
    """Whether a price is known for `provider/model-id`."""
    if model.partition("/")[0].lower() not in _VENDORS:
        return False
    from genai_prices import Usage

    return price(model, Usage(input_tokens=1, output_tokens=1)) is not None


def price(model: str, usage: Any) -> float | None:
    """In US dollars. `usage` has the counts as genai-prices and pydantic-ai name them."""
    provider, _, model_id = model.partition("/")
    if not (vendor := _VENDORS.get(provider.lower())):
        return None
    from genai_prices import calc_price  # it takes most of a second

    try:
        return float(calc_price(usage, model_id, provider_id=vendor).total_price)
    except (LookupError, ValueError):  # an unknown model, or counts that do not add up
        return None
