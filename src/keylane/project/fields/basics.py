"""The types of value that fields have, and the base of every section."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    model_validator,
)

from keylane.project.conditions import Condition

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
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
