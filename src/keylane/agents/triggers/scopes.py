"""Names a call that has no operation id which a retry would inherit, so that it finds its child."""

from keylane.engine.step import Step
from keylane.journal.values import digest
from keylane.messages.dispatch import Admit


async def name_of(step: Step, scope: tuple[object, ...]) -> str:
    """`scope` is from `Replay.nth`. With none, the operation id will do."""
    if not scope:
        return step.state.asked.operation_id or ""
    event = step.recorder.record.event
    first, earlier = event.run_id, event.retry_of
    while earlier:
        rows = await step.host.journal(first := earlier)
        earlier = rows[0].event.retry_of if rows and isinstance(rows[0], Admit) else None
    return digest(first.encode(), repr(scope).encode())
