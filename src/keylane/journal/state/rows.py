"""A lane's state as a store gives it, and as the commit that completes a run changes it."""

from typing import Literal

from msgspec import Struct

from keylane.journal.state.patches import Edit, Path, Tree, amended, edits_between, patched

WRITE = "state"  # the kind of its `Write`


class StateRow(Struct, frozen=True):
    value: str | None = None  # a tree, as JSON; none if it has expired or was cleared
    clears: int = 0
    expires: bool = False
    key_path: str | None = None
    missed_runs: int = 0  # whose changes a restore has lost, if no run has changed it since


class StateChange(Struct, frozen=True, kw_only=True):
    """It is dropped if the state has had more `clears` since the run read it."""

    v: Literal[1] = 1
    lane: str
    clears: int
    ttl: int | None  # microseconds
    changed: bool = False  # or else it only lives longer, and the fields below are not used
    agent: str = ""
    key: str | None = None  # as JSON
    key_path: str | None = None
    value: str | None = None  # none if it is empty
    shown: str | None = None  # if that is not the same
    afresh: bool = False  # the run found it empty, so nobody else has a part in it
    people: tuple[str, ...] = ()  # digests, by which an erasure finds it


class Held(Struct, frozen=True, omit_defaults=True):
    """The state as a run found it."""

    tree: Tree = {}
    clears: int = 0
    expires: bool = False
    # Of a run whose event has changed the state before: what it was until then, and that change.
    earlier: Tree | None = None
    applied: tuple[Edit, ...] = ()
    secrets: tuple[str, ...] = ()
    signals: int = 0  # how many the run had that made that change

    @property
    def seen(self) -> Tree:
        """What the run's code begins with."""
        return self.tree if self.earlier is None else self.earlier

    def amended_to(self, tree: Tree) -> tuple[Tree, Tree, list[Path]]:
        """Of a reopened run: its event's state, the one to store, and where later runs prevail."""
        first, _ = patched(self.seen, self.applied)
        own = amended(self.seen, first, tree)
        return own, *patched(self.tree, edits_between(first, own))
