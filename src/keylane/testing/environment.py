"""What stands in for an environment in a test: a deployed project, its stores and its models."""

import itertools
import os
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from shutil import rmtree
from typing import Any, Self

from msgspec import Raw, structs

from keylane.agents.llm.models import Providers
from keylane.agents.llm.providers import models_of, provider_prefix
from keylane.agents.mcp.addresses import require_servers
from keylane.artifacts.store import Artifacts
from keylane.calls.call import Order
from keylane.errors import NotFound, UsageError
from keylane.ids import new_run_id
from keylane.journal.values import encode
from keylane.lanes import keys
from keylane.lanes.headers import GivenHeaders, shown, to_send
from keylane.lanes.payloads import BadEvent, Payload, kafka_field, kafka_key_text
from keylane.messages.commands import Event, shown_key, whole_key
from keylane.messages.events import Origin
from keylane.project.loader import load_project
from keylane.project.model import Agent
from keylane.project.plan import Definition, definition
from keylane.project.problems import suggestion
from keylane.project.renames import Names
from keylane.settings import PREFIX, settings_from
from keylane.testing.lifespans import exit_lifespan
from keylane.testing.loop import executor, run
from keylane.testing.memory import Memory
from keylane.testing.model import Model, serve, stop


class Environment:
    def __init__(
        self, directory: str | os.PathLike[str] = ".", *, model: Model | None = None
    ) -> None:
        """`model` answers in place of every provider: a text, or a function of the messages."""
        self.memory = Memory()
        self.names = Names()
        self.definitions: dict[tuple[str, str], Definition] = {}  # by deployment and agent
        self._offsets = itertools.count()
        self._deployed: list[list[str]] = []  # each deployment's agents, the latest first
        self._model_url = None
        if model is not None:
            server = serve(model)
            weakref.finalize(self, stop, server).atexit = False
            self._model_url = f"http://127.0.0.1:{server.server_port}/v1"
        self._folder = tempfile.mkdtemp(prefix="keylane-sandbox-")
        weakref.finalize(self, rmtree, self._folder, ignore_errors=True)
        self.deploy(directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Exit the project's lifespan, and stop its stdio servers. A later run starts them anew."""
        exit_lifespan(self.project.code)
        if any(it.command for each in self.agents.values() for it in each.spec.mcp_servers):
            run(_stop_servers(self.project.directory))

    def deploy(self, directory: str | os.PathLike[str]) -> None:
        """Replace the project. A suspended run is checked against it when it is next woken."""
        project = load_project(directory)
        self.names = self.names.after(project, self._deployed)
        if self._deployed:
            self.close()
            project.code.activate()
        self._deployed.insert(0, list(project.agents))
        self.project, self.agents = project, self.names.agents(project)
        for name, agent in project.agents.items():
            self.definitions[project.deployment, name] = definition(agent)
        variables = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
        variables["KEYLANE_ARTIFACTS"] = self._folder
        for agent in project.agents.values() if self._model_url else ():
            for model in models_of(agent.spec):
                prefix = provider_prefix(model.partition("/")[0])
                variables |= {
                    f"{prefix}_BASE_URL": f"{self._model_url}",
                    f"{prefix}_API_KEY": "none",
                }
        self.settings = settings_from(variables, project.directory)
        self.artifacts = Artifacts(self.settings)
        self._providers: dict[str, Providers] = {}

    def payload_of(self, value: Any, key: Any = None, headers: GivenHeaders | None = None) -> bytes:
        """As the router makes it of an event that was sent. Only a broker limits its size."""
        event = encode({} if value is None else value, "the payload")
        topic, milliseconds = self.settings.topic("events"), self.memory.now() // 1000
        origin = Origin(topic, 0, next(self._offsets), milliseconds, None)
        kafka = kafka_field(origin, shown(to_send((headers or {}).items())))
        kafka["key"] = (
            kafka_key_text(key) if isinstance(key, bytes) else Raw(encode(key, "the key"))
        )
        try:
            return Payload(event, kafka, len(event)).text
        except BadEvent as fault:
            raise UsageError(str(fault)) from None

    def new_event(self, agent: str) -> Event:
        if not (found := self.agents.get(agent)):
            hint = suggestion(agent, self.project.agents)
            raise NotFound(f"{self.project.directory} has no agent {agent!r}{hint}")
        return Event(run_id=new_run_id(), agent=found.name, lane=agent, at=self.memory.now())

    def routed(self, event: Event, payload: bytes) -> Event:
        """With the key and the tenant that its payload names."""
        if not (agent := self.agents.get(event.agent)):
            return event
        value, spec = keys.decode_exactly(payload), agent.spec

        def text_at(path: str) -> str | None:
            found = keys.DotPath(path).find(value)
            return None if found is None else keys.key_text(found)

        key = text_at(spec.concurrency.key) if spec.concurrency else None
        tenant = text_at(spec.tenant.key) if spec.tenant else None
        first = self.names.original(agent.name)
        return structs.replace(
            event,
            lane=keys.lone_lane_id(first, event.run_id)
            if key is None
            else keys.lane_id(first, key),
            key=key and shown_key(key),
            whole_key=whole_key(key),
            tenant=tenant and keys.tenant_name(tenant),
        )

    def models(self, agent: Agent) -> Providers:
        """Only its own and its members', so that another agent's missing key is no obstacle."""
        if agent.name not in self._providers:
            require_servers(self.project, agent.with_members())
            part = replace(self.project, agents={each.name: each for each in agent.with_members()})
            plain = self._model_url is not None
            self._providers[agent.name] = Providers(self.settings, part, plain=plain)
        return self._providers[agent.name]


async def _stop_servers(directory: Path) -> None:
    from keylane.agents.mcp.connections import stop_programs

    await executor().start(Order(stop_programs, (directory,), {}), lambda: None).wait()
