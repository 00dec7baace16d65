"""What an activity uses to report progress, waits, effects and deliverables."""

from temporalio import activity
from temporalio.client import Client

from keylane.errors import UsageError
from keylane.health.temporal.executions import chain_of
from keylane.receipts import Receipts, Reporter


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
