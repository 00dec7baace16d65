"""The text that a model is given: the system prompt."""

import re
from collections.abc import Mapping
from typing import Any

from keylane.agents.context import Context, ContextWithState
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.journal.values import as_json, encode
from keylane.lanes.keys import DotPath

_PLACEHOLDER = re.compile(r"\{([^{}\s]+)\}")


def as_text(value: Any, what: str) -> str:
    return value if isinstance(value, str) else encode(value, what).decode()


def fill(template: str, context: Mapping[str, Any]) -> str:
    """In one pass, so that braces in a value are never filled in their turn."""

    def value(found: re.Match[str]) -> str:
        return as_text(context[found[1]], "the context") if found[1] in context else found[0]

    return _PLACEHOLDER.sub(value, template)


def named_in(template: str, context: Context) -> dict[str, Any]:
    """The context as JSON, with the parts of a state that the template names, as `{state.cart}`."""
    fields: dict[str, Any] = as_json(context.whole())
    for name in _PLACEHOLDER.findall(template) if isinstance(context, ContextWithState) else ():
        if name.startswith("state."):
            fields[name] = DotPath(name).find(fields)
    return fields


class Instructions:
    """The system prompt, as the context stood when this was made."""

    def __init__(self, steps: Steps, output_schema: dict[str, Any] | None) -> None:
        self._steps = steps
        self._schema = output_schema
        self._text = self._filled(steps.context())

    def _filled(self, context: Context) -> str | None:
        template = self._steps.agent.spec.system_prompt or ""
        fields = named_in(template, context)
        if "{payload}" in template:  # as in the message
            fields["payload"] = self._steps.content()["parts"][0]["text"]
        prompt = self._steps.headers.removed(fill(template, fields))
        return "\n\n".join(filter(None, (prompt, _json_instruction(self._schema)))) or None

    async def text(self, step: Step, retrying: bool) -> str | None:
        if not (retrying and self._steps.agent.spec.retry_options.rerun_middleware):
            return self._text
        context = self._steps.context()
        await self._steps.rerun_middleware(step, context)
        return self._filled(context)


def _json_instruction(schema: dict[str, Any] | None) -> str:
    if schema is None:
        return ""
    text = as_text(schema, "the output schema")
    return f"Give your final answer as JSON alone, which must fit this JSON Schema:\n{text}"
