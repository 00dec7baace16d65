"""A run that was on a worker that was lost, and that this worker has claimed."""

from dataclasses import dataclass

from keylane.journal.record import Record


@dataclass(eq=False)
class Suspect:
    record: Record
    journal: str
    claim: int
    since: int
    report_at: int
    mail: tuple[int, str | None] = (0, None)
    lingering: bool = False

    @property
    def run_id(self) -> str:
        return self.record.event.run_id

    @property
    def may_share(self) -> bool:
        return not self.record.crashes and self.record.losses <= 1

    @property
    def was_in_the_stack(self) -> bool:
        """Such a run is tried first."""
        crashes, steps = self.record.crashes, self.record.steps
        functions = crashes[-1].detail.get("functions", ()) if crashes else ()
        return any(s.asked.name.rpartition(".")[2] in functions for s in steps if not s.finished)
