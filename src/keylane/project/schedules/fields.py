"""The fields of a schedule's file, with their defaults and limits."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from keylane.project.fields.basics import TEN_YEARS, Section, Text
from keylane.project.fields.connectors import Name
from keylane.project.schedules.cron import Cron, checked_expression, checked_zone

CatchUp = Literal["latest", "all", "none"]


def _fields(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("expected fields, as in `{days: 7}`; for a text, use `config.prompt`")
    return value


class ScheduleConfig(Section):
    schedule: Annotated[str, AfterValidator(checked_expression)]
    timezone: Annotated[str, AfterValidator(checked_zone)] = "UTC"
    payload: Annotated[dict[str, Any], BeforeValidator(_fields)] = Field(default_factory=dict)
    prompt: Text | None = None
    catch_up: CatchUp = "latest"
    missed_after: Annotated[float, Field(ge=1, le=TEN_YEARS)] = 60


class ScheduleSpec(Section):
    name: Name
    type: Literal["cron"]
    mode: Literal["inbound"] = "inbound"
    config: ScheduleConfig
    agents: Annotated[tuple[str, ...], Field(min_length=1)]

    @property
    def cron(self) -> Cron:
        return Cron(self.config.schedule, self.config.timezone)
