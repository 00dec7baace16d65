"""The partitions that a group member owns. Each is paused until its state has been restored."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition

from keylane.streams.clients import Partition, offset_of, problems
from keylane.streams.job import Task
from keylane.streams.waiting import Backlog, Wait

Restore = Callable[[list[Partition], threading.Event], Mapping[Partition, Task]]


@dataclass
class _Restoration:
    partitions: set[Partition]
    cancel: threading.Event
    result: Future[Mapping[Partition, Task]]

    @property
    def wanted(self) -> set[Partition]:
        return set() if self.cancel.is_set() else self.partitions


class Assignment:
    def __init__(self, consumer: Consumer, restore: Restore) -> None:
        self.tasks: dict[Partition, Task] = {}
        self.backlogs: dict[Partition, Backlog] = {}
        # The group generation in which these partitions were given. The client's current one may
        # belong to an assignment that has not been seen yet, or be blank, which no broker checks.
        self.generation: object | None = None
        self._consumer = consumer
        self._restore = restore
        self._restorations: list[_Restoration] = []
        self._threads = ThreadPoolExecutor(4, "restore")
        self._closing = False
        self._shrunk = False

    @property
    def restoring(self) -> bool:
        return any(restoration.wanted for restoration in self._restorations)

    @property
    def positions(self) -> dict[Partition, int]:
        return {partition: task.position for partition, task in self.tasks.items()}

    def has_shrunk(self) -> bool:
        """Whether a partition was revoked since the last call."""
        shrunk, self._shrunk = self._shrunk, False
        return shrunk

    def subscribe(self, topics: Iterable[str]) -> None:
        self._consumer.subscribe(sorted(topics), self._assigned, self._revoked, self._lost)

    def adopt_restored(self) -> dict[Partition, int]:
        """Start reading the partitions whose state has arrived. Returns their positions."""
        adopted = {}
        for restoration in [r for r in self._restorations if r.result.done()]:
            self._restorations.remove(restoration)
            for partition, task in restoration.result.result().items():
                if restoration.wanted:
                    self.tasks[partition] = task
                    adopted[partition] = task.position
                else:
                    task.close()
        if adopted:
            self.rewind(adopted, resume=True)
        return adopted

    def rewind(self, partitions: Iterable[Partition], *, resume: bool = False) -> None:
        for partition in partitions:
            backlog = self.backlogs.get(partition)
            if resume or (backlog and backlog.paused):
                self._consumer.resume([TopicPartition(*partition)])
            if backlog:
                backlog.paused = False
            self._consumer.seek(TopicPartition(*partition, self.tasks[partition].position))

    def hold_back(self, inputs: dict[Partition, list[Message]]) -> None:
        """Take out the records of partitions that wait. Put in those whose wait is over."""
        for partition, backlog in self.backlogs.items():
            if not backlog.messages:  # an abort has sent the client back for them
                continue
            backlog.add(inputs.pop(partition, ()))
            if backlog.full and not backlog.paused:
                backlog.paused = True
                self._consumer.pause([TopicPartition(*partition)])
            if backlog.done:
                inputs[partition] = backlog.take()

    def handled(self, partition: Partition, read: list[Message], wait: Wait | None) -> None:
        """After a commit. `wait` says why some of these records are left."""
        if wait:
            left = [each for each in read if offset_of(each) >= self.tasks[partition].position]
            self.backlogs.setdefault(partition, Backlog()).start(wait, left)
        elif read and (backlog := self.backlogs.pop(partition, None)) and backlog.paused:
            self.rewind([partition], resume=True)

    def restore_again(self, partition: Partition) -> None:
        if partition in self.tasks:
            self._drop({partition})
            self._start([partition])

    def close(self) -> None:
        self._closing = True
        self._drop(set(self.tasks).union(*(r.wanted for r in self._restorations)))
        self._consumer.close()
        self._threads.shutdown()
        self.adopt_restored()  # none is wanted any more, so this closes them

    def _assigned(self, consumer: Consumer, given: list[TopicPartition]) -> None:
        if self._closing:  # closing a consumer delivers an assignment that was still waiting
            return
        # The position comes with the state. Naming one here keeps the group's from being used,
        # and should this one ever take effect, the loop drops what it has already handled.
        partitions = [(p.topic, p.partition) for p in given]
        consumer.incremental_assign([TopicPartition(*p, OFFSET_BEGINNING) for p in partitions])
        if partitions:
            self._start(partitions)
        self.generation = consumer.consumer_group_metadata()

    def _revoked(self, _: Consumer, taken: list[TopicPartition]) -> None:
        # Callbacks run inside a poll, and no transaction is open then.
        self._drop({(p.topic, p.partition) for p in taken})
        self._shrunk |= bool(taken)

    def _lost(self, consumer: Consumer, taken: list[TopicPartition]) -> None:
        self.generation = None
        self._revoked(consumer, taken)

    def _start(self, partitions: list[Partition]) -> None:
        self._consumer.pause([TopicPartition(*partition) for partition in partitions])
        cancel = threading.Event()
        result = self._threads.submit(self._restore_with_retries, partitions, cancel)
        self._restorations.append(_Restoration(set(partitions), cancel, result))

    def _restore_with_retries(
        self, partitions: list[Partition], cancel: threading.Event
    ) -> Mapping[Partition, Task]:
        while not cancel.is_set():
            try:
                return self._restore(partitions, cancel)
            except KafkaException as failure:
                problems(failure.args[0])
                cancel.wait(0.25)
        return {}

    def _drop(self, partitions: set[Partition]) -> None:
        for partition in partitions & self.tasks.keys():
            self.tasks.pop(partition).close()
            if backlog := self.backlogs.pop(partition, None):
                backlog.drop()
        for restoration in [r for r in self._restorations if r.wanted & partitions]:
            # It must not go on for a partition that has left: it would fence the new owner.
            restoration.cancel.set()
            if rest := restoration.partitions - partitions:
                self._start(sorted(rest))
