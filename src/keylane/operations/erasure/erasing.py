"""Previewing an erasure, doing it, and the history of those that were done."""

import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import structs

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict
from keylane.journal.changes import as_text
from keylane.messages.api import MAX_TOTAL
from keylane.messages.erasure import Erased, Erasure, ErasurePreview, TopicWait
from keylane.operations.connectors import erased_since
from keylane.operations.erasure.collected import take_out
from keylane.operations.erasure.doubts import keep_doubts_of_runs
from keylane.operations.erasure.finding import Found, find_person, measure, shared_sessions
from keylane.operations.erasure.finishing import finish
from keylane.operations.erasure.naming import spellings_of
from keylane.operations.erasure.replays import hide_returned, replayed_events
from keylane.operations.erasure.sessions import leave_sessions
from keylane.operations.erasure.signals import erase_signals
from keylane.operations.erasure.states import erase_states, left_in_shared, states_of
from keylane.operations.erasure.topics import topic_waits
from keylane.operations.letters.settling import hide_letters
from keylane.operations.queries import as_struct, now, rows_of
from keylane.operations.signals.listing import find_signals
from keylane.settings import Settings
from keylane.store.artifact_marks import require_shared_store
from keylane.store.database import Database

# For what usually takes a moment, and may never come: a verdict's end, or an event's arrival.
BRIEF_SECONDS = 4

NOT_KEYLANES = (
    "Your source and outbound topics, the nodes' own output, backups, and whatever the tools and "
    "models were sent are yours to erase. An event that has yet to be read from a source topic "
    "becomes a new run."
)


def preview(
    settings: Settings, db: Database, value: str, agents: Collection[str] = ()
) -> ErasurePreview:
    found, unread = find_person(settings, db, value, agents)
    shared = shared_sessions(db, found)
    finds = [measure(db, each, shared) for each in found]
    return ErasurePreview(finds, topic_waits(settings, now(db)), unread)


def require_one_key(ambiguous: list[str]) -> None:
    if ambiguous:
        raise Conflict(
            f"In {', '.join(ambiguous)}, that value is the concurrency key of some events and the "
            "session key of others. It may not be the same person, so nothing was erased. Give "
            "the agent a `subject`, which decides."
        )


def require_one_agent(names: list[str], how_to_choose: str) -> None:
    if len(names) > 1:
        raise Conflict(
            f"That key is found in several agents: {', '.join(names)}. It may not be the same "
            f"person in each, so nothing was erased. {how_to_choose}"
        )


def erase(
    settings: Settings,
    db: Database,
    value: str,
    by: str,
    *,
    agents: Collection[str] = (),
    all_agents: bool = False,
    patience: float = 8,
) -> Erased:
    """`patience`: for how many seconds to wait for workers. Housekeeping finishes the rest.

    Each step leaves what the next one needs to be found again, so it can simply be repeated.
    """
    artifacts = Artifacts(settings)
    require_shared_store(db, artifacts)
    found, unread = find_person(settings, db, value, agents)
    if not (agents or all_agents):
        names = [each.naming.agent for each in found]
        require_one_agent(names, "Name the ones that you mean in `agents`, or set `all_agents`.")
    require_one_key([each.naming.agent for each in found if each.ambiguous])
    topics = topic_waits(settings, now(db))
    if not found:
        return nothing_found(topics, by, unread)
    for each in found:
        spared = take_out(db, each.naming, spellings_of(value), each.runs)
        each.runs = [id for id in each.runs if id not in spared]
    # Only its run says whose a rejected result is, so the letters go first.
    letters = {letter.letter_id: letter for each in found for letter in each.letters}
    hide_letters(settings, db, letters.values())
    signals = [signal for each in found for signal in each.signals]
    erase_signals(db, signals)
    replayed = {id for each in found for id in replayed_events(settings, db, each)}
    replayed.difference_update(find_signals(db, list(replayed)))  # these will be no runs
    expected = list(replayed.union(*(each.arriving for each in found)))
    ids = list({*expected, *(id for each in found for id in (*each.runs, *each.children))})
    unsent = {id for (id,) in rows_of(db, "drop_unsent_children", ids=ids)}
    ids = [id for id in ids if id not in unsent]
    shared = shared_sessions(db, found)  # while they still have their turns
    [(number,)] = rows_of(db, "begin_erasure", by=by, topics=as_text(topics), ids=ids)
    states = {it.lane: it for each in found for it in each.states}
    for each in found:  # again, for a run may have completed since. Now theirs store none
        states |= {it.lane: it for it in states_of(db, each.naming, spellings_of(value), each.runs)}
    erase_states(db, states.values(), number)
    counts = {"sessions": len({it for each in found for it in each.lives} - shared)}
    rows_of(db, "count_erased", id=number, shared=len(shared), dead_letters=len(letters), **counts)
    _leave(db, artifacts, found, number)
    if expected:
        hide_returned(settings, db, expected)
    rewinding = [erased_since.NOTE] * erased_since.leave_out_of_rewinds(settings, db)
    progress = _await(db, artifacts, number, patience)
    [erasure] = list_erasures(db, before=number + 1, limit=1)
    delayed = [f"{_count(len(unsent), 'delayed child run')} will never start."] * bool(unsent)
    notes = [*_notes(erasure, progress), *delayed, *rewinding]
    left = _left(erasure, progress) + left_in_shared(states.values()) + ([unread] if unread else [])
    of_keys = f" Erased {_count(len(signals), 'signal')}." if signals else ""
    return _report(erasure, _summary(erasure) + of_keys, left, notes)


