"""The fields of agent and connector files, with their defaults and limits."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from keylane.messages.commands import OnConflict
from keylane.messages.conversations import ReasoningEffort
from keylane.project.fields.basics import (
    TEN_YEARS,
    AgentName,
    Count,
    DotPath,
    HostName,
    ModelName,
    PositiveCount,
    PositiveSeconds,
    RateLimit,
    Seconds,
    Section,
    Text,
    Variable,
    condition_over,
    one_or_more,
    switch,
)
from keylane.project.fields.guardrails import Guardrails
from keylane.project.fields.mcp import McpServers

MAX_WAIT_WITHOUT_DEBOUNCE = 30
_BUDGETS: dict[ReasoningEffort, int] = {
    "xhigh": 32768,
    "high": 16384,
    "medium": 10000,
    "low": 2048,
    "minimal": 1,
    "off": 0,
}


def _session_key(path: str) -> str:
    if not path.startswith(("input.", "context.")):
        raise ValueError(f"{path!r} must start with `input.` or `context.`")
    return path


def _priority_path(path: str) -> str:
    if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?", path):
        raise ValueError(
            f"{path} is a number, but this takes the path to a number in each event, such as "
            "customer.tier; it orders one agent's runs"
        )
    return path


def _parse_rule(entry: Any) -> Any:
    """Reads `- reference` and `- reference: condition`."""
    if isinstance(entry, str):
        return {"reference": entry}
    if isinstance(entry, dict) and len(entry) == 1:
        [(reference, condition)] = entry.items()
        if isinstance(condition, str):
            return {"reference": reference, "condition": condition}
    if isinstance(entry, Section):
        return entry
    raise ValueError("write `- module.function` or `- module.function: condition`")


class ToolRule(Section):
    reference: str
    condition: Annotated[str, condition_over("context", "input")] | None = None


class ApprovalRule(Section):
    reference: str
    condition: Annotated[str, condition_over("param", "context")] | None = None


class Concurrency(Section):
    key: DotPath
    on_conflict: OnConflict = "queue"
    debounce: Seconds = 0
    max_wait: PositiveSeconds | None = None
    restart: bool = False
    max_events: Annotated[int, Field(ge=1, le=10_000)] = 100

    @property
    def longest_wait(self) -> float:
        return self.max_wait or 10 * self.debounce or MAX_WAIT_WITHOUT_DEBOUNCE


class Tenant(Section):
    key: DotPath
    max_concurrent_runs: PositiveCount | None = None
    rate_limit: RateLimit | None = None


class RetryOptions(Section):
    attempts: Annotated[int, Field(ge=1, le=10)] = 3
    initial_delay: Seconds = 10
    max_delay: Seconds = 30
    attempt_timeout: PositiveSeconds = 120
    rerun_middleware: bool = False


class SessionSpec(Section):
    key: Annotated[DotPath, AfterValidator(_session_key)] | None = None
    ttl: Annotated[float, Field(ge=60, le=TEN_YEARS)] | None = None
    scope: AgentName | None = None
    history: bool = True
    browser: bool = True

    @property
    def payload_path(self) -> str | None:
        """Where the payload has the key, unless code puts that in the context."""
        for root in ("input.", "context.payload."):
            if self.key and self.key.startswith(root):
                return self.key.removeprefix(root)
        return None


class StateSpec(Section):
    ttl: PositiveSeconds | None = None


class SessionHistory(Section):
    interval: PositiveCount | None = None
    keep_recent_runs: Count = 1


class ContextCompression(Section):
    enabled: bool = True
    model: ModelName | None = None
    keep_recent_messages: Count = 8
    max_prompt_tokens: PositiveCount | None = None
    session_history: SessionHistory = SessionHistory()


def _if_enabled(section: ContextCompression | None) -> ContextCompression | None:
    return section if section and section.enabled else None


class Approval(Section):
    tools: tuple[Annotated[ApprovalRule, BeforeValidator(_parse_rule)], ...] = ()
    timeout: PositiveSeconds = 3600
    message: str | None = None
    on_rejection: Literal["fail", "continue"] = "fail"
    owner: Text = "anyone"
    notify: str | None = None
    wait: bool = True

    @property
    def fails_linked_run(self) -> bool:
        """A rejection does so only if the file says so: the model is there to report it."""
        return self.on_rejection == "fail" and "on_rejection" in self.model_fields_set


class Health(Section):
    deliverable: str | None = None
    stuck_after: PositiveSeconds = 300


class Browser(Section):
    allow_hosts: tuple[HostName, ...] = ()


class AgentSpec(Section):
    version: str = "1.0"
    name: AgentName
    renamed_from: Annotated[tuple[AgentName, ...], BeforeValidator(one_or_more)] = ()
    description: str
    type: Literal["llm", "tool", "sequential", "workflow"] = "llm"
    tool_name: str | None = None
    workflow: str | None = None
    agents: tuple[str, ...] = ()
    model: ModelName | None = None
    fallback_model: ModelName | None = None
    system_prompt: str | None = None
    tools: tuple[Annotated[ToolRule, BeforeValidator(_parse_rule)], ...] = ()
    discoverable_tools: tuple[Annotated[ToolRule, BeforeValidator(_parse_rule)], ...] = ()
    mcp_servers: McpServers = ()
    guardrails: Guardrails | None = None
    reasoning_effort: ReasoningEffort = "auto"
    reasoning_budget: Count | None = None
    max_tokens: PositiveCount | None = None
    max_cost: Annotated[float, Field(gt=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_iterations: PositiveCount = 100
    output_schema: str | None = None
    timeout: Annotated[float, Field(ge=5, le=TEN_YEARS)] | None = None
    cancel_timeout: PositiveSeconds = 300
    on_deploy: Literal["quarantine", "replay"] = "quarantine"
    isolation: Literal["thread", "process"] = "thread"
    max_concurrent_runs: PositiveCount = 1
    concurrency: Concurrency | None = None
    rate_limit: RateLimit | None = None
    priority: Annotated[DotPath, AfterValidator(_priority_path)] | None = None
    tenant: Tenant | None = None
    subject: DotPath | None = None
    retry_options: RetryOptions = RetryOptions()
    session: Annotated[SessionSpec | None, BeforeValidator(switch)] = None
    state: Annotated[StateSpec | None, BeforeValidator(switch)] = None
    context_compression: Annotated[
        ContextCompression | None, BeforeValidator(switch), AfterValidator(_if_enabled)
    ] = None
    approval: Approval | None = None
    secrets: tuple[Variable, ...] = ()
    health: Health = Health()
    browser: Browser = Browser()

    @property
    def effort(self) -> ReasoningEffort:
        """A budget stands for the highest effort that it covers."""
        if self.reasoning_budget is None or self.reasoning_effort != "auto":
            return self.reasoning_effort
        return next(it for it, tokens in _BUDGETS.items() if tokens <= self.reasoning_budget)

    @property
    def collects(self) -> bool:
        return self.concurrency is not None and self.concurrency.on_conflict == "collect"
