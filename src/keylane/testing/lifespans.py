"""The lifespans that sandboxes have open.

Sandboxes of the same code may share its modules, and so the globals that a lifespan sets. They
share one entry too. When one of them exits it, the next run of another enters it again.
"""

import functools
import threading
from types import ModuleType

from keylane.engine.lifespan import Lifespan
from keylane.project.code import LIFESPAN, LifespanFunction, ProjectCode
from keylane.testing.loop import executor, run

_open: dict[ModuleType, tuple[ProjectCode, Lifespan]] = {}


def enter_lifespan(code: ProjectCode) -> None:
    """Unless it is open. Raises `LifespanFailed` if it cannot be entered, or has ended."""
    if not code.lifespan:
        return
    module = code.module(LIFESPAN)
    if module not in _open:
        _open[module] = code, run(_enter(code.lifespan))
        _exit_with_the_interpreter()
    elif (lifespan := _open[module][1]).ended:
        del _open[module]
        lifespan.check()


def exit_lifespan(code: ProjectCode) -> None:
    # This activates the code, which may import more of itself as it exits.
    if code.lifespan and (entry := _open.pop(code.module(LIFESPAN), None)):
        run(entry[1].exit())


async def _enter(function: LifespanFunction) -> Lifespan:
    lifespan = Lifespan(function, executor())
    await lifespan.wait_entered()
    return lifespan


@functools.cache
def _exit_with_the_interpreter() -> None:
    def exit_all() -> None:
        for code, _ in reversed(list(_open.values())):
            exit_lifespan(code)

    # `atexit` is too late: Python first waits for the threads that a lifespan would end.
    threading._register_atexit(exit_all)  # type: ignore[attr-defined]
