"""A schedule's tick as an event: its payload, and the ids by which it is known again."""

from hashlib import blake2b

import msgspec

from keylane.clock import SECOND
from keylane.ids import first_id_at
from keylane.lanes.keys import event_id_digest
from keylane.lanes.payloads import Payload
from keylane.project.schedules.fields import ScheduleSpec


def tick_payload(spec: ScheduleSpec, at: int) -> Payload:
    """No record carried it, so it has no `_kafka`."""
    config = spec.config
    text = msgspec.json.encode(
        {
            "trigger": "cron",
            "schedule": config.schedule,
            "triggered_at": spec.cron.local(at).isoformat(),
            **({"prompt": config.prompt} if config.prompt else {}),
            **config.payload,
        }
    )
    payload = Payload(text, {}, len(text))
    payload.text = text
    del payload.value["_kafka"]
    return payload


def tick_event_id(schedule: str, at: int) -> str:
    return event_id_digest(f"{schedule}@{at}".encode())


def tick_run_id(schedule: str, agent: str, at: int, now: int) -> str:
    """It sorts by `now`, like any run id, and names its tick, as a result does not.

    `agent` is the name that the agent first had.
    """
    return first_id_at(now) + _mark(schedule, agent, at)


def renewed(run_id: str, now: int) -> str:
    """Another id for a run of the same tick."""
    return first_id_at(now) + run_id[14:]


def claimed_tick(run_id: str) -> int:
    """The tick that it names, if it is a tick's at all."""
    return int(run_id[14:23], 16) * SECOND


def is_run_of(run_id: str, schedule: str, agent: str) -> bool:
    return run_id[14:] == _mark(schedule, agent, claimed_tick(run_id))


def _mark(schedule: str, agent: str, at: int) -> str:
    digest = blake2b(f"{agent}/{schedule}@{at}".encode(), digest_size=5, person=b"tick")
    return f"{at // SECOND:09x}{digest.hexdigest()[:9]}"
