"""The state as one replay has it: what the run found, with the changes of its code and its calls.

A workflow's own changes are made again by each replay. A call's are stored with its outcome.
"""

from typing import Any

from keylane.engine.state import trees
from keylane.engine.state.grafting import graft_keys
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal.record import Record, calls_in
from keylane.journal.state.patches import Patch, Path, Tree, patched, same

_COUNTED = (None, "stopped", "aborted")  # the outcomes of a step whose change stands


def patch_of(call: e.StepState) -> Patch | None:
    return call.context.state if call.context else None


def signals_had(record: Record) -> int:
    ended = (step.finished for step in record.steps if step.asked.kind == "signal")
    return sum(1 for outcome in ended if outcome and not outcome.failure)


class RunState:
    fault: str | None = None  # it can no longer be exact, so the run will fail
    _fault_raised = False
    _live: dict[Any, Any] | None = None  # once a workflow has asked for it

    def __init__(self, record: Record, secrets: set[str], key_path: str | None) -> None:
        self._record = record
        self._secrets = secrets
        self._key_path = key_path
        self._applied: set[int] = set()
        self._trees = trees.TreeMaker()
        self.tree: Tree = record.state.seen if record.state else {}
        self.doubts: list[
            str
        ] = []  # inherited changes that were left out, and nobody has been asked
        # A model's calls are not inherited through a restart, but nor are they made again.
        for run in record.interrupted:
            for call in run.steps:
                if call.asked.call and call.effect == "verified":
                    self._apply(patch_of(call), call.asked, inherited=True)

    @property
    def live(self) -> dict[Any, Any]:
        if self._live is None:
            self._live = trees.value_of(self.tree)
        return self._live

    @live.setter
    def live(self, value: dict[Any, Any]) -> None:
        if not isinstance(value, dict):
            raise TypeError(f"run.state must be a dict, not {type(value).__name__}")
        self._live = value

    def sync(self, *, thorough: bool = False) -> bool:
        """Take in what the workflow has changed. Says whether it could."""
        try:
            if self._live is not None:
                self._accept(trees.tree_of(self._live) if thorough else self._trees.of(self._live))
        except StepFailed as refusal:
            self.fail(f"the workflow's change was refused: {refusal}")
            return False
        return True

    def _accept(self, tree: Tree) -> None:
        if same(tree, self.tree):
            return
        trees.require_room(tree)
        self._secrets |= trees.secrets_of(tree)
        self.tree = tree
        if self._record.event.key is None:
            self.fail(f"the event has no key at {self._key_path}, so it has no state to change")

    def fail(self, why: str) -> None:
        self.fault = self.fault or why

    def raise_fault(self) -> None:
        """Once, so that the handlers that follow can make their calls."""
        if self.fault and not self._fault_raised:
            self._fault_raised = True
            raise StepFailed(self.fault)

    def take(self, outcome: e.Finished) -> None:
        """The change of a step that has finished."""
        patch = outcome.context and outcome.context.state
        if patch and outcome.failure in _COUNTED and outcome.step not in self._applied:
            self._applied.add(outcome.step)
            step = self._record.steps[outcome.step]
            inherited = bool(step.origin) and step.attempts == step.inherited_attempts
            self._apply(patch, step.asked, inherited)

    def take_unasked(self) -> list[str]:
        """At the run's end: the changes of a model's inherited writes that it has not asked for.

        Returns the tools of a workflow's such writes, which may as well have been undone.
        """
        calls = sorted(calls_in(self._record.inherited.values()), key=lambda call: call.made_at)
        calls = [it for it in calls if it.effect == "verified" and patch_of(it)]
        calls = [it for it in calls if it.standing not in ("undone", "stale")]
        for call in calls:
            if call.asked.call and -call.made_at not in self._applied:
                self._applied.add(-call.made_at)
                self._apply(patch_of(call), call.asked, inherited=True)
        return sorted({call.asked.name for call in calls if not call.asked.call})

    def doubt_amendment(self) -> None:
        """At a reopened run's end. No other run gets a signal that it took, so that must count."""
        held = self._record.state
        if not held or held.earlier is None or signals_had(self._record) <= held.signals:
            return
        if self.sync() and (conflicts := held.amended_to(self.tree)[2]):
            self.doubts.append(
                "This run has taken a signal that the run it reopens did not have, and changed "
                f"{trees.named(conflicts)}, which a later run has changed too. The later value "
                "stays, and no other run gets the signal."
            )

    def _apply(self, patch: Patch | None, asked: e.Asked, inherited: bool) -> None:
        if not patch:
            return
        who = asked.name if asked.kind == "tool" else f"the {asked.kind} step of {asked.name}"
        synced, refusal = self.sync(), patch.refused
        tree, conflicts = patched(self.tree, patch.edits)
        try:
            self._accept(tree)
        except StepFailed as error:
            refusal = str(error)
        if refusal and inherited:
            self.doubts.append(
                f"An earlier call to {who} made a change that is refused: {refusal}."
            )
        elif refusal:
            self.fail(f"the change that {who} made was refused: {refusal}")
        elif conflicts and inherited:
            self.doubts.append(
                f"An earlier call to {who} changed {trees.named(conflicts)}, which has had another "
                "value since. The call is not made again."
            )
        elif conflicts:
            self.fail(
                f"{who} changed {trees.named(conflicts)} while another call or the workflow did, "
                "so one change would be lost. Make them one after the other, or return the value "
                "and let the workflow store it"
            )
        if synced and self._live is not None and not refusal:
            self._graft(self._live, {edit.path[0] for edit in patch.edits}, set(patch.rebound))

    def _graft(self, live: dict[Any, Any], changed: set[str], rebound: set[Path]) -> None:
        part = {name: each for name, each in self.tree.items() if name in changed}
        held = {trees.name_of(key): (key, value) for key, value in live.items()}

        def graft(rebound: set[Path]) -> None:
            items = held | dict(zip(part, trees.value_of(part).items(), strict=True))
            graft_keys(live, dict(map(items.__getitem__, self.tree)), (), rebound, changed)

        graft(rebound)
        # Some objects cannot be changed in place, such as one that the workflow has in two places.
        found = trees.tree_of({key: it for key, it in live.items() if trees.name_of(key) in part})
        if found != part:
            graft({(name,) for name in part})
