"""What the operator on call does for the agents that work together."""

import time
from contextlib import suppress

from chaos.together.children import KEYS

from keylane.errors import Conflict
from keylane.operations.control import cancel, retry
from keylane.operations.runs import list_runs
from keylane.operations.waits import decide_approval, list_approvals


def attend(db, name, together, written):
    """`written` says whether an agent has made its write for a key and an `n`."""
    for run in list_runs(db, agent="parent", status="waiting"):
        fate, serial = run.key.split(".")
        if fate == "cancel" or (
            fate == "cancel-late" and written("part", "a", int(serial) * len(KEYS))
        ):
            with suppress(Conflict):
                cancel(db, run.run_id, name)
    for run in list_runs(db, agent="parent", status="failed", limit=10):
        if run.key not in together.retries:  # once, although a restore may forget it
            with suppress(Conflict):  # the answer to its last try was lost
                retry(db, run.run_id, name)
            together.retries[run.key] = time.time()
    for approval in list_approvals(db, agent="desk"):
        n = approval.arguments["n"]
        together.decisions[n] = n % 3 != 2
        with suppress(Conflict):
            decide_approval(db, approval.resume_token, together.decisions[n], name)
