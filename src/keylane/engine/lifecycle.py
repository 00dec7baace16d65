"""What a worker does with a run that it has claimed: check it, execute it, and release it."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import msgspec
import structlog

from keylane import metrics
from keylane.clock import SECOND
from keylane.engine import cancelling, deliverable, deploys, resume, tracebacks
from keylane.engine.children import outputs
from keylane.engine.execution import AgentCode, Execution
from keylane.engine.kept_state import keeping
from keylane.engine.replay import Replay
from keylane.engine.values import StoreWaitEnded
from keylane.errors import KeylaneError, StepFailed
from keylane.ids import new_seed
from keylane.journal import entries as e
from keylane.journal.changes import Change, End, Move, as_text
from keylane.journal.failures import describe, raised_for
from keylane.journal.guardrails import block_of
from keylane.journal.recorder import Recorder
from keylane.journal.values import MAX_INLINE_BYTES, MAX_PUBLISHED_BYTES, decode, encode
from keylane.messages.results import Ending

log = structlog.get_logger()
durations = cache(metrics.RUN_DURATION.labels)


async def execute_run(execution: Execution, code: AgentCode, release: Callable[[], object]) -> None:
    """`release` is called just before the last commit, after which the run may be claimed again."""
    try:
        try:
            move = await _run(execution, code)
        except BaseException:
            execution.stop_resting()
            raise
        finally:
            execution.drop_code()
        release()
        rests = execution.resting  # then it may go on as soon as this is stored
        await execution.save(move)
        if not rests:
            execution.forget_steps()
    except resume.Quarantine as quarantine:
        release()
        await _quarantine(execution, quarantine.reasons)
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as fault:
        # Failing the run would release its key, perhaps with a call still in flight.
        if not isinstance(fault, KeylaneError):
            log.exception("a fault in Keylane", **execution.recorder.log.ids)
        execution.stop_resting()
        release()
        await _quarantine(execution, [describe(fault)])


async def _run(execution: Execution, code: AgentCode) -> Move | End:
    record = execution.record
    if record.cancel and not execution.may_handle_cancel:
        return _end_without_handlers(execution)
    if execution.resting:  # it has passed the checks, on this very deployment
        execution.recorder.start(execution.agent.spec, execution.host.project.deployment, "", False)
    elif not execution.begun:
        if execution.makes_way():
            return _end(execution, "cancelled")
        execution.limit_store_waits()
        try:
            migrated = await resume.prepare(execution, code)
        except StoreWaitEnded as ended:
            if record.choice and not execution.values.cancelled:  # leave it to the operator again
                raise resume.Quarantine([str(ended)]) from None
            skipped = str(ended) if execution.may_handle_cancel else None
            return _end_waiting_for_store(execution, skipped)
        unknown = record.cancel and record.suspended and record.suspended.rests
        if unknown and _is_bare(await deploys.rehearsal(execution, code, migrated)):
            return _end_without_handlers(execution)
        deployment = execution.host.project.deployment
        execution.recorder.start(execution.agent.spec, deployment, new_seed(), migrated)
    await execution.drive(code)
    replay = execution.replay
    if replay.loop.overrun:
        tracebacks.report_overrun(execution.recorder, replay.loop.overrun)
    if replay.divergence:
        raise resume.Quarantine([replay.divergence])
    if execution.restarted_by:
        return _end(execution, "cancelled")
    if execution.steps and not execution.cancelled:
        return _suspend(execution)
    if execution.cancelled or execution.cancel_asked:
        return _end(execution, "cancelled", _unfinished_compensation(execution))
    if record.timed_out:
        return _end(execution, "failed", f"timed out after {record.timed_out.seconds:g} s")
    try:
        output = _output(execution)
        state = keeping.outcome(execution)
        stored = e.Stored(msgspec.Raw(output))
        if len(output) > MAX_INLINE_BYTES:
            stored = await execution.values.store_json(output, "the run's output", keep=False)
        if record.has_parent and not replay.stopped:
            stored = await outputs.with_types(execution.values, stored, replay.main.result())
        if execution.values.typed:
            stored = msgspec.structs.replace(stored, types=await _types(execution, output))
    except StoreWaitEnded:
        return _end_waiting_for_store(execution)
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and not replay.main.cancelled():
            raise
        tracebacks.report(execution.recorder, error, "the workflow")
        text = replay.redactions.text(described := describe(error))
        wraps = _wraps_failure(execution, error, reworded=text != described)
        return _end(execution, "failed", text, wraps=wraps)
    block = block_of(record)
    if execution.agent.deliverable and not block:
        added = replay.results.added | keeping.for_the_check(record, state and state.own)
        await deliverable.check(execution, decode(output), added)
    published = output if len(output) <= MAX_PUBLISHED_BYTES else encode(stored.artifact, "")
    if block and block.fail_run:
        why = f"blocked by the {block.direction} guardrail {block.guardrail}: {block.reason}"
        return _end(execution, "failed", why, stored, published)
    if state:
        keeping.keep(execution, state)
    return _end(execution, "completed", None, stored, published)


def _end_without_handlers(execution: Execution) -> End:
    record, has_workflow = execution.record, execution.agent.has_workflow
    unreached = None if record.forced else cancelling.unreached(record, has_workflow)
    error = cancelling.cut_short(record, cancelling.FORCED) or unreached
    return _end(execution, "cancelled", error)


def _wraps_failure(execution: Execution, error: BaseException, reworded: bool) -> bool:
    if not (last := execution.record.last_failure()):
        return False
    own, *reported = (execution.recorder.log.hide(describe(each)) for each in raised_for(error))
    return last.error in reported or (reworded and last.error == own)


def _unfinished_compensation(execution: Execution) -> str | None:
    record, replay = execution.record, execution.replay
    if (error := cancelling.error_of(replay)) is not None:
        tracebacks.report(execution.recorder, error, "the workflow")
    if execution.out_of_time:
        limit = execution.agent.spec.cancel_timeout
        return f"it took longer than the cancel_timeout of {limit:g} s"
    if execution.cancelled:
        return cancelling.cut_short(record, cancelling.FORCED)
    unfinished = cancelling.unfinished(record, replay) if record.cancelling else None
    return unfinished or cancelling.unreached(record, execution.agent.has_workflow)


def _end_waiting_for_store(execution: Execution, handlers_skipped: str | None = None) -> End:
    if execution.values.cancelled or execution.record.cancel:
        return _end(execution, "cancelled", handlers_skipped)
    seconds = execution.agent.spec.timeout or 0
    if not execution.record.timed_out:
        execution.recorder.add(e.TimedOut(execution.recorder.stamp(), seconds))
    return _end(execution, "failed", f"timed out after {seconds:g} s")


def _output(execution: Execution) -> bytes:
    """The JSON of what the run's code came to. Raises what the code raised."""
    replay = execution.replay
    if replay.loop.overrun:
        raise StepFailed(replay.loop.overrun.error)
    if replay.stopped:
        return bytes(execution.values.json(replay.stopped.result))
    if not replay.main.done():
        raise StepFailed("the workflow awaits something that is not a step, so it can never go on")
    return encode(replay.main.result(), "the run's output")


