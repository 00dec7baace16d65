"""Time as Keylane stores it: whole microseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def now() -> int:
    return time.time_ns() // 1000


def to_datetime(at: int) -> datetime:
    return _EPOCH + _MICROSECOND * at


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def uptime() -> float:
    """Unlike `time.monotonic`, on Linux this goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
