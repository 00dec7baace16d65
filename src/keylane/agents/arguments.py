"""A call's arguments, as the tool's own parameters."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from keylane.agents.callables import Invocation
from keylane.agents.context import Context
from keylane.agents.payloads import keywords_for, with_input
from keylane.artifacts.folder import ArtifactError
from keylane.engine.step import Step
from keylane.errors import ArgumentError, StepFailed
from keylane.journal import entries as e
from keylane.journal.entries import Artifact
from keylane.journal.exact import secrets_in
from keylane.journal.record import payload_argument
from keylane.journal.values import MAX_INLINE_BYTES, Packed, decode, masked, pack
from keylane.project.tools import Tool

_PATH = re.compile(r"\b(Pure)?(Posix)?Path\b")  # an annotation may be text, or a union


class Contexts(Protocol):
    """What a call needs of its agent's `Steps`."""

    def context(self) -> Context: ...

    async def rerun_middleware(self, step: Step, context: Context | None) -> None: ...


def with_secrets(call: Invocation) -> Packed:
    """Its arguments, with text that the tool takes as a secret already marked as one."""
    packed, parameters = call.request.packed, call.tool.parameters
    if not parameters.may_take_secrets:
        return packed
    converted = parameters.convert(call.request.arguments(), [])
    whole = pack(converted, "the arguments", stored=False)
    return Packed(packed.json, whole.tree) if secrets_in(whole.tree) else packed


def as_shown(call: Invocation) -> Any:
    packed = with_secrets(call)
    return masked(decode(packed.json), secrets_in(packed.tree))


class Arguments:
    _folder: Path | None = None  # holds the files that this call was given

    def __init__(self, steps: Contexts, call: Invocation) -> None:
        self._steps = steps
        self._call = call
        self._tool = call.tool

    async def keywords(self, step: Step, function: Callable[..., Any]) -> dict[str, Any]:
        call = self._call
        arguments = call.request.arguments()
        if b'"$artifact"' in call.request.packed.json:
            await self._open_files(step, arguments)
        arguments = self._converted(step, arguments | call.live if call.live else arguments)
        called = self._tool if function is self._tool.function else Tool.of(function)
        if called is not self._tool:  # a reconcile function may leave out what it does not need
            arguments = called.accepted(self._tool.defaults | self._tool.preset | arguments)
            arguments.pop("context", None)
        context = self.context(step) if called.takes_context else None
        if step.state.attempts and called is self._tool:
            await self._steps.rerun_middleware(step, context)
        if context is not None:
            arguments["context"] = context
        return arguments

    def _converted(self, step: Step, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self._call.typed:
            try:
                keywords = keywords_for(self._tool, arguments, step.recorder.record.payload)
            except ArgumentError as error:
                raise StepFailed(str(error)) from None
            return with_input(keywords) if self._call.passed_on else keywords
        faults: list[str] = []
        converted = self._tool.parameters.convert(arguments, faults)
        if faults:
            raise StepFailed(
                f"{self._tool.name} was not called: {'; '.join(faults)}. Pass a value of that "
                "type, or change the annotation"
            )
        return converted

    def by_place(self, keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._tool.by_place(keywords, self._call.placed)

    def context(self, step: Step) -> Context:
        context = self._steps.context()
        context["operation_id"] = step.state.asked.operation_id
        return context

    async def context_set(self, step: Step, keywords: dict[str, Any]) -> e.Stored | None:
        context = keywords.get("context")
        return await context.stored(step.values) if isinstance(context, Context) else None

    def state_set(self, keywords: dict[str, Any]) -> e.Stored | None:
        context = keywords.get("context")
        return context.state_change() if isinstance(context, Context) else None

    async def request(self, step: Step) -> e.Stored | None:
        packed = with_secrets(self._call)
        if packed.json == payload_argument(step.recorder.record.payload):
            return None if packed.tree is None else step.values.inline(packed)
        if packed.tree is None and len(packed.json) <= MAX_INLINE_BYTES:
            return step.values.inline(packed)
        return await step.values.store_packed(packed, "the arguments", keep=False)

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
