"""The project's models, each with its client."""

from dataclasses import replace
from typing import TYPE_CHECKING

from keylane.agents.llm.cost import unenforceable_limit
from keylane.agents.llm.providers import find_endpoint, models_of, provider_of, provider_rates
from keylane.errors import UsageError
from keylane.messages.conversations import Reply, Request
from keylane.project.model import Project
from keylane.rates import Rate
from keylane.settings import Settings

if TYPE_CHECKING:
    from keylane.agents.llm.client import ModelClient


class Providers:
    """Making it checks the settings, and loads the clients they need."""

    def __init__(self, settings: Settings, project: Project, *, plain: bool = False) -> None:
        """With `plain`, every model is spoken to in Chat Completions, in no provider's dialect."""
        users = {m: agent.name for agent in project.agents.values() for m in models_of(agent.spec)}
        problems = {}
        self._clients = {}
        self._rates = provider_rates(settings)
        self._warm: set[str] = set()
        for model, name in users.items():
            try:
                self._clients[model] = connect(model, settings, plain=plain)
            except UsageError as error:
                problems[str(error)] = f"The agent {name} uses {model}, but {error}"
        for agent in project.agents.values():
            if cause := unenforceable_limit(agent):
                problems[agent.name] = f"The agent {agent.name} cannot start: {cause}."
        if problems:
            raise UsageError("\n".join(problems.values()))

    def rate(self, model: str) -> Rate | None:
        return self._rates.get(provider_of(model))

    def is_warm(self, model: str) -> bool:
        return model in self._warm

    async def request(self, model: str, request: Request) -> Reply:
        reply = await self._clients[model].request(request)
        self._warm.add(model)
        return reply


def connect(model: str, settings: Settings, *, plain: bool = False) -> "ModelClient":
    provider, _, model_id = model.partition("/")
    endpoint = find_endpoint(provider, settings)
    from keylane.agents.llm.client import ModelClient

    return ModelClient(replace(endpoint, api="compatible") if plain else endpoint, model_id)
