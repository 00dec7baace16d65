"""How a consumer takes part in its group."""

from typing import Any

from keylane.settings import Settings

_USUAL_MIN_SESSION = 6.0


class Membership:
    """A dead member's partitions move well within a lease, if the broker allows that."""

    def __init__(self, settings: Settings) -> None:
        self._session_timeout = min(max(settings.lease_seconds * 0.6, 2), 45)

    def options(self) -> dict[str, Any]:
        return {
            "partition_assignment_strategy": "cooperative-sticky",
            "session_timeout_ms": round(self._session_timeout * 1000),
            "heartbeat_interval_ms": 400,  # members learn of a rebalance from a heartbeat
            "auto_offset_reset": "error",
        }

    def lengthen_session(self) -> None:
        self._session_timeout = max(_USUAL_MIN_SESSION, self._session_timeout * 1.5)
