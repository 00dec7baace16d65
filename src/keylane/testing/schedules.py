"""A schedule's tick in a test."""

from datetime import datetime
from zoneinfo import ZoneInfo

from keylane.clock import from_datetime
from keylane.errors import NotFound, UsageError
from keylane.lanes.payloads import Payload
from keylane.lanes.ticks import tick_payload
from keylane.project.problems import suggestion
from keylane.project.schedules.fields import ScheduleSpec
from keylane.testing.environment import Environment


def tick_of(
    environment: Environment, name: str, at: datetime | str | None
) -> tuple[ScheduleSpec, Payload]:
    project = environment.project
    specs = {spec.name: spec for spec in project.schedules}
    if not (spec := specs.get(name)):
        raise NotFound(f"{project.directory} has no schedule {name!r}{suggestion(name, specs)}")
    start = environment.memory.now() if at is None else _time(at, spec.config.timezone)
    return spec, tick_payload(spec, spec.cron.next_after(start - 1))


def _time(at: datetime | str, zone: str) -> int:
    try:
        moment = at if isinstance(at, datetime) else datetime.fromisoformat(str(at))
    except ValueError:
        raise UsageError(f"{at!r} is not a time such as 2027-03-28T02:30.") from None
    return from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(zone)))
