"""Keeps the traceback of a failure in users' code: with its run, and in the node's log."""

import structlog

from keylane.errors import AbortTool, StopProcessing
from keylane.journal.entries import Traceback
from keylane.journal.failures import traceback_of, users_frames
from keylane.journal.recorder import Recorder

log = structlog.get_logger()


def report(recorder: Recorder, error: BaseException, source: str, step: int | None = None) -> None:
    if isinstance(error, AbortTool | StopProcessing) or not users_frames(error):
        return
    own = recorder.log
    recorder.keep_traceback(Traceback(recorder.now(), source, own.hide(traceback_of(error)), step))
    fields = {"run_id": own.run_id, "agent": own.agent, "step": step, "source": source}
    log.warning("users' code raised", **fields, exception=traceback_of(error, with_data=False))
