"""One run in full: its steps, effects and waits, and the history of how it came to be so."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import structs

from keylane.clock import to_datetime
from keylane.errors import NotFound
from keylane.journal import entries as e
from keylane.journal.conversation import deferrals
from keylane.journal.entries import Artifact
from keylane.journal.record import Record, WaitState
from keylane.journal.requests import owner_name
from keylane.journal.values import MASK, decode, masked, masked_detail, shown
from keylane.messages.audit import (
    ArtifactDetail,
    EffectDetail,
    EventDetail,
    HistoryLine,
    RunDetail,
    StepDetail,
    WaitDetail,
)
from keylane.messages.dispatch import Admit, Append, Dismiss
from keylane.operations import debugging
from keylane.operations.conversation import conversation_of
from keylane.operations.finding.children import count_children
from keylane.operations.pending_finishes import visible_state
from keylane.operations.queries import from_text, moment, rows_of
from keylane.operations.runs import StoredRun, find
from keylane.operations.sessions import sessions_of
from keylane.operations.standing.holds import Waiting, read_room, waiting_of
from keylane.operations.standing.requests import actions_on, pending_request
from keylane.project.annotations import secrets_by_schema
from keylane.store.database import Database

_TIMES = ("at", "deadline", "until", "counted_until", "not_before", "last_seen", "cleared_at")
# The steps show these, and the seed would let a reader of receipts test guesses at their digests.
_NOT_IN_HISTORY = (
    *("seed", "digest", "mark", "wording", "within"),
    *("request", "result", "context", "output", "value"),
)
_RESOLVED = {"happened": "verified", "returned": "verified", "not_happened": "none"}


def show_run(db: Database, run_id: str) -> RunDetail:
    return detail_of(db, find(db, run_id))


def detail_of(db: Database, run: StoredRun) -> RunDetail:
    run_id = run.run_id
    status, rows, record = visible_state(db, run)
    event, ended, dismissed = record.event, record.ended, record.dismissed
    outside = {
        row.token: row
        for row in rows_of(db, "read_decisions", run_id=run_id, tokens=[*record.waits])
    }
    end = ended or dismissed
    room = None if end else read_room(db, event.agent)
    waiting = waiting_of(db, run, room) if room else Waiting()
    fields = _contents(record, rows, outside, _secret_schemas(db, event.agent))
    fields["effects"] = _with_deliveries(db, record, fields["effects"])
    return RunDetail(
        run_id=run_id,
        agent_name=event.agent,
        status=status,
        key=event.key,
        tenant=event.tenant,
        priority=event.priority,
        behind=run.row.behind,
        waits_for=waiting.holds,
        why_waiting=waiting.words,
        not_before=waiting.until,
        created_at=to_datetime(event.at),
        started_at=moment(record.started_at),
        ended_at=moment(end.at) if end else None,
        deployment=record.deployment,
        lease_owner=run.row.owner,
        workers=room.workers if room else None,
        checkpoint_version=record.version,
        current_step=next((s.asked.step for s in record.steps if not s.finished), None),
        quarantine=from_text(run.row.quarantine),
        retried_as=run.row.retried_as,
        resolved_by=run.row.resolved_by,
        parent_run_id=event.parent.run_id if event.parent else None,
        root_run_id=event.parent.root if event.parent else None,
        children=count_children(db, run_id),
        recovered=record.recovered,
        actions=len(actions_on(run)),
        pending=pending_request(db, run),
        sessions=sessions_of(db, record),
        source=event.source,
        trace_id=event.trace.id if event.trace and event.trace.sampled else None,
        **fields,
    )


def _with_deliveries(db: Database, record: Record, effects: list[EffectDetail]) -> list[Any]:
    """The journal knows only that a record was emitted."""
    ids = [call.asked.operation_id for call in record.writes() if call.asked.kind == e.EMIT]
    changes = {
        row.id: {"state": "rejected", "evidence": "it became a dead letter"}
        if row.rejected
        else {"state": "waiting", "evidence": row.refusal}
        for row in (rows_of(db, "read_deliveries", ids=ids) if ids else ())
    }
    return [structs.replace(each, **changes.get(each.operation_id, {})) for each in effects]


def _secret_schemas(db: Database, agent: str) -> list[dict[str, Any]]:
    found = rows_of(db, "read_secret_schemas", agent=agent)
    return list(from_text(found[0].definition)["secret_schemas"]) if found else []


def _secrets(record: Record, outside: dict[str, Any], schemas: list[dict[str, Any]]) -> set[str]:
    """With those in the payload and in operators' results, which no code may have read."""
    secrets = record.secrets()
    for each in schemas:
        payloads = [] if each["result_of"] else [record.payload, *record.collected_payloads]
        values = [*map(decode, payloads)]
        for call in record.writes():
            if call.asked.name == each["result_of"]:
                decision = _decision(call.effect_token, outside)
                values.append(shown(decision.value if decision else call.result))
        secrets.update(it for value in values for it in secrets_by_schema(each["schema"], value))
    return secrets - {"", MASK}


