"""The fields of agent and connector files, with their defaults and limits."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from keylane.messages.commands import OnConflict
from keylane.project.conditions import Condition

_TEN_YEARS = 10 * 365 * 86400  # any duration must still give a date when added to the time
_ON = {"true", "yes", "on"}
_OFF = {"false", "no", "off"}


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {expected}")
        return text

    return AfterValidator(check)


def _condition_over(*roots: str) -> AfterValidator:
    return AfterValidator(lambda text: Condition(text, roots).text)


def _dot_path(path: str) -> str:
    if "" in path.split(".") or path != path.strip():
        raise ValueError(f"{path!r} is not a dot path such as order.id")
    if re.search(r"^\$\.|\[\d+\]", path):
        raise ValueError(f"{path!r} is not a dot path: write order.id, or items.0 for a list item")
    return path


def _session_key(path: str) -> str:
    if not path.startswith(("input.", "context.")):
        raise ValueError(f"{path!r} must start with `input.` or `context.`")
    return path


def _switch(value: Any) -> Any:
    """A section may be given as `true`, for its defaults, or as `false`."""
    word = str(value).lower() if isinstance(value, str | bool) else None
    return {} if word in _ON else None if word in _OFF else value


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple | dict) else [value]


Seconds = Annotated[float, Field(ge=0, le=_TEN_YEARS)]
PositiveSeconds = Annotated[float, Field(gt=0, le=_TEN_YEARS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Text = Annotated[str, Field(min_length=1)]
DotPath = Annotated[str, AfterValidator(_dot_path)]
AgentName = Annotated[
    str, _matching(r"[a-z0-9-]{1,100}", "a name of up to 100 lower-case letters, digits or hyphens")
]
ModelName = Annotated[str, _matching(r"[^/\s]+/\S+", "of the form provider/model-id")]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]
HostName = Annotated[
    str,
    _matching(r"[\w-]+(\.[\w-]+)*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", "a bare host name"),
    AfterValidator(str.lower),
]
Topic = Annotated[
    str, _matching(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}", "a topic name of letters, digits, . _ or -")
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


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
    condition: Annotated[str, _condition_over("context", "input")] | None = None


class ApprovalRule(Section):
    reference: str
    condition: Annotated[str, _condition_over("param", "context")] | None = None


class Concurrency(Section):
    key: DotPath
    on_conflict: OnConflict = "queue"


class RetryOptions(Section):
    attempts: Annotated[int, Field(ge=1, le=10)] = 3
    initial_delay: Seconds = 10
    max_delay: Seconds = 30
    attempt_timeout: PositiveSeconds = 120
    rerun_middleware: bool = False


class SessionSpec(Section):
    key: Annotated[DotPath, AfterValidator(_session_key)] | None = None
    ttl: Annotated[float, Field(ge=60, le=_TEN_YEARS)] | None = None
    history: bool = True
    browser: bool = True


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


class Health(Section):
    deliverable: str | None = None
    stuck_after: PositiveSeconds = 300


class Browser(Section):
    allow_hosts: tuple[HostName, ...] = ()


class AgentSpec(Section):
    version: str = "1.0"
    name: AgentName
    renamed_from: Annotated[tuple[AgentName, ...], BeforeValidator(_one_or_more)] = ()
    description: str
    type: Literal["llm", "tool", "sequential", "workflow"] = "llm"
    tool_name: str | None = None
    workflow: str | None = None
    agents: tuple[str, ...] = ()
    model: ModelName | None = None
    fallback_model: ModelName | None = None
    system_prompt: str | None = None
    tools: tuple[Annotated[ToolRule, BeforeValidator(_parse_rule)], ...] = ()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_iterations: PositiveCount = 100
    output_schema: str | None = None
    timeout: Annotated[float, Field(ge=5, le=_TEN_YEARS)] | None = None
    cancel_timeout: PositiveSeconds = 300
    on_deploy: Literal["quarantine", "replay"] = "quarantine"
    isolation: Literal["thread", "process"] = "thread"
    max_concurrent_runs: PositiveCount = 1
    concurrency: Concurrency | None = None
    retry_options: RetryOptions = RetryOptions()
    session: Annotated[SessionSpec | None, BeforeValidator(_switch)] = None
    context_compression: Annotated[
        ContextCompression | None, BeforeValidator(_switch), AfterValidator(_if_enabled)
    ] = None
    approval: Approval | None = None
    secrets: tuple[Variable, ...] = ()
    health: Health = Health()
    browser: Browser = Browser()


class ConnectorConfig(Section):
    topic: Topic
    auto_offset_reset: Literal["latest", "earliest"] = "latest"
    group_id: str | None = None


class ConnectorSpec(Section):
    name: Annotated[str, _matching(r"[^\x00-\x1f]{1,255}", "one line of up to 255 characters")]
    type: Literal["kafka"] = "kafka"
    mode: Literal["inbound", "outbound"]
    connection: str | None = None
    config: ConnectorConfig
    agents: Annotated[tuple[str, ...], Field(min_length=1)]
    when: Annotated[str, _condition_over("input")] | None = None
    event_id: DotPath | None = None
    dedupe_for: Seconds = 86400
    statuses: Annotated[
        tuple[Literal["completed", "failed", "cancelled"], ...], Field(min_length=1)
    ] = ("completed",)
