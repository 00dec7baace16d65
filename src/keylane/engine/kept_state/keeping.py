"""Reading a lane's state as a run starts, and storing it in the commit that completes the run."""

from typing import Any, NamedTuple

import structlog

from keylane import metrics
from keylane.clock import SECOND
from keylane.engine.execution import Execution
from keylane.engine.state import trees
from keylane.engine.state.run_state import signals_had
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal.changes import Write, as_text
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.state.patches import Edit, Tree, edits_between, patched, same
from keylane.journal.state.rows import WRITE, Held, StateChange, StateRow
from keylane.journal.values import decode
from keylane.lanes.keys import DotPath, decimal_key_text, decode_exactly, key_text, lane_id

log = structlog.get_logger()


async def read(execution: Execution) -> list[str]:
    """Put the state in the journal. Returns why the run may not start, unless it is migrated."""
    record, row = execution.record, StateRow()
    if record.event.key is not None:
        row = await execution.host.state(record.event.lane)
    earlier, applied, signals = await _already_applied(execution)
    misfits: list[str] = []
    tree = _as_classes_are(decode(row.value or "{}"), misfits)
    if earlier is not None:
        first = _as_classes_are(patched(earlier, applied)[0], misfits)
        earlier = _as_classes_are(earlier, misfits)
        applied = tuple(edits_between(earlier, first))
    if misfits and not record.choice:
        return [
            f"its key's state no longer fits the code: {misfits[0]}. Deploy a class that fits or "
            "clear the state, and migrate the run. What still does not fit then comes as plain data"
        ]
    secrets = trees.secrets_of(tree) | trees.secrets_of(earlier or {})
    execution.values.secrets |= secrets
    held = Held(tree, row.clears, row.expires, earlier, applied, tuple(sorted(secrets)), signals)
    execution.recorder.add(e.StateRead(execution.recorder.stamp(), held))
    if row.missed_runs:
        _warn(execution, f"A restore lost what {row.missed_runs} run(s) changed in this state.")
    if row.value and row.key_path != (path := key_path(execution)):
        _warn(execution, f"This state was stored for a key at {row.key_path}, and not at {path}.")
    return []


def key_path(execution: Execution) -> str | None:
    rule = execution.agent.spec.concurrency
    return rule.key if rule else None


def _as_classes_are(tree: Tree, misfits: list[str]) -> Tree:
    """A field that a deploy has added gets its default once, so that no call seems to set it."""
    return trees.tree_of(trees.value_of(tree, misfits))


async def _already_applied(execution: Execution) -> tuple[Tree | None, tuple[Edit, ...], int]:
    """If a run of the same event has completed: the state before, its change and its signals."""
    linked = execution.record.event.retry_of
    while linked and (rows := await execution.host.journal(linked)):
        record = SalvagedRecord(rows)
        if record.state and record.state_kept is not None:
            return record.state.seen, record.state_kept, signals_had(record)
        if record.state:
            return record.state.earlier, record.state.applied, record.state.signals
        linked = record.event.retry_of
    return None, (), 0


class Outcome(NamedTuple):
    own: Tree  # what the event has made of the state that it saw
    stored: Tree


def outcome(execution: Execution) -> Outcome | None:
    """For a run whose code has returned. Raises `StepFailed` if its change cannot be stored."""
    state, record = execution.replay.state, execution.record
    if not (state and (held := record.state)):
        return None
    for finished in record.outcomes:  # also of the calls that the code did not wait for
        state.take(finished)
    unasked = state.take_unasked()
    state.sync(thorough=True)
    if state.doubts:
        state.fail(" ".join(state.doubts))
    if state.fault:
        raise StepFailed(state.fault)
    if held.earlier is not None:
        return _amendment(execution, held, state.tree)
    if unasked:
        _warn(
            execution,
            f"The state lacks the changes of earlier calls to {', '.join(unasked)}, which this run "
            "did not come back to.",
        )
    return Outcome(state.tree, state.tree)


def count_refusal(execution: Execution) -> None:
    """For a run that has failed."""
    replay = getattr(execution, "replay", None)
    if replay and replay.state and replay.state.fault:
        metrics.STATE_REFUSALS.labels(execution.agent.name).inc()


def _amendment(execution: Execution, held: Held, tree: Tree) -> Outcome:
    """Only what a reopened run has done differently, and only where no later run has been."""
    own, stored, conflicts = held.amended_to(tree)
    trees.require_room(stored)
    if conflicts:
        _warn(
            execution,
            f"This run has another {trees.named(conflicts)} than the one that it reopens. That "
            "has changed since, so the newer value stays.",
        )
    return Outcome(own, stored)


def keep(execution: Execution, result: Outcome) -> None:
    """Just before the run completes, so that both are in one commit."""
    record, recorder, terms = execution.record, execution.recorder, execution.agent.spec.state
    held, event = record.state, record.event
    assert held and terms
    recorder.add(e.StateKept(recorder.stamp(), tuple(edits_between(held.seen, result.own))))
    fields: dict[str, Any] = {}
    if not same(result.stored, held.tree):
        value, shown = as_text(result.stored), trees.shown(result.stored).decode()
        metrics.STATE_SIZE.labels(execution.agent.name).observe(len(value.encode()))
        fields = {
            "changed": True,
            "agent": execution.agent.name,
            "key": as_text(event.key),
            "key_path": key_path(execution),
            "value": value if result.stored else None,
            "shown": None if shown == value else shown,
            "afresh": not held.tree,
            "people": _people(execution),
        }
    if fields or (held.tree and (terms.ttl or held.expires)):
        ttl = round(terms.ttl * SECOND) if terms.ttl else None
        change = StateChange(lane=event.lane, clears=held.clears, ttl=ttl, **fields)
        recorder.writes.append(Write(WRITE, event.run_id, as_text(change)))


def _people(execution: Execution) -> tuple[str, ...]:
    """Whom its events name, where that is not the key. The state outlives those events."""
    spec, people = execution.agent.spec, set()
    path = spec.subject or (spec.session.payload_path if spec.session else None)
    if not path or path == key_path(execution):
        return ()
    for sent in execution.record.events:
        if (found := DotPath(path).find(decode_exactly(bytes(sent.payload)))) is not None:
            people.add(
                decimal_key_text(found) if sent.event.has_decimal_at(path) else key_text(found)
            )
    original = execution.host.names.original(spec.name)
    return tuple(sorted(lane_id(original, each) for each in people))


def for_the_check(record: Record, own: Tree | None = None) -> dict[str, Any]:
    """The field of a deliverable check's context: the state as the run leaves it."""
    if record.state and own is None:
        own, _ = patched(record.state.seen, record.state_kept or ())
    return {} if own is None else {"state": trees.value_of(own)}


def _warn(execution: Execution, text: str) -> None:
    run_log = execution.recorder.log
    run_log.lines.append(e.LogLine(execution.host.now(), "warning", "keylane", text))
    log.warning("a state may not be exact: see the run's log", **run_log.ids)
