"""What may be done about a call of unknown outcome. Unknown is never permission to retry."""

from typing import Literal

from keylane.messages import verdicts
from keylane.project.tools import Safety

Doubt = Literal["cut_off", "raised"]
# Under `operator` the step waits for one. Under `fail` it fails, and one still gets the effect.
Remedy = Literal["again", "reconcile", "operator", "fail"]

# From the least strict to the most.
REMEDIES: dict[Safety, dict[Doubt, Remedy]] = {
    "read_only": {"cut_off": "again", "raised": "again"},
    "idempotent": {"cut_off": "again", "raised": "again"},
    "reconcile": {"cut_off": "reconcile", "raised": "reconcile"},
    "undeclared": {"cut_off": "operator", "raised": "fail"},
}
_BY_STRICTNESS = list(REMEDIES)
_IN_A_RETRY: dict[Remedy, verdicts.Remedy] = {"again": "retry", "reconcile": "reconcile_first"}

NOT_RETRIED = "Its effect is unknown, so it was not retried: see `keylane effects list`."
WHAT_TO_DECLARE = (
    " To make retries safe, declare @tool(read_only=True), @tool(idempotent=True) or "
    "@tool(reconcile=...), or raise TransientError when nothing happened."
)


def stricter(attempted: Safety, deployed: Safety) -> Safety:
    """The declaration that applies when a deploy has changed it since the attempt."""
    strictest = max(attempted, deployed, key=_BY_STRICTNESS.index)
    if strictest == "reconcile" and deployed != "reconcile":
        return "undeclared"  # the function that could have told is gone
    return strictest


def remedy_by_retry(safety: Safety | None) -> verdicts.Remedy | None:
    """How a retry of the run would settle the effect. None if only an operator can."""
    return _IN_A_RETRY.get(REMEDIES[safety or "undeclared"]["raised"])


def backoff(failures: int, initial: float, longest: float, retry_after: float | None) -> float:
    """Seconds before the next attempt. The destination's own wish is never cut short."""
    return max(min(initial * 2.0 ** (failures - 1), longest), retry_after or 0)
