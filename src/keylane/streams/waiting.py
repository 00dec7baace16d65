"""A partition that waits for slow work on its records, which is done beside the loop.

Nothing of this is stored. The position stays before the first record that waits, so whoever owns
the partition next reads it again.
"""

import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from confluent_kafka import Message

from keylane.scrubbing import scrub
from keylane.streams.clients import offset_of
from keylane.streams.handler import Prepare

T = TypeVar("T")

_MOST_RECORDS, _MOST_BYTES = 4000, 2**20  # from either on, no more of the partition is fetched
_ROUND = 0.25  # seconds of work, after which what is done gets committed
_RETRY_AFTER = 1.0
_FIRST_TRY = 2  # records. The work goes on only while `prepare` answers for all that it is given


class Wait(Exception):
    """The record cannot be handled yet, nor can any after it in its partition."""

    def __init__(self, prepare: Prepare[Any], cause: str | None) -> None:
        self.prepare = prepare
        self.cause = cause  # why the last try failed


class Backlog:
    """One partition's records that wait, and what has been prepared for them."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.cause: str | None = None
        self.paused = False
        self._bytes = 0
        self._prepared: dict[Prepare[Any], dict[int, Any]] = {}  # by offset
        self._done = threading.Event()
        self._dropped = threading.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    @property
    def full(self) -> bool:
        return len(self.messages) >= _MOST_RECORDS or self._bytes >= _MOST_BYTES

    def prepared(self, prepare: Prepare[T], message: Message) -> T:
        try:
            result: T = self._prepared[prepare][offset_of(message)]
        except KeyError:
            raise Wait(prepare, self.cause) from None
        return result

    def add(self, messages: Sequence[Message]) -> None:
        last = offset_of(self.messages[-1]) if self.messages else -1
        new = [message for message in messages if offset_of(message) > last]
        self.messages += new
        self._bytes += sum(len(each) + len(each.key() or b"") for each in new)

    def take(self) -> list[Message]:
        messages, self.messages, self._bytes = self.messages, [], 0
        return messages

    def start(self, wait: Wait, messages: list[Message]) -> None:
        first = offset_of(messages[0])
        self._prepared = {
            prepare: {offset: each for offset, each in results.items() if offset >= first}
            for prepare, results in self._prepared.items()
        }
        self.add(messages)
        self._done.clear()
        # A daemon, so that a call which does not return keeps no process from ending.
        work = wait.prepare, messages
        threading.Thread(target=self._work, args=work, name="prepare", daemon=True).start()

    def drop(self) -> None:
        self._dropped.set()

    def _work(self, prepare: Prepare[Any], messages: list[Message]) -> None:
        if self.cause:
            self._dropped.wait(_RETRY_AFTER)
        results = self._prepared.setdefault(prepare, {})
        done, count, end = 0, _FIRST_TRY, time.monotonic() + _ROUND
        try:
            while (some := messages[done : done + count]) and not self._dropped.is_set():
                made = prepare(some)
                results.update(zip(map(offset_of, some), made, strict=False))
                done, count, self.cause = done + len(made), count * 4, None
                if len(made) < len(some) or time.monotonic() > end:
                    break
        except Exception as error:
            self.cause = scrub(str(error)[:1000]) or type(error).__name__
        finally:
            self._done.set()
