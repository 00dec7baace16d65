"""The step that opens a run's session: it finishes the drafts of ended runs, and leaves its own."""

from contextlib import suppress
from typing import Any

from msgspec import structs

from keylane.agents.handover import ancestors_in_scope
from keylane.agents.steps import Steps
from keylane.artifacts.folder import ArtifactError
from keylane.clock import SECOND
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal import redactions
from keylane.journal.changes import as_text
from keylane.journal.collected import Sent
from keylane.journal.conversation import drafts, turns
from keylane.journal.sessions import ALL_RUNS, Head, Opening
from keylane.journal.values import decode
from keylane.lanes.keys import DotPath, decimal_key_text, decode_exactly, key_text, session_id
from keylane.messages.commands import shown_key
from keylane.messages.conversations import Message
from keylane.messages.dispatch import Admit
from keylane.project.spec import SessionSpec


def expiry(terms: SessionSpec, now: int) -> int | None:
    return now + int(terms.ttl * SECOND) if terms.ttl else None


def guards_output(steps: Steps) -> bool:
    return bool(steps.agent.spec.guardrails and steps.agent.spec.guardrails.output)


async def open_step(
    step: Step, steps: Steps, question: Message, asked_in: tuple[str, str] | None
) -> Head | None:
    await step.boundary()
    terms, record, host = steps.agent.spec.session, step.recorder.record, step.host
    key = find_key(steps, terms) if terms and terms.key else None
    above = await ancestors_in_scope(steps) if record.event.parent else []
    # A model does not choose which conversation the agent that it asks is shown.
    joined = (
        above[0].turn.head.session_id if above and (key is None or above[0].by_its_model) else ""
    )
    if asked_in and terms and terms.scope == asked_in[0]:
        joined = asked_in[1]
    if not terms or (terms.key and key is None and not joined):
        return None
    author = host.names.original(steps.agent.name)
    if joined:
        key, name = key if is_key_of(terms, key, joined) else None, joined
    else:
        _refuse_placeholder(step, terms, key)
        name = session_id(f"/{terms.scope}" if terms.scope else author, key)
    shared = (each for each in above if each.turn.head.session_id == name)
    open_turns = [each for each in shared if not each.turn.is_stored]
    opening = Opening(
        session_id=name,
        agent=steps.agent.name,
        author=author,
        scope=terms.scope,
        key=None if key is None else as_text(shown_key(steps.redactions.text(key))),
        run_id=record.event.run_id,
        now=(now := host.now()),
        expires_at=expiry(terms, now),
    )
    head, found = await host.sessions.open(opening)
    closed = [await _close(step, head, draft) for draft in found]
    if any(closed):
        head, _ = await host.sessions.open(opening)
    number = sum(map(drafts.is_opening, record.steps[: step.state.asked.step]))
    head = structs.replace(head, slot=f"{author}/{number}", replaces=await attempts(step))
    # If the session was deleted meanwhile, those turns went with it.
    if within := tuple(it.run_id for it in open_turns if it.turn.head.life == head.life):
        head = structs.replace(head, within=within)
    if terms.history:
        assert record.seed and head.slot
        question = turns.with_named_files(question)
        too_large = turns.size_of(question) > turns.MAX_MESSAGE_BYTES
        draft = drafts.Draft(
            v=1,
            run_id=opening.run_id,
            agent=opening.agent,
            slot=head.slot,
            replaces=head.replaces,
            seed=record.seed,
            number=number,
            hooked=bool(steps.agent.hook_after),
            guarded=guards_output(steps),
            question=drafts.shortened(question) if too_large else question,
            within=within,
        )
        await host.sessions.keep_draft(head, opening.run_id, as_text(draft), now)
    return head


def is_key_of(terms: SessionSpec, key: str | None, shared: str) -> bool:
    """Whether that is the key of the session, in a scope, that has the id `shared`."""
    return key is not None and session_id(f"/{terms.scope}", key) == shared


def find_key(steps: Steps, terms: SessionSpec) -> str | None:
    """A scope's key is the event's, where it has one: a member's payload may be a model's words."""
    root, _, rest = (terms.key or "").partition(".")
    event = [bytes(steps.execution.record.payload)] if terms.scope and steps.outer else []
    for payload in map(decode_exactly, (*event, steps.payload)):
        fields = payload if root == "input" else steps.json_context() | {"payload": payload}
        if (value := DotPath(rest).find(fields)) is not None:
            is_decimal = _is_decimal(steps.execution.record.events[-1], terms.payload_path, value)
            return decimal_key_text(value) if is_decimal else key_text(value)
    return None


def _is_decimal(newest: Sent, path: str | None, value: Any) -> bool:
    """A member's payload has the event's decimal only if it has passed that on."""
    if not (path and newest.event.has_decimal_at(path)):
        return False
    return bool(DotPath(path).find(decode_exactly(bytes(newest.payload))) == value)


def _refuse_placeholder(step: Step, terms: SessionSpec, key: str | None) -> None:
    guarded = (each.asked.kind == redactions.KIND for each in step.recorder.record.steps)
    if key and "_REDACTED]" in key and any(guarded):
        raise StepFailed(
            f"a guardrail has redacted the session's key, {terms.key}, so everybody would share "
            'one conversation. Read it from `context["payload"]`, which stays whole'
        )


async def attempts(step: Step) -> tuple[str, ...]:
    """The runs that may have left a turn for this event: itself, and those that it retries."""
    record = step.recorder.record
    if not record.inherited_at:
        return ()
    runs, earlier = [record.event.run_id], record.event.retry_of
    while earlier and earlier not in runs:
        runs.append(earlier)
        rows = await step.host.journal(earlier)
        earlier = rows[0].event.retry_of if rows and isinstance(rows[0], Admit) else None
    return tuple(runs)


async def _close(step: Step, head: Head, text: str) -> bool:
    """Make a turn of a draft, unless it is one that this run's present plan has left."""
    host, record, draft = step.host, step.recorder.record, drafts.decode_draft(text)
    own = draft.run_id == record.event.run_id
    if own and draft.seed == record.seed:
        return False
    unfinished = drafts.Unfinished(text, await host.journal(draft.run_id))
    if own and not unfinished.began:
        return False
    decisions = await host.sessions.decisions(unfinished.doubts)
    for value in (*unfinished.values, *(it.value for it in decisions.values() if it)):
        with suppress(ArtifactError):
            await step.values.fetch(value)
    latest = structs.replace(head, runs=ALL_RUNS)
    history = turns.decode_history(await host.sessions.history(latest) if draft.replaces else [])
    closing = unfinished.closing(
        head.life, history, decisions, lambda value: decode(step.values.json(value))
    )
    await host.sessions.close_draft(closing)
    return True