async def _types(execution: Execution, output: bytes) -> str | None:
    value = None if execution.replay.stopped else execution.replay.main.result()
    results = (step.finished.result for step in reversed(execution.record.steps) if step.finished)
    return await execution.values.output_types(value, output, results)


def _is_bare(dropped: Replay) -> bool:
    # A child may complete as the cancel comes, and its output may lead the code into a `try`.
    steps = dropped.recorder.record.steps
    awaits_child = any(step.asked.kind == e.AGENT and not step.finished for step in steps)
    return not (dropped.has_handlers or awaits_child)


def _suspend(execution: Execution) -> Move:
    recorder, rests = execution.recorder, execution.resting
    until, counted = execution.steps.next_due(), execution.steps.counted_until()
    if (stage := execution.record.cancelling) and stage.deadline:
        until = min(until or stage.deadline, stage.deadline)
    execution.drop_code()
    bare = not rests and _is_bare(execution.replay)
    recorder.add(e.Suspended(recorder.stamp(), until, counted, bare, rests))
    run_id, keeper = execution.record.event.run_id, execution.host.worker if rests else None
    return Move(run_id, "waiting", until, execution.mail, keeper=keeper)


def _end(
    execution: Execution,
    status: Ending,
    error: str | None = None,
    output: e.Stored = e.NOTHING,
    published: bytes = b"null",
    wraps: bool = False,
) -> End:
    record = execution.record
    restarted = status == "failed" and record.interrupted and not record.inherited_at
    if restarted and (unreached := cancelling.unreached(record, execution.agent.has_workflow)):
        wraps |= bool((last := record.last_failure()) and last.error == error)
        error = f"{error} ({unreached}, and this run did not get that far)"
    end = execution.recorder.end(status, error, output, published, wraps, execution.restarted_by)
    if record.started_at:
        durations(record.event.agent).observe((end.at - record.started_at) / SECOND)
    if status == "failed":
        keeping.count_refusal(execution)
        # The error may quote the payload, so it stays in the run's record.
        log.warning("run failed", agent=record.event.agent, **execution.recorder.log.ids)
    return end


async def _quarantine(execution: Execution, reasons: list[str]) -> None:
    """Only the note is stored: whatever this execution added to the record is left out."""
    record, host = execution.record, execution.host
    recorder = Recorder(record, execution.recorder.stamp, host.worker)
    recorder.reporter.quarantine("open")
    change = quarantine_change(
        record.event.run_id,
        recorder.stamp(),
        reasons,
        execution.recorder.tracebacks,
        recorder.log.ids,
    )
    change.outgoing = recorder.reporter.outgoing
    with contextlib.suppress(KeylaneError):
        if writes := execution.drop_calls():
            # It keeps its worker until they end, so that no operator can free its key before.
            released = change.move
            assert isinstance(released, Move)
            change.move = msgspec.structs.replace(released, state="lingering")
            with contextlib.suppress(KeylaneError):
                await host.commit(change)
            for call in writes:
                await call.wait()
            change = Change(change.run_id, move=released)
        await host.commit(change)


def quarantine_change(
    run_id: str,
    at: int,
    reasons: list[str],
    raised: Sequence[e.Traceback] = (),
    ids: Mapping[str, str] | None = None,
) -> Change:
    log.warning("run quarantined", **(ids or {"run_id": run_id}))
    detail = {"reasons": reasons, **({"tracebacks": raised} if raised else {})}
    note = msgspec.json.encode(e.Note(1, at, "quarantined", detail))
    return Change(run_id, note, move=Move(run_id, "ready", quarantine=as_text(reasons)))
