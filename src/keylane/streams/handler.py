"""The contract between the transactional loop and the stages that run in it.

A handler does no I/O and reads no clock. All that it changes, sends and schedules for a batch
commits in one Kafka transaction with the batch's position, or not at all.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from confluent_kafka import Message

Row = TypeVar("Row")
Headers = list[tuple[str, bytes | None]]
T = TypeVar("T")
Action = Callable[[], object]
Prepare = Callable[[Sequence[Message]], Sequence[T]]


class Table(Protocol[Row]):
    """One partition's rows, backed by a compacted changelog. Rows are msgspec values.

    A row that was changed in place must be `put` again. It is encoded once per transaction.
    Its `v`, if it has one, is the version under which it is stored.
    """

    def get(self, key: str) -> Row | None: ...

    def put(self, key: str, row: Row, due: int | None = None) -> None:
        """Store a row. At `due` (microseconds) the handler's `wake` is called with its key."""

    def delete(self, key: str) -> None: ...


class Output(Protocol):
    def send(
        self, topic: str, key: bytes | None, value: bytes | None, headers: Headers | None = None
    ) -> None:
        """Write to a topic, by its full name, in the partition that the key hashes to."""

    def send_in_order(self, topic: str, key: bytes, value: bytes, headers: Headers | None) -> None:
        """Write to the stage's `in_order` topic, where one input partition's records share one."""

    def rejection(self, topic: str, key: bytes | None, value: bytes | None) -> str | None:
        """Why a user's topic will not take this record, if an earlier try has shown that."""

    def dead_letter(self, message: Message, reason: str, headers: Headers | None = None) -> None:
        """Dead-letter a record with its bytes, origin and reason, and these further headers."""

    def prepared(self, prepare: Prepare[T], message: Message) -> T:
        """What `prepare` has made of this record, on another thread. For the router's tasks.

        Until it has, this raises, and the record is delivered again later, with those behind it.
        So call it before anything is sent for the record, and with the same function each time.

        `prepare` may block. It gets consecutive records, and answers for the first, or for more.
        If it raises, the partition waits, the log gives the error's text, and it is tried again.
        """

    def owns(self, key: bytes) -> bool:
        """Whether this key hashes to the input partition being handled."""

    def after_commit(self, action: Action) -> None:
        """Call `action` if this transaction commits: for metrics, which must not count aborts."""


class Handler(Protocol[Row]):
    def handle(self, messages: Sequence[Message], table: Table[Row], out: Output, now: int) -> None:
        """Process consecutive records of one partition."""

    def wake(self, keys: Sequence[str], table: Table[Row], out: Output, now: int) -> None:
        """These rows are due. Each must be `put` with another `due`, or deleted."""
