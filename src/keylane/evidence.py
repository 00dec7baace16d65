"""How users' code says that a run advances, and that it delivered, and what a guardrail found."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

progress_listener: ContextVar[Callable[[str, object], None] | None] = ContextVar(
    "progress_listener", default=None
)


def progress(milestone: str, value: object) -> None:
    """Report that the current call has advanced. Outside a run this does nothing.

    Only a pair that the run has not reported before counts. A value that is not a number is
    reported by a salted digest. Calls are throttled, so it may be called in a tight loop.
    """
    if listener := progress_listener.get():
        listener(milestone, value)


@dataclass(frozen=True)
class Checked:
    """What a deliverable check may return in place of a bool.

    `evidence` is a digest, id or version, and is published, less any secret. Give `confidence`,
    from 0 to 1, only for a model's judgement: it labels the check as one.
    """

    passed: bool
    evidence: str | None = None
    confidence: float | None = None


@dataclass(frozen=True)
class GuardrailResult:
    """What a custom guardrail's `check` returns.

    `message` is the response of a run that it blocks, unless the rule has a `rejection_message`.
    `details` are kept with the step.
    """

    passed: bool
    message: str | None = None
    details: dict[str, Any] | None = None