def contents(
    record: Record, rows: list[e.Row], outside: dict[str, Any], schemas: list[dict[str, Any]]
) -> dict[str, Any]:
    """The part of `show_run` that the journal gives, as plain dicts for the sandbox."""
    fields = _contents(record, rows, outside, schemas)
    lists = "events", "steps", "effects", "waits", "artifacts", "history", "tracebacks"
    fields |= {name: msgspec.to_builtins(fields[name]) for name in ("token_usage", "conversation")}
    return fields | {name: [structs.asdict(each) for each in fields[name]] for name in lists}


def _contents(
    record: Record, rows: list[e.Row], outside: dict[str, Any], schemas: list[dict[str, Any]]
) -> dict[str, Any]:
    """`outside` has the rows of the run's waits, by token."""
    event, ended, dismissed = record.event, record.ended, record.dismissed
    added: dict[str, Any] = {}
    secrets, questioned = _secrets(record, outside, schemas), record.open_questions()
    for outcome in record.outcomes:
        if outcome.context:
            added |= shown(outcome.context)
    return {
        "collected_into": record.collected_into,
        "events": [
            EventDetail(each.event.run_id, to_datetime(each.event.at), each.event.source)
            for each in (record.events if record.collects else ())
        ],
        "payload": masked(decode(record.payload), secrets),
        "context": event.context_with(masked(added, secrets))
        | (dismissed.context if dismissed else record.restart_links),
        "output": masked(shown(ended.output), secrets) if ended else None,
        "error": ended.error if ended else None,
        "token_usage": record.usage,
        "conversation": conversation_of(record, secrets),
        "steps": [_step(step, record, secrets) for step in record.steps],
        "effects": [
            _effect(call, record, outside, secrets, call in questioned.values())
            for call in record.writes()
        ],
        "waits": [_wait(wait, outside, secrets) for wait in record.waits.values()],
        "artifacts": [ArtifactDetail(**structs.asdict(each)) for each in record.artifacts()],
        "history": [line for row in rows for line in _history(row)],
        "tracebacks": debugging.tracebacks(rows),
    }


def find_artifact(db: Database, run_id: str, sha256: str) -> Artifact:
    """One of a run's artifacts, by the start of its digest."""
    found = [a for a in find(db, run_id).record.artifacts() if a.sha256.startswith(sha256)]
    if len(found) != 1:
        raise NotFound(
            f"The run has {'several artifacts' if found else 'no artifact'} with a SHA-256 that "
            f"starts with {sha256}. See `keylane runs show {run_id}`."
        )
    return found[0]


def _step(step: e.StepState, record: Record, secrets: set[str]) -> StepDetail:
    asked, outcome = step.asked, step.finished
    unfinished = "abandoned" if record.ended else "open"
    return StepDetail(
        step=asked.step,
        kind=asked.kind,
        name=asked.name,
        status=(outcome.failure or "completed") if outcome else unfinished,
        attempts=step.attempts,
        operation_id=asked.operation_id,
        started_at=to_datetime(asked.at),
        ended_at=moment(outcome.at) if outcome else None,
        input=masked(shown(record.request(step)), secrets) if step.attempts else None,
        output=masked(deferrals.as_shown(asked, shown(outcome.result)), secrets)
        if outcome
        else None,
        error=outcome.error if outcome else step.error,
        object=owner_name(asked),
    )


