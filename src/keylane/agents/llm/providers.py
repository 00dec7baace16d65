"""Which providers a project needs, and where the settings say that they are."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, cast
from urllib.parse import urlsplit

from keylane.errors import UsageError
from keylane.project.fields.basics import is_http_address
from keylane.project.model import Project
from keylane.project.spec import AgentSpec
from keylane.rates import Rate, parse_rate
from keylane.settings import Settings, load_settings

# The last four are dialects of Chat Completions.
Api = Literal[
    "openai",
    "azure",
    "anthropic",
    "google",
    "bedrock",
    "deepseek",
    "openrouter",
    "together",
    "compatible",
]
_DIALECTS = ("deepseek", "openrouter", "together")


@dataclass(frozen=True)
class Endpoint:
    provider: str
    api: Api
    base_url: str | None = field(repr=False)  # None is the client library's own
    api_key: str | None = field(repr=False)
    region: str | None = None

    @property
    def secrets(self) -> list[str]:
        return [each for each in (self.api_key, urlsplit(self.base_url or "").password) if each]


# The API, the base URL, and the variables for the key.
_WELL_KNOWN: dict[str, tuple[Api, str | None, tuple[str, ...]]] = {
    "openai": ("openai", None, ("OPENAI_API_KEY",)),
    "azure": ("azure", None, ("AZURE_OPENAI_API_KEY",)),
    "anthropic": ("anthropic", None, ("ANTHROPIC_API_KEY",)),
    "google": ("google", None, ("GOOGLE_API_KEY", "GEMINI_API_KEY")),
    "gemini": ("google", None, ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
    "deepseek": ("deepseek", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
    "openrouter": ("openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    "together": ("together", "https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
}


def models_of(spec: AgentSpec) -> Iterator[str]:
    if spec.type in ("llm", "workflow") and spec.model:
        yield from filter(None, (spec.model, spec.fallback_model))
    if spec.type == "llm" and spec.context_compression and spec.context_compression.model:
        yield spec.context_compression.model
    if spec.guardrails:
        yield from spec.guardrails.judge_models(spec.model, spec.fallback_model)


def provider_prefix(provider: str) -> str:
    return f"KEYLANE_PROVIDER_{re.sub('[^A-Z0-9]', '_', provider.upper())}"


def _read(settings: Settings, name: str) -> str:
    return (settings.variables.get(name) or os.environ.get(name, "")).strip()


def provider_of(model: str) -> str:
    """As its variables spell it, in lower case."""
    return re.sub("[^a-z0-9]", "_", model.partition("/")[0].lower())


def provider_rates(settings: Settings) -> dict[str, Rate]:
    """The limits that are set, by `provider_of`."""
    rates = {}
    for name in sorted({*settings.variables, *os.environ}):
        found = re.fullmatch("KEYLANE_PROVIDER_(.+)_RATE_LIMIT", name)
        if found and (text := _read(settings, name)):
            try:
                rates[provider_of(found[1])] = parse_rate(text)
            except ValueError as error:
                raise UsageError(f"{name}: {error}.") from None
    return rates


def unused_rates(settings: Settings, project: Project) -> list[str]:
    """A warning for each limit whose provider no agent uses: its name may be misspelt."""
    used = {provider_of(model) for it in project.agents.values() for model in models_of(it.spec)}
    others = f"; those in use are {', '.join(sorted(used))}" if used else ""
    return [
        f"{provider_prefix(name)}_RATE_LIMIT limits nothing, since no agent uses that provider"
        + others
        for name in provider_rates(settings)
        if name not in used
    ]


def bad_rate(directory: Path) -> str | None:
    """What is wrong with a limit in this folder's settings."""
    try:
        settings = load_settings(directory)
    except UsageError:  # which stops whatever uses that setting
        return None
    try:
        provider_rates(settings)
    except UsageError as error:
        return str(error)
    return None


def find_endpoint(provider: str, settings: Settings) -> Endpoint:
    provider = provider.lower()
    prefix, read = provider_prefix(provider), partial(_read, settings)

    def key(*names: str) -> str | None:
        name = next(filter(read, names), None)
        if name and not re.fullmatch("[!-~]+", read(name)):
            raise UsageError(f"{name} holds a space or a character that no key has.")
        return read(name) if name else None

    if read(name := f"{prefix}_BASE_URL"):
        dialect = provider if provider in _DIALECTS else "compatible"
        return Endpoint(
            provider, cast(Api, dialect), _url(name, read(name)), key(f"{prefix}_API_KEY")
        )
    if provider == "bedrock":
        if not find_spec("boto3"):
            raise UsageError(
                "Bedrock support is not installed. Run: pip install 'keylane[bedrock]'"
            )
        if not (region := read("AWS_REGION") or read("AWS_DEFAULT_REGION")):
            raise UsageError("AWS_REGION is not set. Set it to a region such as eu-central-1.")
        url = _url(name, read(name)) if read(name := "AWS_ENDPOINT_URL_BEDROCK_RUNTIME") else None
        token = key(f"{prefix}_API_KEY", "AWS_BEARER_TOKEN_BEDROCK")
        return Endpoint(provider, "bedrock", url, token, region)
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
    if api == "azure":
        base_url = _azure_url(read("AZURE_OPENAI_ENDPOINT"))
    return Endpoint(provider, api, base_url, api_key)


def _azure_url(endpoint: str) -> str:
    """The v1 API of a resource, from any of the addresses that the portal shows for it."""
    name, example = "AZURE_OPENAI_ENDPOINT", "https://my-resource.openai.azure.com"
    if not endpoint:
        raise UsageError(f"{name} is not set. Set it to an address such as {example}.")
    parts = urlsplit(_url(name, endpoint, example))
    path = f"{parts.path}/".partition("/openai/")[0].rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{path}/openai/v1"


def _url(name: str, url: str, example: str = "http://127.0.0.1:8080/v1") -> str:
    if not is_http_address(url):
        raise UsageError(f"{name} is not an address such as {example}.")
    return url.rstrip("/").removesuffix("/chat/completions")
