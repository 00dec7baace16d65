"""Health for workflows that run on Temporal. It needs the `temporal` extra."""

from importlib.util import find_spec

from keylane.errors import UsageError

if find_spec("temporalio") is None:
    raise UsageError("Temporal support is not installed. Run: pip install 'keylane[temporal]'")

from keylane.health.temporal.executions import activity_run

__all__ = ["activity_run"]