def nothing_found(topics: list[TopicWait], by: str, unread: str | None) -> Erased:
    """The topics may still hold the text of runs that retention or an earlier erasure removed."""
    nothing = Erasure(erasure_id=None, erased_at=datetime.now(UTC), erased_by=by, topics=topics)
    if unread:
        return _report(nothing, "Nothing was erased.", [unread], [])
    return _report(nothing, "Nothing is stored for that key.", [], [])


def _leave(db: Database, artifacts: Artifacts, found: list[Found], number: int) -> None:
    """The sessions that the removal of their runs would not see to."""
    keyed = {life for each in found for life in each.keyed}
    drafting = [id for (id,) in rows_of(db, "runs_with_drafts", lives=list(keyed))]
    keep_doubts_of_runs(db, artifacts, drafting)
    leave_sessions(db, (part for each in found for part in each.earlier_parts), number, keyed)
    lost = [part for each in found for part in each.lost_parts]
    lives, befores = [it.life for it in lost], [it.turns_before for it in lost]
    rows_of(db, "note_lost_sessions", erasure=number, lives=lives, befores=befores)


def _await(db: Database, artifacts: Artifacts, number: int, patience: float) -> Any:
    began, sent_up_to, removed = None, 0, -1
    while True:
        finish(db, artifacts)
        began = began or time.monotonic()
        [erasure] = rows_of(db, "list_erasures", before=number + 1, limit=1)
        if erasure.runs != removed:
            removed, [(sent_up_to,)] = erasure.runs, rows_of(db, "last_parcel")
        [progress] = rows_of(db, "erasure_progress", id=number, sent_up_to=sent_up_to)
        unfinished = erasure.runs_left or progress.unsent
        limit = patience if unfinished and progress.attended else min(patience, BRIEF_SECONDS)
        expected = unfinished or progress.arriving or progress.judged
        if not expected or time.monotonic() > began + limit:
            return progress
        time.sleep(0.1)


def _summary(erasure: Erasure) -> str:
    shared = f" Their turns left {_count(erasure.shared_sessions, 'shared session')}."
    summaries = f" A summary of them left {_count(erasure.summaries, 'run')} of other people."
    states = f" The state of {_count(erasure.states, 'key')} went too." if erasure.states else ""
    return (
        f"Erased {_count(erasure.runs, 'run')} ({erasure.cancelled:,} cancelled), "
        f"{_count(erasure.sessions, 'session')} and {_count(erasure.dead_letters, 'dead letter')}."
        f"{states}{shared if erasure.shared_sessions else ''}"
        f"{summaries if erasure.summaries else ''}"
    )


def _left(erasure: Erasure, progress: Any) -> list[str]:
    left = []
    if erasure.runs_left:
        cause = "a call or a workflow's handlers" if progress.attended else "a worker"
        left.append(
            f"Still stored: {_count(erasure.runs_left, 'run')}, waiting for {cause}. A running "
            "node erases each as it ends."
        )
    if erasure.summaries_left:
        runs = _count(erasure.summaries_left, "open run")
        left.append(
            f"Still stored: a summary of their turns in {runs} of other people. "
            "A running node erases it as each ends."
        )
    if progress.unsent:
        left.append("The outbox holds their last results until a running node has sent them.")
    return left


def _notes(erasure: Erasure, progress: Any) -> list[str]:
    readers = max(progress.readers - erasure.summaries_left, 0)
    notes = {
        f"{_count(readers, 'open run')} of other people may have read their turns. A summary "
        "that one makes of them is erased as it ends.": readers,
        f"{_count(progress.arriving, 'event')} had no run yet. One that gets a run never starts, "
        "and is erased.": progress.arriving,
        f"{_count(erasure.unknown_effects, 'unknown effect')} stayed, without content: see "
        "`keylane effects list`.": erasure.unknown_effects,
        f"{_count(erasure.uncompensated, 'cancelled run')} did not take back what had been "
        "done.": erasure.uncompensated,
    }
    return [text for text, applies in notes.items() if applies]


def _report(erasure: Erasure, summary: str, left: list[str], notes: list[str]) -> Erased:
    message, notes = " ".join([summary, *left]), [*notes, NOT_KEYLANES]
    return Erased(**structs.asdict(erasure), ok=not left, message=message, notes=notes)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def list_erasures(db: Database, before: int | None = None, limit: int = 100) -> list[Erasure]:
    """Newest first."""
    return [
        as_struct(Erasure, row, topics=msgspec.json.decode(row.topics, type=list[TopicWait]))
        for row in rows_of(db, "list_erasures", before=before, limit=limit)
    ]


def count_erasures(db: Database) -> int:
    return int(rows_of(db, "count_erasures", most=MAX_TOTAL + 1)[0][0])
