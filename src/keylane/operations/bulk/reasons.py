"""The words of a preview and of its outcome."""

from collections.abc import Mapping
from typing import Literal

from keylane.messages.bulk import Left, Preview
from keylane.operations.actions import Action

BulkName = Action | Literal["acknowledge"]

_DONE = {
    "retry": "retried",
    "reopen": "reopened",
    "recheck": "checked again",
    "recover": "recovered",
    "cancel": "cancelled",
    "force_cancel": "cancelled",
    "acknowledge": "acknowledged",
    "migrate": "migrated",
    "replan": "replanned",
    "abort": "aborted",
}
_REASONS = {
    "not_failed": "not failed",
    "not_completed": "not completed",
    "not_started": "neither running nor waiting",
    "not_quarantined": "not quarantined",
    "linked": "already retried or reopened",
    "in_doubt": "with an unknown effect that is not safe to repeat (settle it first)",
    "recovered": "already recovered once",
    "ended": "already ended",
    "cancelling": "already being cancelled",
    "resolved": "resolved by a linked run",
    "acknowledged": "already acknowledged",
    "no_alarm": "neither failed nor in need of a person",
}


def preview_of(action: str, counts: Mapping[str, int]) -> Preview:
    """`counts` has the runs that are left for each reason, and the others under ''."""
    matched, applies = sum(counts.values()), counts.get("", 0)
    left = [Left(name, counts[name], text) for name, text in _REASONS.items() if name in counts]
    found = "1 run matches" if matched == 1 else f"{matched:,} runs match"
    message = f"{found}. {applies:,} would be {_DONE[action]}."
    if left:
        message += f" Left: {'; '.join(f'{each.runs:,} {each.explanation}' for each in left)}."
    return Preview(action, matched, applies, left, message)


def outcome_of(action: str, applies: int, done: int, refused: int) -> str:
    words = f"{done:,} of {applies:,} {_DONE[action]}"
    if action in ("cancel", "force_cancel"):
        words += ", or ending once their calls and handlers have"
    rest = applies - done - refused
    notes = [f"{refused:,} refused"] * bool(refused) + [f"{rest:,} to go"] * bool(rest)
    return ". ".join([words, *notes]) + "."
