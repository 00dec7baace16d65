"""Puts right the verdicts that an earlier release has given, before an upgrade or during it."""

import msgspec

from keylane.clock import from_datetime
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Change, as_text
from keylane.journal.effects import remedy_by_retry
from keylane.messages.receipts import Status
from keylane.messages.verdicts import Verdict
from keylane.operations.clearing.chains import read_chain, resolution_receipt
from keylane.operations.queries import apply, rows_of
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

BATCH = 500


def correct_verdicts(db: Database) -> None:
    """Repeat receipts that an earlier release's aggregator took without understanding them.

    It knew no resolution, and took no judgement for the answer to a promised check.
    """
    receipts = [
        resolution_receipt(row.agent, row.run_id, *row[2:])
        for row in rows_of(db, "unreported_resolutions")
    ]
    for (body,) in rows_of(db, "misjudged_checks"):
        verdict = msgspec.json.decode(body, type=Verdict)
        seen = verdict.evidence
        if seen.status_at and seen.deliverable and seen.expects == (seen.deliverable.check,):
            builder = ReceiptBuilder(verdict.workflow_id, verdict.run_id)
            receipts.append(builder.send(Status, from_datetime(seen.status_at), status=seen.status))
    for start in range(0, len(receipts), BATCH):
        apply(db, Change("", outgoing=receipts[start : start + BATCH]))


def advise_effects(db: Database) -> None:
    """Give their remedies to the effects that an earlier release's workers left unknown."""
    for token, run_id, opened_at in rows_of(db, "unadvised_effects", limit=2 * BATCH):
        remedy, receipts = None, []
        for run in read_chain(db, run_id)[:1]:
            for step in (each for each in run.steps if each.effect_token == token):
                if remedy := remedy_by_retry(step.safety):
                    builder = ReceiptBuilder(run.event.agent, run_id)
                    # Just after the run's own receipt, and before whatever settles it.
                    receipts.append(builder.effect(opened_at, step.asked, "unknown", None, remedy))
        record = outbox_record(receipts)
        rows_of(db, "advise_effect", token=token, remedy=as_text(remedy), record=record)