def _decision(token: str, outside: dict[str, Any]) -> e.Decision | None:
    """A decision that the run has not read, as when it had already ended."""
    row = outside.get(token)
    return msgspec.json.decode(row.decision, type=e.Decision) if row and row.decision else None


def _effect(
    call: e.StepState, record: Record, outside: dict[str, Any], secrets: set[str], questioned: bool
) -> EffectDetail:
    state, evidence, result = str(call.effect), call.evidence, call.result
    decision = _decision(call.effect_token, outside)
    if state == "unknown" and decision and decision.outcome in _RESOLVED:
        state, result = _RESOLVED[decision.outcome], decision.value
        evidence = "returned" if decision.outcome == "returned" else "operator"
    request = shown(record.request(call)) if call.request or not call.origin else None
    return EffectDetail(
        operation_id=call.asked.operation_id,
        target=call.asked.name,
        state=state,
        evidence=evidence,
        declared=call.safety,
        attempts=call.attempts,
        inherited_from=call.origin,
        request=masked(request, secrets),
        result=masked(shown(result), secrets),
        standing="in_question" if questioned else call.standing,
    )


def _wait(wait: WaitState, outside: dict[str, Any], secrets: set[str]) -> WaitDetail:
    opened = wait.opened
    decision = wait.decision or _decision(opened.token, outside)
    detail = from_text(row.detail) if (row := outside.get(opened.token)) else None
    if opened.limit:
        detail = {"limit": opened.limit}
    if detail and row and opened.outlives and row.linked_run:
        detail["linked_run"] = row.linked_run
    return WaitDetail(
        resume_token=opened.token,
        kind=opened.shown_kind,
        state="closed" if decision else "open",
        owner=opened.owner,
        opened_at=to_datetime(opened.at),
        deadline=moment(opened.deadline),
        outcome=decision.outcome if decision else None,
        decided_by=decision.by if decision else None,
        decided_at=moment(decision.at) if decision else None,
        reason=decision.reason if decision else None,
        detail=detail and masked_detail(detail, secrets),
    )


def _history(row: e.Row) -> Iterator[HistoryLine]:
    if isinstance(row, e.Checkpoint):
        for entry in row.entries:
            name = str(entry.__struct_config__.tag)
            if isinstance(entry, e.Delivered) and not entry.passed:
                name = "check_failed" if entry.answered else "check_did_not_answer"
            yield _line(entry.at, name, _fields(entry), row.version, row.worker)
    elif isinstance(row, e.Note):
        detail = {name: value for name, value in row.detail.items() if name != "tracebacks"}
        yield _line(row.at, row.action, detail)
    elif isinstance(row, Admit):
        yield _line(row.at, "admitted", {"state": row.state})
    elif isinstance(row, Append):
        yield _line(row.at, "collected", {"run_id": row.event.run_id})
    elif isinstance(row, Dismiss):
        yield _line(row.at, "dismissed", row.context)


def _fields(entry: e.Entry) -> dict[str, Any]:
    fields = structs.asdict(entry)
    if isinstance(entry, e.Asked):
        fields |= {"owner": owner_name(entry), "defaults": None}
    if isinstance(entry, e.Closed):
        decision = fields.pop("decision")
        fields |= {"outcome": decision.outcome, "by": decision.by, "reason": decision.reason}
    return {
        name: len(value) if isinstance(value, list) else value
        for name, value in fields.items()
        if value is not None and value is not False and value != ()
        if name not in ("at", "answered", "interrupted", *_NOT_IN_HISTORY)
    }


def _line(
    at: int,
    event: str,
    detail: dict[str, Any],
    checkpoint: int | None = None,
    worker: int | None = None,
) -> HistoryLine:
    detail = {name: moment(value) if name in _TIMES else value for name, value in detail.items()}
    return HistoryLine(to_datetime(at), event, checkpoint, worker, detail)
