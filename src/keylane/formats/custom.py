"""The project's own formats: `decode:` and `encode:`. Each has a child process, and calls block."""

import queue
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from keylane.formats.codec import BadRecord, Unavailable
from keylane.formats.custom_call import TextHeaders
from keylane.lanes.payloads import kafka_key_text
from keylane.processes.channel import Message
from keylane.processes.child import CANNOT_START, Child
from keylane.processes.deaths import Death
from keylane.processes.launch import launch_for
from keylane.project.model import Project
from keylane.streams.handler import Headers

CALL_SECONDS = 30.0  # for one record
START_SECONDS = 300.0
_TICK = 0.25  # time is counted in looks, so that a paused machine accuses no record

T = TypeVar("T")


class _Lost(Exception):
    """The process has ended, or has said nothing for too long. The text follows "its process"."""


class _Silent(_Lost):
    pass


class _Codec:
    _verb: str

    def __init__(self, project: Project, reference: str, hash_seed: int = 0) -> None:
        self._reference = reference
        self._launch = launch_for(project.directory, hash_seed)
        self._sources = project.code.sources
        self._secrets = [name for agent in project.agents.values() for name in agent.spec.secrets]
        self._turn = threading.Lock()
        self._child: Child | None = None

    def close(self) -> None:
        """End its process. A later call starts another."""
        child, self._child = self._child, None
        if child:
            self._end()

    def _call_each(self, calls: Sequence[tuple[bytes, TextHeaders]]) -> list[Any]:
        """From the first `Unavailable` on, every answer is that."""
        answers: list[Any] = []
        suspect = None  # the call during which the last process ended
        with self._turn:
            while len(answers) < len(calls):
                try:
                    self._ask(calls[len(answers) :], answers)
                except Unavailable as outage:
                    answers += [outage] * (len(calls) - len(answers))
                except _Lost as loss:
                    self.close()
                    # It may have been killed from outside, so only a second end blames the record.
                    if isinstance(loss, _Silent) or suspect == len(answers):
                        answers.append(BadRecord(self._about(loss)))
                    else:
                        suspect = len(answers)
        return answers

    def _ask(self, calls: Sequence[tuple[bytes, TextHeaders]], answers: list[Any]) -> None:
        (self._child or self._start()).send("call", calls)
        for _ in calls:
            _, answer = self._hear(CALL_SECONDS)
            if isinstance(answer, Unavailable):
                raise answer
            answers.append(answer)

    def _start(self) -> Child:
        self._said: queue.SimpleQueue[Message] = queue.SimpleQueue()
        said, module = self._said, "keylane.formats.custom_process"
        try:
            self._child = child = Child(module, "codec", self._launch, said.put, said.put)
        except CANNOT_START as error:
            raise Unavailable(self._about(f"cannot be started: {error}")) from None
        self._end = weakref.finalize(self, child.kill)
        child.send("start", self._verb, self._reference, self._sources, self._secrets)
        try:
            if failure := self._hear(START_SECONDS)[1]:
                raise _Lost(f"failed: {failure}")
        except _Lost as loss:
            self.close()
            raise Unavailable(self._about(f"did not start. It {loss}")) from None
        return child

    def _hear(self, seconds: float) -> Message:
        for _ in range(round(seconds / _TICK)):
            with suppress(queue.Empty):
                if isinstance(message := self._said.get(timeout=_TICK), Death):
                    raise _Lost(message.cause)
                return message
        raise _Silent(f"gave no answer in {seconds:g} s")

    def _about(self, what: object) -> str:
        return f"the process of the codec {self._reference} {what}"


class Decoder(_Codec):
    """The `Reader` for `decode:`."""

    _verb = "decode"

    def ready(self, data: bytes, headers: Headers) -> bool:
        return False

    def read(self, data: bytes, headers: Headers) -> bytes:
        return _raised(self.read_many([(data, headers)])[0])

    def read_many(
        self, records: Sequence[tuple[bytes, Headers]]
    ) -> list[bytes | BadRecord | Unavailable]:
        return self._call_each([(data, as_text(headers)) for data, headers in records])


class Encoder(_Codec):
    """The `Writer` for `encode:`."""

    _verb = "encode"

    def ready(self) -> bool:
        return False

    def write(self, value: bytes) -> bytes:
        return _raised(self.write_many([(value, {})])[0])[0]

    def write_many(
        self, records: Sequence[tuple[bytes, TextHeaders]]
    ) -> list[tuple[bytes, TextHeaders] | BadRecord | Unavailable]:
        """Each value with its headers, which the function may change."""
        return self._call_each(records)


def as_text(headers: Headers) -> TextHeaders:
    return {name: kafka_key_text(value) for name, value in headers}


def _raised(answer: T | BadRecord | Unavailable) -> T:
    if isinstance(answer, BadRecord | Unavailable):
        raise answer
    return answer
