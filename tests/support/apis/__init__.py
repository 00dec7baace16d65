"""Each provider's own API, for the scripted provider.

    api = APIS["anthropic"]
    provider.script(api.model, [api.replies("Seven.")])
    system.start(env=api.env(provider))      # with an agent whose model is `api.name`

A reply is refused, as the provider would refuse it, if the request breaks one of the API's rules.
"""

from collections.abc import Callable
from dataclasses import dataclass

from support.apis import replies, rules
from support.provider import KEY, fails

USUAL = object()


@dataclass(frozen=True)
class Api:
    provider: str
    model: str
    variables: dict
    reply: Callable
    read: Callable

    @property
    def name(self):
        return f"{self.provider}/{self.model}"

    def env(self, provider):
        root = provider.url.removesuffix("/v1")
        return {name: value.format(root=root) for name, value in self.variables.items()}

    def replies(self, text="", *calls, finish=USUAL):
        """Each call is (id, name, arguments). `finish` is the reason as the API writes it."""

        def answer(request):
            if why := rules.broken(self.read(request.body), request.model):
                return fails(400, why)
            reason = {} if finish is USUAL else {"finish": finish}
            return self.reply(request, text, calls, **reason)

        return answer


def _chat(provider, model):
    prefix = f"KEYLANE_PROVIDER_{provider.upper()}"
    variables = {f"{prefix}_BASE_URL": "{root}/v1", f"{prefix}_API_KEY": KEY}
    return Api(provider, model, variables, replies.chat, rules.chat)


_AZURE = {"AZURE_OPENAI_ENDPOINT": "{root}", "AZURE_OPENAI_API_KEY": KEY}
_ANTHROPIC = {"ANTHROPIC_BASE_URL": "{root}", "ANTHROPIC_API_KEY": KEY}
_GOOGLE = {"GOOGLE_GEMINI_BASE_URL": "{root}", "GOOGLE_API_KEY": KEY}
_AWS = {
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "{root}",
    "AWS_REGION": "eu-central-1",
    "AWS_ACCESS_KEY_ID": "scripted-id",
    "AWS_SECRET_ACCESS_KEY": "scripted-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}
_CLAUDE_ON_AWS = "eu.anthropic.claude-sonnet-4-5-20250929-v1:0"

APIS = {
    api.provider: api
    for api in (
        _chat("box", "smollm2"),
        _chat("mistral", "mistral-large-latest"),
        _chat("deepseek", "deepseek-v4-pro"),
        _chat("openrouter", "anthropic/claude-sonnet-4.5"),
        _chat("together", "openai/gpt-oss-120b"),
        Api("azure", "gpt-6.1-sol", _AZURE, replies.responses, rules.responses),
        Api("anthropic", "claude-haiku-4-5", _ANTHROPIC, replies.anthropic, rules.anthropic),
        Api("google", "gemini-3.8-flash", _GOOGLE, replies.gemini, rules.gemini),
        Api("bedrock", _CLAUDE_ON_AWS, _AWS, replies.bedrock, rules.bedrock),
    )
}
