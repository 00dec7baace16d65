"""Run a project's agents in a test: the real engine, with no service and no waiting.

sandbox = Sandbox("path/to/project")
run = sandbox.run("archive", {"path": "a.wav"}, approvals=True)
assert run.status == "completed"
sandbox.crash_test("archive", {"path": "a.wav"}, approvals=True)
"""

from keylane.formats.codec import BadRecord
from keylane.testing.report import CrashReport
from keylane.testing.sandbox import Sandbox
from keylane.testing.sandbox_run import SandboxRun

__all__ = ["BadRecord", "CrashReport", "Sandbox", "SandboxRun"]
