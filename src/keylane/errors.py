"""Keylane's own failures, which are shown as a message, and those that users' code raises."""

from typing import Any

from keylane.scrubbing import scrub


class KeylaneError(Exception):
    """A failure with a known cause. Its text says what happened, where, and what to do next."""

    exit_status = 1

    def __str__(self) -> str:
        return scrub(super().__str__())


class UsageError(KeylaneError):
    """A wrong argument, setting or project file."""

    exit_status = 2


class Unreachable(KeylaneError):
    """Kafka, PostgreSQL or the artifact store does not answer, or a client's node."""

    idempotency_key: str | None = None  # with which a client's call can safely be repeated


class Mismatch(KeylaneError):
    """The environment's stores do not belong together, so nothing may act on them."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason} Check this process's addresses and KEYLANE_ENVIRONMENT. After a restore or "
            "a loss, stop every process and run `keylane recover`."
        )


class NotFound(KeylaneError):
    """No run, token, agent or other record has that name."""


class Conflict(KeylaneError):
    """The record is not in a state that allows the action, as when a token was already used."""


class NotAllowed(KeylaneError):
    """A client's token is not valid, or may not do that."""


class StillRunning(KeylaneError, TimeoutError):
    """A client's `timeout` has passed with no result. The run goes on."""

    def __init__(self, run_id: str, cause: str = "") -> None:
        super().__init__(f"The run {run_id} has given no result in time. {cause}".strip())
        self.run_id, self._cause = run_id, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run_id, self._cause)


class ArgumentError(ValueError):
    """The arguments do not fit the tool. The text tells a model how to correct them."""


class TransientError(Exception):
    """Raised by a tool: nothing happened, and another attempt may work."""

    def __init__(self, *args: object, retry_after: float | None = None) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class PermanentError(Exception):
    """Raised by a tool: nothing happened, and another attempt would fail too."""


class StopProcessing(Exception):
    """Raised by middleware, a hook or a tool to complete the run with this response.

    With `publish_outbound=False`, no outbound connector writes the run's result.
    """

    publish_outbound = True

    def __init__(self, response: Any = None, publish_outbound: bool = True) -> None:
        super().__init__()
        self.publish_outbound = publish_outbound
        self.response = response


class AbortTool(Exception):
    """Raised by a `before` hook to skip the tool and use this result instead."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()
        self.result = result


class StepFailed(Exception):
    """Raised in a workflow by a step that failed for good."""


class Rejected(Exception):
    """Raised in a workflow by an approval that was refused or has expired."""


class WaitTimeout(Exception):
    """Raised in a workflow by a signal that did not come in time."""
