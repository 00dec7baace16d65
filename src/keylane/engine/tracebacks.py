"""Keeps the traceback of a failure in users' code: with its run, and in the node's log."""

import structlog

from keylane.calls.overruns import Overrun
from keylane.errors import AbortTool, StopProcessing
from keylane.journal.entries import Traceback
from keylane.journal.failures import Relayed, traceback_of, users_frames
from keylane.journal.recorder import Recorder

log = structlog.get_logger()


def report(recorder: Recorder, error: BaseException, source: str, step: int | None = None) -> None:
    if isinstance(error, AbortTool | StopProcessing):
        return
    if error.tracebacks[0] if isinstance(error, Relayed) else users_frames(error):
        traces = traceback_of(error), traceback_of(error, with_data=False)
        _keep(recorder, "users' code raised", source, step, *traces)


def report_overrun(recorder: Recorder, overrun: Overrun) -> None:
    _keep(recorder, "a workflow did not yield", "the workflow", None, overrun.stack, overrun.stack)


def _keep(
    recorder: Recorder, event: str, source: str, step: int | None, text: str, without_data: str
) -> None:
    own = recorder.log
    recorder.keep_traceback(Traceback(recorder.now(), source, own.hide(text), step))
    fields = {**own.ids, "agent": own.agent, "step": step, "source": source}
    log.warning(event, **fields, exception=without_data)
