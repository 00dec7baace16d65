"""Takes a shared session's summaries out of other people's runs, where they had an erased turn.

An open run keeps its own until it ends: resumed without it, its model would not know what it did.
"""

import threading
from collections import defaultdict
from contextlib import suppress

import msgspec
from msgspec import Raw, structs

from keylane.artifacts.store import Artifacts
from keylane.journal import entries as e
from keylane.journal.changes import as_text
from keylane.operations.erasure.naming import Namings
from keylane.operations.erasure.runs import batches
from keylane.operations.erasure.sessions import openings
from keylane.operations.queries import rows_of
from keylane.store.database import Database

BATCH = 200
_ERASED = e.Stored(Raw(b'{"summary":"[This summary was erased.]","done":true}'))


def erase_summaries(db: Database, artifacts: Artifacts, stop: threading.Event) -> None:
    _find_readers(db, stop)
    while not stop.is_set() and (runs := rows_of(db, "ended_readers", limit=BATCH)):
        for (run_id,) in runs:
            rows = rows_of(db, "read_numbered_journal", run_id=run_id)
            changed = _without_summaries(artifacts, rows)
            new = {"numbers": [*changed], "bodies": [*changed.values()]}
            rows_of(db, "replace_summaries", run_id=run_id, **new)


def _find_readers(db: Database, stop: threading.Event) -> None:
    """One pass over the journals, for all the sessions that have been left."""
    if not (left := rows_of(db, "read_left_sessions")):
        return
    by_life, since = defaultdict(list), min(each.since for each in left)
    for each in left:
        by_life[each.life].append(each)
    for naming in Namings(db).all():
        for ids in batches(db, naming) if naming.converses else ():
            if stop.is_set():
                return
            summarising = [id for (id,) in rows_of(db, "summarising_runs", ids=ids, since=since)]
            for run_id, head, _ in openings(db, summarising):
                for each in by_life.get(head.life, ()):
                    earlier = each.erasures is None or head.erasures < each.erasures
                    if earlier and head.runs > each.turns_before:
                        rows_of(db, "note_reader", run_id=run_id, erasure=each.erasure)
    rows_of(db, "forget_left_sessions", ids=[each.id for each in left])


def _without_summaries(artifacts: Artifacts, rows: list[tuple[int, str]]) -> dict[int, str]:
    """The rows that change. A summary that is an artifact is deleted."""
    kinds: dict[int, str] = {}

    def outcome(finished: e.Finished) -> e.Finished:
        if kinds.get(finished.step) != "summary" or finished.failure:
            return finished
        if finished.result.artifact:
            artifacts.delete(finished.result.artifact)
        return structs.replace(finished, result=_ERASED)

    def state(step: e.StepState) -> e.StepState:
        kinds[step.asked.step] = step.asked.kind
        return structs.replace(step, finished=step.finished and outcome(step.finished))

    def entry(each: e.Entry) -> e.Entry:
        if isinstance(each, e.Asked):
            kinds[each.step] = each.kind
        elif isinstance(each, e.Rewritten):
            return structs.replace(each, steps=[*map(state, each.steps)])
        return outcome(each) if isinstance(each, e.Finished) else each

    changed = {}
    for number, body in rows:
        with suppress(msgspec.DecodeError):  # it is no checkpoint
            row = msgspec.json.decode(body, type=e.Checkpoint)
            new = as_text(structs.replace(row, entries=[*map(entry, row.entries)]))
            if new != as_text(row):
                changed[number] = new
    return changed
