"""How a child ended, in words, and where its project's code was."""

import re
import signal
from pathlib import Path
from traceback import FrameSummary
from typing import NamedTuple

from keylane.journal.failures import stack_of

MAX_STACKS = 5
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Death(NamedTuple):
    cause: str  # it follows "its process"
    stack: str = ""
    functions: tuple[str, ...] = ()  # the project's that are in the stack
    froze: bool = False
    clean: bool = False


def death_of(status: int, dump: str, project: Path, frozen_for: float | None) -> Death:
    """`dump` is what `faulthandler` wrote."""
    threads = [thread for thread in dump.split("\n\n") if _FRAME.search(thread)]
    if frozen_for is None:  # it says which thread crashed
        threads = [thread for thread in threads if "Current thread 0x" in thread] or threads
    stacks = [own for thread in threads if (own := _from_project_on(thread, project))]
    texts = list(dict.fromkeys(map(stack_of, stacks)))[:MAX_STACKS]
    frames = (each for stack in stacks for each in stack)
    functions = tuple(sorted({f.name for f in frames if f.filename.startswith(f"{project}/")}))
    if frozen_for is not None:
        return Death(f"froze for {frozen_for:g} s", "\n".join(texts), functions, froze=True)
    return Death(_cause(status), "\n".join(texts), functions)


def _from_project_on(thread: str, project: Path) -> list[FrameSummary]:
    frames = [
        FrameSummary(file.encode().decode("unicode_escape"), int(line), name)
        for file, line, name in reversed(_FRAME.findall(thread))
    ]
    for number, frame in enumerate(frames):
        if frame.filename.startswith(f"{project}/") and "/site-packages/" not in frame.filename:
            return frames[number:]
    return []


def _cause(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, as when memory runs out"
    names = {each.value: each.name for each in signal.Signals}
    return f"was ended by {names.get(-status, f'signal {-status}')}"
