"""What a request asks for besides its messages: tools, a schema, limits, reasoning and caching."""

from typing import Any, cast

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP as BUDGETS
from pydantic_ai.settings import ModelSettings, ThinkingEffort, ThinkingLevel
from pydantic_ai.tools import ToolDefinition

from keylane.agents.llm.wire.target import Target
from keylane.messages.conversations import Request

_NO_TIMEOUT = 86400.0  # `attempt_timeout` is applied by the step
_EFFORTS: tuple[ThinkingEffort, ...] = ("xhigh", "high", "medium", "low", "minimal")
_THINKING_SHARE = 0.75  # of `max_tokens`, at most, so that there is room to answer


def parameters_for(target: Target, request: Request) -> ModelRequestParameters:
    tools = [
        ToolDefinition(name=t.name, description=t.description, parameters_json_schema=t.schema)
        for t in request.tools
    ]
    schema = request.output_schema
    # A model that is constrained to a schema cannot call tools, so then only the prompt asks.
    constrained = schema and schema.get("type") == "object" and not tools
    if schema and constrained and target.profile.get("supports_json_schema_output"):
        output = OutputObjectDefinition(json_schema=schema, name="output")
        return ModelRequestParameters(output_mode="native", output_object=output)
    return ModelRequestParameters(function_tools=tools)


def settings_for(target: Target, request: Request) -> ModelSettings:
    settings: dict[str, Any] = {} if target.api == "bedrock" else {"timeout": _NO_TIMEOUT}
    claude = "claude" in target.model_id.lower()
    if request.max_tokens is not None:
        settings["max_tokens"] = request.max_tokens
    if (thinking := _thinking(target, request, claude)) is not None:
        settings["thinking"] = thinking
    if request.temperature is not None and not (claude and thinking):  # it would refuse both
        settings["temperature"] = request.temperature
    # The others cache without being asked. pydantic-ai knows which of Bedrock's models can.
    if target.api in ("anthropic", "bedrock") or (target.api == "openrouter" and claude):
        settings["cache"] = True
    if target.api == "openrouter":  # an error that cut a reply short is a field of its choice
        settings["openai_include_unmapped_response_data"] = True
    return cast(ModelSettings, settings)


def _thinking(target: Target, request: Request, claude: bool) -> ThinkingLevel | None:
    effort, profile = request.reasoning_effort, target.profile
    if effort == "auto":
        return None
    if effort == "off":
        return False
    adaptive = profile.get("anthropic_supports_adaptive_thinking") or profile.get(
        "bedrock_supports_adaptive_thinking"
    )
    limit = request.max_tokens or profile.get("anthropic_max_output_tokens")
    if adaptive or not (claude and limit):
        return effort
    # An older Claude thinks within a budget, and refuses one that `max_tokens` does not hold.
    lower = _EFFORTS[_EFFORTS.index(effort) :]
    return next((each for each in lower if BUDGETS[each] <= limit * _THINKING_SHARE), None)
