"""One Temporal execution as receipts, and the reporter for its activities.

Continue-as-new, a retry, a cron schedule and a reset each start another execution in a chain.
The chain is the run. Every time is Temporal's own, so whoever looks sends the same receipts.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio import activity
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHistoryEventFilterType,
)
from temporalio.service import RPCError, RPCStatusCode

from keylane.errors import UsageError
from keylane.messages.receipts import Heartbeat, Receipt, Status, Wait
from keylane.messages.verdicts import RunStatus
from keylane.receipts import Receipts, Reporter

Description = WorkflowExecutionDescription

RPC_TIMEOUT = timedelta(seconds=10)
# How long a delayed execution has, once it is due, to report its first progress.
TIME_TO_START = timedelta(seconds=60)
_MIN_RETENTION = timedelta(days=1)
_ENDINGS: dict[WorkflowExecutionStatus | None, RunStatus] = {
    WorkflowExecutionStatus.COMPLETED: "completed",
    WorkflowExecutionStatus.FAILED: "failed",
    WorkflowExecutionStatus.TIMED_OUT: "failed",
    WorkflowExecutionStatus.CANCELED: "cancelled",
    WorkflowExecutionStatus.TERMINATED: "cancelled",
}


def chain_of(execution: Description) -> str:
    """The run id of the chain's first execution."""
    return execution.raw_info.first_run_id or execution.run_id


async def describe(client: Client, workflow_id: str, run_id: str | None) -> Description | None:
    """Without a run id, the workflow's latest execution. None if Temporal has removed it."""
    try:
        handle = client.get_workflow_handle(workflow_id, run_id=run_id)
        return await handle.describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


async def receipts_of(client: Client, execution: Description, now: datetime) -> set[Receipt]:
    run: dict[str, Any] = {"v": 1, "workflow_id": execution.id, "run_id": chain_of(execution)}
    # A reset may follow the chain's end, which has then been reported.
    restart = None if chain_of(execution) == execution.run_id else execution.start_time
    running: dict[str, Any] = run | {"status": "running", "restarted_at": restart}
    receipts: set[Receipt] = {
        # A running status is progress, and merely starting again is none.
        Status(**running, at=await _chain_start(client, execution)),
        Heartbeat(**run, at=_last_heartbeat(execution)),
    }
    more = execution.raw_description.workflow_extended_info
    if more.HasField("last_reset_time"):  # a fresh start that someone chose
        receipts.add(Status(**running, at=more.last_reset_time.ToDatetime(UTC)))
    if delay := _delay(run, execution, now):
        receipts.add(delay)
    ending = _ENDINGS.get(execution.status)
    if ending and execution.close_time and not await _has_successor(client, execution):
        receipts.add(Status(**run, at=execution.close_time, status=ending))
    return receipts


async def _chain_start(client: Client, execution: Description) -> datetime:
    if chain_of(execution) == execution.run_id:
        return execution.start_time
    first = await describe(client, execution.id, chain_of(execution))
    return first.start_time if first else execution.start_time - _MIN_RETENTION


async def _has_successor(client: Client, execution: Description) -> bool:
    latest = await describe(client, execution.id, None)
    if latest is None or latest.run_id == execution.run_id:
        return False
    if chain_of(latest) == chain_of(execution):
        return True
    # Another chain has taken the workflow id, so only the closing event can tell.
    handle = client.get_workflow_handle(execution.id, run_id=execution.run_id)
    async for event in handle.fetch_history_events(
        event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT, rpc_timeout=RPC_TIMEOUT
    ):
        attributes = getattr(event, event.WhichOneof("attributes") or "", None)
        return bool(getattr(attributes, "new_execution_run_id", ""))
    return False


def _last_heartbeat(execution: Description) -> datetime:
    stamps = [
        stamp.ToDatetime(UTC)
        for pending in execution.raw_description.pending_activities
        for stamp in (pending.last_started_time, pending.last_heartbeat_time)
    ]
    return max([execution.start_time, *stamps])


def _due(execution: Description) -> datetime:
    return execution.execution_time or execution.start_time


def _delay(run: dict[str, Any], execution: Description, now: datetime) -> Wait | None:
    """A retry's backoff, a cron interval or a start delay is a wait."""
    if _due(execution) - execution.start_time < timedelta(seconds=2):
        return None
    wait: dict[str, Any] = run | {"wait_id": f"start-{execution.run_id}"}
    deadline = _due(execution) + TIME_TO_START
    if execution.close_time or now >= deadline:
        return Wait(**wait, at=min(deadline, execution.close_time or deadline), state="closed")
    wait |= {"owner": "temporal", "resume_token": execution.run_id}
    return Wait(**wait, at=execution.start_time, state="open", deadline=deadline)


async def activity_run(receipts: Receipts, client: Client | None = None) -> Reporter:
    """The reporter of the workflow whose activity is executing.

    It asks Temporal which chain of executions that is. Temporal gives a sync activity no client,
    so there, pass one: `asyncio.run(activity_run(receipts, client))`.
    """
    info = activity.info()
    if not info.workflow_id:
        raise UsageError("This activity belongs to no workflow, so it has no run to report on.")
    client = client or activity.client()
    handle = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    return receipts.run(info.workflow_id, chain_of(await handle.describe()))
