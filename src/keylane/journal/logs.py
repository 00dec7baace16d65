"""What users' code says with `logging`: marked with its run, kept with it, and never repeated."""

import logging
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keylane.journal import failures
from keylane.journal.entries import LogLine
from keylane.journal.values import hide
from keylane.messages.traces import Trace
from keylane.scrubbing import print_filters

MAX_LINES = 1000
MAX_CHARACTERS = 500_000
MAX_LINE_LENGTH = 4000
FULL = "The run's log is full. Later lines are only in the node's own log."
MUTED = -1  # a level below every handler's


class RunLog:
    """Users' threads add lines, and the run's next checkpoint takes them."""

    def __init__(
        self, run_id: str, agent: str, used: tuple[int, int] = (0, 0), trace: Trace | None = None
    ) -> None:
        self.run_id = run_id
        self.agent = agent
        self.trace = trace
        self.lines: list[LogLine] = []
        self.secrets: set[str] = set()  # of the secret types that have crossed its steps
        self._count, self._characters = used

    @property
    def ids(self) -> dict[str, str]:
        """What marks a line of the node's log as this run's."""
        return {"run_id": self.run_id} | ({"trace_id": self.trace.id} if self.trace else {})

    def hide(self, text: str) -> str:
        return hide(text, self.secrets)

    @property
    def full(self) -> bool:
        return self._count >= MAX_LINES or self._characters >= MAX_CHARACTERS

    def add(self, record: logging.LogRecord, step: int | None, after: int | None) -> None:
        if self.full:
            return
        at, text = int(record.created * 1e6), record.getMessage()
        if record.exc_info and (error := record.exc_info[1]) is not None:
            text += "\n" + failures.traceback_of(error)
        text = failures.storable(self.hide(text), MAX_LINE_LENGTH)
        name = failures.storable(record.name, 200)
        self.keep(LogLine(at, record.levelname.lower(), name, text, step, after))

    def keep(self, line: LogLine) -> None:
        if self.full:
            return
        self.lines.append(line)
        self._count, self._characters = self._count + 1, self._characters + len(line.text)
        if self.full:
            self.lines.append(LogLine(line.at, "warning", "keylane", FULL))

    def take(self) -> tuple[LogLine, ...]:
        if not self.lines:
            return ()
        taken = tuple(self.lines)
        del self.lines[: len(taken)]
        return taken


@dataclass(slots=True)
class Speaker:
    """The code that is running now: a step's, a check's or a workflow's own."""

    log: RunLog
    step: int | None = None
    name: str | None = None
    asked_at: int | None = None  # when its step was, which names the step's span
    after: int | None = None  # how many outcomes a workflow has been handed
    muted: bool = False  # a workflow is being replayed


speaker: ContextVar[Speaker | None] = ContextVar("speaker", default=None)
_projects: tuple[str, ...] = ()


def listen_to(project: Path) -> None:
    """From now on, see every log record before any handler does."""
    global _projects
    if not _projects:
        print_filters.append(_without_own_secrets)
        earlier = logging.getLogRecordFactory()
        logging.setLogRecordFactory(lambda *args, **kwargs: _heard(earlier(*args, **kwargs)))
    _projects = tuple({*_projects, f"{project}/"})


def _without_own_secrets(text: str) -> str:
    who = speaker.get()
    return who.log.hide(text) if who else text


def in_project(path: str) -> bool:
    """Whether the file is a project's own, and no library that is installed in its folder."""
    return path.startswith(_projects) and "/site-packages/" not in path


def _heard(record: logging.LogRecord) -> logging.LogRecord:
    who, path = speaker.get(), record.pathname
    if not path:  # a blank, which `makeLogRecord` goes on to fill
        return record
    if who and who.muted:
        record.levelno = MUTED
        return record
    # A library's chatter, such as each URL that it fetches, counts only if it was asked for.
    if not (in_project(path) or record.levelno >= logging.WARNING or _has_level(record.name)):
        return record
    fields: dict[str, Any] = {}
    if who:
        fields = {**who.log.ids, "agent": who.log.agent, "step": who.step}
        fields |= {"step_name": who.name} if who.name else {}
        with suppress(Exception):  # its handlers report a message that cannot be formatted
            if who.log.secrets:
                record.msg, record.args = who.log.hide(record.getMessage()), None
            if record.levelno >= logging.INFO:
                who.log.add(record, who.step, who.after)
    vars(record)["keylane"] = fields
    return record


def _has_level(name: str) -> bool:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger and logger.parent and not logger.level:
        logger = logger.parent
    return bool(logger and logger.parent)
