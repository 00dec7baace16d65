"""What the aggregator keeps of a run whose record was erased."""

from collections.abc import Iterable

from keylane.health.evidence import NO_REMEDY, Evidence
from keylane.messages.receipts import Receipt, Status


def is_among(receipts: Iterable[Receipt]) -> bool:
    return any(type(each) is Status and each.erased for each in receipts)


def without_content(evidence: Evidence) -> Evidence:
    """Its end, and its effects while one of them is unsettled. No text that its code gave."""
    kept = Evidence(evidence.latest_at, evidence.heard_at, evidence.status, evidence.status_at)
    if evidence.effects and evidence.effects.open():
        for fact in evidence.effects.detailed.values():
            fact.evidence, fact.caution = "", NO_REMEDY  # it cannot be retried
        kept.effects, kept.acknowledged = evidence.effects, evidence.acknowledged
    return kept
