"""Keeps each decided approval to one linked run, whichever store has forgotten it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keylane.journal.changes import as_text
from keylane.journal.conversation.deferrals import AWAITS_APPROVAL
from keylane.journal.entries import Decision
from keylane.messages.receipts import Wait
from keylane.operations.queries import rows_of
from keylane.recovery.topic_reader import RunOutcome, RunReceipts
from keylane.store.database import Database


class Linked:
    """The linked runs that Kafka remembers."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._tokens: set[str] = set()
        self._askers: set[str] = set()

    def note(self, run_id: str, context: Mapping[str, Any]) -> None:
        """A restored dump may have its approval as open. Kafka does not say who decided it."""
        if "approval_token" in context and "retry_of" not in context:
            decision = as_text(Decision(v=1, outcome=context["approval_outcome"], by="someone"))
            token = context["approval_token"]
            rows_of(self._db, "recover_decision", token=token, decision=decision, linked=run_id)
            self._tokens.add(token)
            self._askers.add(context["approval_of"])

    def unanswered(
        self, forgotten: Iterable[RunOutcome], receipts: Mapping[str, RunReceipts]
    ) -> list[Wait]:
        """These runs' approvals that have no linked run, although health has none of them open.

        It may have a decision whose command Kafka did not get, or none of a run's last receipts.
        """
        waits = []
        for run in (each for each in forgotten if each.context.get(AWAITS_APPROVAL) is True):
            reported = receipts.get(run.run_id) or RunReceipts()
            own = [each for each in reported.waits.values() if each.outlives]
            waits += [it for it in own if it.state == "closed" and it.wait_id not in self._tokens]
            if not (own or reported.end or run.run_id in self._askers):
                waits.append(_stand_in(run))
        kept = rows_of(self._db, "runs_with_kept_approvals", ids=[it.run_id for it in waits])
        tokens, runs = {row.token for row in kept}, {row.run_id for row in kept}
        return [it for it in waits if it.wait_id not in tokens and it.wait_id not in runs]


def _stand_in(run: RunOutcome) -> Wait:
    """For the approvals of a run whose tokens nobody knows."""
    return Wait(
        v=1,
        workflow_id=run.agent_name,
        run_id=run.run_id,
        at=run.ended_at,
        wait_id=run.run_id,
        state="open",
        outlives=True,
    )


def release_lost_runs(db: Database, ended: Collection[str]) -> None:
    """Of the linked runs that PostgreSQL lacks, those that have not `ended` are started anew."""
    absent = [run_id for (run_id,) in rows_of(db, "absent_linked_runs")]
    lost = [run_id for run_id in absent if run_id not in ended]
    rows_of(db, "forget_linked_runs", ids=absent, lost=lost)


def lost(
    db: Database, receipts: Mapping[str, RunReceipts], open_runs: Collection[str]
) -> list[Wait]:
    """The open approvals that PostgreSQL has forgotten, and that no run will ask for again."""
    waits = [it for id, run in receipts.items() if id not in open_runs for it in run.outliving()]
    known = {token for (token,) in rows_of(db, "known_waits", tokens=[it.wait_id for it in waits])}
    return [wait for wait in waits if wait.wait_id not in known]
