"""Following events that were sent, to their runs and results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from keylane.artifacts.store import Artifacts
from keylane.messages.dead_letters import Letter
from keylane.messages.results import Result
from keylane.operations.erasure.ends import erased_ends
from keylane.operations.runs import read_results, resolve_ids
from keylane.store import outbox
from keylane.store.database import Database

MIN_PAUSE, MAX_PAUSE = 0.01, 0.5
_WINDOW = 1000

Connect = Callable[[], AbstractContextManager[Database]]
Outcome = str | Result | Letter


class Follower:
    """Gives each event's dead letter, or else its run's id, or with `artifacts` its result.

    An event that another run has taken over gets that run's result, if `may_follow` its id.

    Its caller rests for `pause` seconds after a look that found nothing, so a request that waits
    need hold no thread and no connection.
    """

    def __init__(
        self,
        sent: Sequence[str],
        find_letter: Callable[[str], Letter | None],
        artifacts: Artifacts | None = None,
        may_follow: Callable[[str], bool] = bool,
    ) -> None:
        self.remaining = list(sent)
        self.runs: dict[str, str] = {}  # the run that each event made or was a duplicate of
        self.pause = MIN_PAUSE
        self.seek_erased = False  # at once, and not only when the pauses have grown long
        self._find_letter = find_letter
        self._artifacts = artifacts
        self._may_follow = may_follow
        self._hurried: str | None = None
        self._erased: dict[str, Result] = {}
        self._taken_over: dict[str, str] = {}  # the run that now has each such event

    def look(self, connect: Connect) -> list[Outcome]:
        """The outcomes of the next events, in their order, as far as each has one."""
        self.pause = min(self.pause * 1.3, MAX_PAUSE)
        # The first alone, so that a long run does not have all the others read at every look.
        outcomes = list(self._outcomes(connect, self.remaining[:1]))
        if outcomes and len(self.remaining) > 1:
            outcomes = list(self._outcomes(connect, self.remaining[:_WINDOW]))
            self.pause = MIN_PAUSE
        del self.remaining[: len(outcomes)]
        return outcomes

    def _outcomes(self, connect: Connect, sent: list[str]) -> Iterator[Outcome]:
        with connect() as db:
            unknown = [each for each in sent if each not in self.runs]
            if unknown and (admitted := resolve_ids(db, unknown)):
                self.runs |= admitted
                self.pause = MIN_PAUSE
            results = self._results(db, [each for each in sent if each in self.runs])
            if self.pause == MAX_PAUSE or (unknown and self.seek_erased):
                window = self.remaining[:_WINDOW]
                awaited = {*window, *(self._taken_over.get(it, it) for it in window)}
                self._erased |= erased_ends(db, [*awaited])
        for each in sent:
            if erased := self._erased.get(each) or self._erased.get(self._taken_over.get(each, "")):
                self.runs[each] = erased.run_id
                yield erased if self._artifacts else erased.run_id
                continue
            outcome: Outcome | None = (run_id := self._taken_over.get(each, self.runs.get(each)))
            if run_id is None:
                outcome = self._find_letter(each)
            elif self._artifacts:
                outcome = results.get(run_id)
            if outcome is None:
                if run_id in results and run_id != self._hurried:  # only its finish is pending
                    self._hurried, self.pause = run_id, MIN_PAUSE
                    outbox.hurry()
                return
            yield outcome

    def _results(self, db: Database, sent: list[str]) -> dict[str, Result | None]:
        """Of these events' runs, and of those that have taken them over."""
        results: dict[str, Result | None] = {}
        runs, heirs = {each: self.runs[each] for each in sent}, dict[str, str]()
        while runs and self._artifacts:
            if unread := [*{*runs.values()} - {*results}]:
                results |= read_results(db, unread, self._artifacts)
            found = ((each, _heir(results.get(id), each in heirs)) for each, id in runs.items())
            runs = {each: heir for each, heir in found if heir and self._may_follow(heir)}
            heirs |= runs
        if not heirs.items() <= self._taken_over.items():
            self._taken_over |= heirs
            self.pause = MIN_PAUSE
        return results


def _heir(result: Result | None, taken_over: bool) -> str | None:
    return heir_in(result.context, taken_over) if result and result.status == "cancelled" else None


def heir_in(context: dict[str, Any], taken_over: bool) -> str | None:
    """The run that answers for a cancelled one. One that was to do so may have been replaced."""
    links = ("collected_into", "restarted_by", *(["superseded_by"] if taken_over else []))
    return next(filter(None, map(context.get, links)), None)
