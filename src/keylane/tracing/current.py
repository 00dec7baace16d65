"""This process's tracer, if the variables ask for one. Only then is the SDK imported."""

from typing import TYPE_CHECKING

import structlog

from keylane.errors import UsageError
from keylane.tracing.variables import wanted_exporters

if TYPE_CHECKING:
    from keylane.tracing.tracer import Tracer

tracer: "Tracer | None" = None

log = structlog.get_logger()


def start(*, quiet: bool = False) -> None:
    """Wrong variables stop nothing. A child is `quiet` about them, since its node has spoken."""
    global tracer
    try:
        if not tracer and (exporters := wanted_exporters()):
            from keylane.tracing.tracer import Tracer

            tracer = Tracer(exporters)
    except Exception as error:  # the SDK raises several kinds for a value that it cannot use
        if not quiet:
            cause = str(error) if isinstance(error, UsageError) else repr(error)
            log.error("no spans are exported", cause=cause)


def flush() -> None:
    if tracer:
        tracer.flush()
