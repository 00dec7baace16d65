"""Which providers a project needs, and where the settings say that they are."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from keylane.errors import UsageError
from keylane.project.spec import AgentSpec
from keylane.settings import Settings

Api = Literal["openai", "anthropic", "google", "compatible"]


@dataclass(frozen=True)
class Endpoint:
    provider: str
    api: Api
    base_url: str | None = field(repr=False)  # None is the client library's own
    api_key: str | None = field(repr=False)


# The API, the base URL, and the key_names variables for the key.
_WELL_KNOWN: dict[str, tuple[Api, str | None, tuple[str, ...]]] = {
    "openai": ("openai", None, ("OPENAI_API_KEY",)),
    "anthropic": ("anthropic", None, ("ANTHROPIC_API_KEY",)),
    "google": ("google", None, ("GOOGLE_API_KEY", "GEMINI_API_KEY")),
    "gemini": ("google", None, ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
    "deepseek": ("compatible", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
    "openrouter": ("compatible", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    "together": ("compatible", "https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
}


def models_of(spec: AgentSpec) -> Iterator[str]:
    if spec.type in ("llm", "workflow") and spec.model:
        yield from filter(None, (spec.model, spec.fallback_model))
    if spec.type == "llm" and spec.context_compression and spec.context_compression.model:
        yield spec.context_compression.model


def provider_prefix(provider: str) -> str:
    return f"KEYLANE_PROVIDER_{re.sub('[^A-Z0-9]', '_', provider.upper())}"


def find_endpoint(provider: str, settings: Settings) -> Endpoint:
    prefix = provider_prefix(provider)

    def read(name: str) -> str:
        return (settings.variables.get(name) or os.environ.get(name, "")).strip()

    def key(*names: str) -> str | None:
        name = next(filter(read, names), None)
        if name and not re.fullmatch("[!-~]+", read(name)):
            raise UsageError(f"{name} holds a space or a character that no key has.")
        return read(name) if name else None

    if read(name := f"{prefix}_BASE_URL"):
        return Endpoint(provider, "compatible", _url(name, read(name)), key(f"{prefix}_API_KEY"))
    if provider not in _WELL_KNOWN:
        raise UsageError(
            f"{name} is not set. Set it to the address of an OpenAI-compatible server, such as "
            f"http://127.0.0.1:8080/v1, and {prefix}_API_KEY if that needs a key."
        )
    api, base_url, key_names = _WELL_KNOWN[provider]
    if not (api_key := key(f"{prefix}_API_KEY", *key_names)):
        raise UsageError(f"{key_names[0]} is not set. Set it to your key for {provider}.")
    if api == "openai" and read(name := "OPENAI_BASE_URL"):
        api, base_url = "compatible", _url(name, read(name))  # few gateways have the Responses API
    return Endpoint(provider, api, base_url, api_key)


def _url(name: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not (valid and url.isprintable()):
        raise UsageError(f"{name} is not an address such as http://127.0.0.1:8080/v1.")
    return url.rstrip("/").removesuffix("/chat/completions")
