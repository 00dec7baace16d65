"""A call's JSON arguments, as the tool's own parameters."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from keylane.agents.context import Context
from keylane.artifacts.folder import ArtifactError
from keylane.engine.step import Step
from keylane.errors import ArgumentError, StepFailed
from keylane.journal import entries as e
from keylane.journal.entries import Artifact
from keylane.journal.record import payload_argument
from keylane.journal.values import decode
from keylane.project.tools import Tool

_PATH = re.compile(r"\b(Pure)?(Posix)?Path\b")  # an annotation may be text, or a union


class Contexts(Protocol):
    """What a call needs of its agent's `Steps`."""

    def context(self) -> Context: ...

    async def rerun_middleware(self, step: Step, context: Context | None) -> None: ...


class Arguments:
    _folder: Path | None = None  # holds the files that this call was given

    def __init__(self, steps: Contexts, tool: Tool, json: bytes, *, strict: bool) -> None:
        """Unless `strict`, a value that does not fit its annotation is passed as it is."""
        self._steps = steps
        self._tool = tool
        self._json = json
        self._strict = strict

    async def keywords(self, step: Step, function: Callable[..., Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = decode(self._json)
        if b'"$artifact"' in self._json:
            await self._open_files(step, arguments)
        try:
            arguments = self._tool.bind(arguments)
        except ArgumentError as error:
            if self._strict:
                raise StepFailed(str(error)) from None
        called = self._tool if function is self._tool.function else Tool.of(function)
        if called is not self._tool:  # a reconcile function may leave out what it does not need
            arguments = called.accepted(arguments)
        context = self.context(step) if called.takes_context else None
        if step.state.attempts and called is self._tool:
            await self._steps.rerun_middleware(step, context)
        if context is not None:
            arguments["context"] = context
        return arguments

    def context(self, step: Step) -> Context:
        context = self._steps.context()
        context["operation_id"] = step.state.asked.operation_id
        return context

    async def keep_context(self, step: Step, keywords: dict[str, Any]) -> None:
        if isinstance(context := keywords.get("context"), Context):
            await context.keep(step)

    async def request(self, step: Step) -> e.Stored | None:
        if self._json == payload_argument(step.recorder.record.admission.payload):
            return None
        return await step.values.store_json(self._json, "the arguments", keep=False)

    async def _open_files(self, step: Step, arguments: dict[str, Any]) -> None:
        """A file from an earlier step arrives as a checked copy, if a Path is asked for."""
        for name, parameter in self._tool.signature.parameters.items():
            artifact = Artifact.parse(arguments.get(name))
            if not artifact or not _PATH.search(str(parameter.annotation)):
                continue
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="keylane-"))
            path = self._folder / name / (Path(artifact.name or "").name.strip(".") or "file")
            path.parent.mkdir(exist_ok=True)
            try:
                await step.values.copy_to(artifact, path)
            except ArtifactError as error:
                raise StepFailed(str(error)) from None
            arguments[name] = str(path)

    def release(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
