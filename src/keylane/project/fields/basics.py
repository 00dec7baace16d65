"""The types of value that fields have, and the base of every section."""

import re
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from keylane.project.conditions import Condition
from keylane.rates import parse_rate

TEN_YEARS = 10 * 365 * 86400  # any duration must still give a date when added to the time
_ON = {"true", "yes", "on"}
_OFF = {"false", "no", "off"}


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {expected}")
        return text

    return AfterValidator(check)


def condition_over(*roots: str) -> AfterValidator:
    return AfterValidator(lambda text: Condition(text, roots).text)


def is_http_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        addressed = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(addressed) and text.isprintable()


def _dot_path(path: str) -> str:
    if "" in path.split(".") or path != path.strip():
        raise ValueError(f"{path!r} is not a dot path such as order.id")
    if re.search(r"^\$\.|\[\d+\]", path):
        raise ValueError(f"{path!r} is not a dot path: write order.id, or items.0 for a list item")
    return path


def switch(value: Any) -> Any:
    """A section may be given as `true`, for its defaults, or as `false`."""
    word = str(value).lower() if isinstance(value, str | bool) else None
    return {} if word in _ON else None if word in _OFF else value


def one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple | dict) else [value]


Seconds = Annotated[float, Field(ge=0, le=TEN_YEARS)]
PositiveSeconds = Annotated[float, Field(gt=0, le=TEN_YEARS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Text = Annotated[str, Field(min_length=1)]
DotPath = Annotated[str, AfterValidator(_dot_path)]
RateLimit = Annotated[str, BeforeValidator(lambda text: str(parse_rate(text)))]
AgentName = Annotated[
    str, matching(r"[a-z0-9-]{1,100}", "a name of up to 100 lower-case letters, digits or hyphens")
]
ModelName = Annotated[str, matching(r"[^/\s]+/\S+", "of the form provider/model-id")]
Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]
HostName = Annotated[
    str,
    matching(r"[\w-]+(\.[\w-]+)*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", "a bare host name"),
    AfterValidator(str.lower),
]
Topic = Annotated[
    str, matching(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}", "a topic name of letters, digits, . _ or -")
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, data: Any) -> Any:
        """An empty field has its default, and an enumerated value may be in any letter case."""
        if not isinstance(data, dict):
            return data
        choices = _choices(cls)
        return {
            name: _spelled(value, choices[name]) if choices.get(name) else value
            for name, value in data.items()
            if value is not None or name not in choices
        }


@cache
def _choices(section: type[Section]) -> dict[str, dict[str, str]]:
    return {name: _choices_in(field.annotation) for name, field in section.model_fields.items()}


def _choices_in(annotation: Any) -> dict[str, str]:
    """The values that a type enumerates, by their lower-case forms."""
    if get_origin(annotation) is Literal:
        return {each.lower(): each for each in get_args(annotation) if isinstance(each, str)}
    return {k: v for inner in get_args(annotation) for k, v in _choices_in(inner).items()}


def _spelled(value: Any, choices: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_spelled(each, choices) for each in value]
    return choices.get(value.lower(), value) if isinstance(value, str) else value
