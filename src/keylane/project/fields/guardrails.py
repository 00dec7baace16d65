"""The `guardrails` section. `guardrail_linking` checks that a rule's fields suit its type."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from keylane.project.connic import unsupported
from keylane.project.fields.basics import ModelName, Section, Text, matching, one_or_more

MAX_MESSAGE_LENGTH = 4000

Direction = Literal["input", "output"]
Entity = Literal["email", "phone", "ssn", "credit_card", "iban", "ip_address", "api_key"]
Category = Literal[
    "hate",
    "harassment",
    "self_harm",
    "violence",
    "sexual",
    "illegal_activity",
    "dangerous_instructions",
]
RuleType = Literal[
    "regex",
    "pii",
    "pii_leakage",
    "system_prompt_leakage",
    "data_exfiltration",
    "custom",
    "prompt_injection",
    "moderation",
    "topic_restriction",
    "relevance",
]


class Terms(NamedTuple):
    only: Direction | None
    fields: tuple[str, ...]  # of `config`, apart from those that every type has


COMMON_FIELDS = ("rejection_message", "fail_run", "provider")
TYPES: dict[RuleType, Terms] = {
    "regex": Terms(None, ("patterns",)),
    "pii": Terms("input", ("entities",)),
    "pii_leakage": Terms("output", ("entities",)),
    "system_prompt_leakage": Terms("output", ("similarity_threshold",)),
    "data_exfiltration": Terms("output", ("allowed_domains",)),
    "custom": Terms(None, ()),
    "prompt_injection": Terms("input", ("model", "sensitivity")),
    "moderation": Terms(None, ("model", "categories")),
    "topic_restriction": Terms(
        "input", ("model", "allowed_topics", "blocked_topics", "off_topic_message")
    ),
    "relevance": Terms("output", ("model", "context")),
}


def _pattern(pattern: str) -> str:
    import regex  # slow to import, and most projects have no pattern

    if "\b" in pattern:
        raise ValueError(r"in double quotes, YAML reads \b as a backspace; use single quotes")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


def _domain(text: str) -> str:
    domain = text.strip().lower().removeprefix("*.").strip(".")
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", domain):
        raise ValueError(f"{text!r} is not a bare domain, such as example.com")
    return domain


def _provider(name: str) -> str:
    if name.lower() != "default":
        raise ValueError(f"{unsupported(f'provider: {name}')}, and name a judge with `model`")
    return "default"


def _bare_pattern(entry: Any) -> Any:
    return {"pattern": entry} if isinstance(entry, str) else entry


Message = Annotated[str, Field(min_length=1, max_length=MAX_MESSAGE_LENGTH)]
_listed = BeforeValidator(one_or_more)
_filled = Field(min_length=1)


class Pattern(Section):
    pattern: Annotated[Text, AfterValidator(_pattern)]
    message: Message | None = None


class Config(Section):
    rejection_message: Message | None = None
    fail_run: bool = False
    provider: Annotated[str, AfterValidator(_provider)] = "default"
    patterns: tuple[Annotated[Pattern, BeforeValidator(_bare_pattern)], ...] = ()
    entities: Annotated[tuple[Entity, ...], _filled, _listed] = ()
    similarity_threshold: Annotated[float, Field(ge=0, le=1)] = 0.6
    allowed_domains: Annotated[tuple[Annotated[str, AfterValidator(_domain)], ...], _listed] = ()
    model: ModelName | None = None
    sensitivity: Literal["low", "medium", "high"] = "medium"
    categories: Annotated[tuple[Category, ...], _filled, _listed] = get_args(Category)
    allowed_topics: Annotated[tuple[Text, ...], _listed] = ()
    blocked_topics: Annotated[tuple[Text, ...], _listed] = ()
    off_topic_message: Message | None = None
    context: str | None = None


RuleName = Annotated[
    str, matching(r"[\w-][\w .-]{0,99}", "a name of up to 100 letters, digits, spaces, . _ or -")
]


class Rule(Section):
    type: RuleType
    name: RuleName | None = None
    mode: Literal["block", "warn", "redact"] = "block"
    config: Config = Config()

    @property
    def is_judge(self) -> bool:
        return "model" in TYPES[self.type].fields

    @property
    def entities(self) -> tuple[Entity, ...]:
        usual = get_args(Entity) if self.type == "pii" else ("ssn", "credit_card", "api_key")
        return self.config.entities or usual


class Guardrails(Section):
    input: tuple[Rule, ...] = ()
    output: tuple[Rule, ...] = ()
    run_after_on_block: bool = True

    def rules(self, direction: Direction) -> dict[str, Rule]:
        """By name, in the order that they run. Judges go last, so they see only redacted text."""
        written = self.input if direction == "input" else self.output
        named: dict[str, Rule] = {}
        for number, rule in enumerate(written, 1):
            name = rule.name or rule.type
            named[f"{name} #{number}" if name in named else name] = rule
        return dict(sorted(named.items(), key=lambda entry: entry[1].is_judge))

    def judge_models(self, model: str | None, fallback: str | None) -> Iterator[str]:
        """Given those of the agent."""
        for rule in (*self.input, *self.output):
            if rule.is_judge:
                own = rule.config.model
                yield from filter(None, (own,) if own else (model, fallback))
