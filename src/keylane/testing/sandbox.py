"""A project, with everything that its agents need in order to run in a test."""

import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from shutil import rmtree
from typing import Any

from keylane.agents.llm.models import Providers
from keylane.agents.llm.providers import models_of, provider_prefix
from keylane.errors import NotFound
from keylane.ids import new_run_id
from keylane.journal.values import encode
from keylane.messages.commands import Event
from keylane.project.loader import load_project
from keylane.project.plan import plan
from keylane.project.problems import suggestion
from keylane.settings import PREFIX, settings_from
from keylane.testing.crashes import CrashTest
from keylane.testing.host import MemoryHost, Trial
from keylane.testing.memory import Memory
from keylane.testing.model import Model, serve, stop
from keylane.testing.report import CrashReport
from keylane.testing.sandbox_run import SandboxRun
from keylane.testing.script import Report, Resolution, Script


class Sandbox:
    def __init__(
        self, directory: str | os.PathLike[str] = ".", *, model: Model | None = None
    ) -> None:
        """`model` answers in place of every provider: a text, or a function of the messages."""
        self.memory = Memory()
        self._model_url = None
        if model is not None:
            server = serve(model)
            weakref.finalize(self, stop, server).atexit = False
            self._model_url = f"http://127.0.0.1:{server.server_port}/v1"
        self._artifacts = tempfile.mkdtemp(prefix="keylane-sandbox-")
        weakref.finalize(self, rmtree, self._artifacts, ignore_errors=True)
        self.deploy(directory)

    def deploy(self, directory: str | os.PathLike[str]) -> None:
        """Replace the project. A suspended run is checked against it when it is next woken."""
        project = load_project(directory)
        self.memory.names = self.memory.names.after(project, self.memory.deployed)
        self.memory.deployed.insert(0, list(project.agents))
        self.project = project
        for name, agent in project.agents.items():
            self.memory.plans[project.deployment, name] = plan(agent)
        variables = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
        variables["KEYLANE_ARTIFACTS"] = self._artifacts
        for agent in project.agents.values() if self._model_url else ():
            for model in models_of(agent.spec):
                prefix = provider_prefix(model.partition("/")[0])
                variables |= {
                    f"{prefix}_BASE_URL": f"{self._model_url}",
                    f"{prefix}_API_KEY": "none",
                }
        self.settings = settings_from(variables, project.directory)
        self._providers: dict[str, Providers] = {}

    def run(
        self,
        agent: str,
        payload: Any = None,
        *,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        effects: Resolution | Callable[[Report], Resolution] = None,
    ) -> SandboxRun:
        """Run an agent until it ends, or waits for something that these arguments do not answer.

        Sleeps, backoffs and settle times are skipped. Tools are really called.
        """
        return self.start(agent, payload, Script(approvals, signals or {}, effects), Trial())

    def crash_test(
        self,
        agent: str,
        payload: Any = None,
        *,
        approvals: bool | Callable[[Report], bool | None] | None = None,
        signals: Mapping[str, Any] | None = None,
        observe: Callable[[], Any] | None = None,
        reset: Callable[[], object] | None = None,
        check: bool = True,
    ) -> CrashReport:
        """Crash a run at every step boundary, and compare each with a run that did not crash.

        `observe` returns what the tools have done to their destination, and `reset` undoes that.
        With `check`, a repeated effect, a changed outcome or a workflow that cannot be replayed
        raises `AssertionError`, with the report as its message.
        """
        __tracebackhide__ = True
        if observe and not reset:
            raise TypeError("observe needs reset, so that each run finds the same destination")
        script = Script(approvals, signals or {})
        report = CrashTest(self, agent, payload, script, observe, reset).perform()
        if check and not report.passed:
            raise AssertionError(str(report))
        return report

    def start(self, agent: str, payload: Any, script: Script, trial: Trial) -> SandboxRun:
        if not (found := self.memory.names.agents(self.project).get(agent)):
            hint = suggestion(agent, self.project.agents)
            raise NotFound(f"{self.project.directory} has no agent {agent!r}{hint}")
        if not isinstance(payload, dict):
            payload = {} if payload is None else {"message": payload}
        event = Event(run_id=new_run_id(), agent=found.name, lane=agent, at=self.memory.now())
        return SandboxRun(self, event, encode(payload, "the payload"), script, trial).go_on()

    def host(self, agent: str, trial: Trial, worker: int) -> MemoryHost:
        self.project.code.activate()  # another sandbox may have been used since
        if agent not in self._providers:  # another agent's missing key is no obstacle
            needed = [self.memory.names.agents(self.project)[agent]]
            for each in needed:
                needed += each.members
            part = replace(self.project, agents={each.name: each for each in needed})
            self._providers[agent] = Providers(self.settings, part)
        models = self._providers[agent]
        return MemoryHost(self.settings, self.project, models, self.memory, trial, worker)
