"""The project's models, each with its client."""

from typing import TYPE_CHECKING

from keylane.agents.llm.providers import find_endpoint, models_of
from keylane.errors import UsageError
from keylane.messages.conversations import Reply, Request
from keylane.project.model import Project
from keylane.settings import Settings

if TYPE_CHECKING:
    from keylane.agents.llm.client import ModelClient


class Providers:
    """Making it checks the settings, and loads the clients they need."""

    def __init__(self, settings: Settings, project: Project) -> None:
        users = {m: agent.name for agent in project.agents.values() for m in models_of(agent.spec)}
        problems = {}
        for model, agent in users.items():
            try:
                find_endpoint(model.partition("/")[0], settings)
            except UsageError as error:
                problems[str(error)] = f"The agent {agent} uses {model}, but {error}"
        if problems:
            raise UsageError("\n".join(problems.values()))
        self._clients = {model: connect(model, settings) for model in users}

    async def request(self, model: str, request: Request) -> Reply:
        return await self._clients[model].request(request)


def connect(model: str, settings: Settings) -> "ModelClient":
    provider, _, model_id = model.partition("/")
    endpoint = find_endpoint(provider, settings)
    from keylane.agents.llm.client import ModelClient

    return ModelClient(endpoint, model_id)
