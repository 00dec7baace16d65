"""The transactional loop: read a batch, let its tasks handle it, commit everything or nothing.

Positions are stored with the state. The group's offsets follow them within seconds, because they
name a partition's owner for `fencing`, and because tools show lag from them.
"""

import itertools
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from keylane import clock, metrics
from keylane.errors import Unreachable
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.assignment import Assignment
from keylane.streams.clients import Partition, offset_of, partition_of, problems
from keylane.streams.fencing import fence, take_over
from keylane.streams.job import Job, Task
from keylane.streams.membership import Membership
from keylane.streams.output import Batch
from keylane.streams.pace import Pace
from keylane.streams.stalls import Stalls
from keylane.streams.topic_ids import same_topic
from keylane.streams.transactions import Transactions
from keylane.streams.watcher import Reconnect, Watcher

_IDLE_POLL = 0.2
_RESTORING_POLL = 0.01  # also while records are being prepared
_LAG_EVERY = 2.0
_ISOLATING_BATCH = 20  # records in a transaction, while each takes a round trip


class Loop:
    """A `Service` that runs a job as one member of the consumer group named after it."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        job: Job,
        *,
        pace: Pace | None = None,
        to_user_topic: bool = False,
    ) -> None:
        self.name = name
        self.before_commit: Callable[[Batch], None] | None = None  # may change what is written
        self._settings = settings
        self._job = job
        self._pace = pace or Pace()
        self._to_user_topic = to_user_topic
        self._group = settings.topic(name)
        self._dead_letters = settings.topic("dead-letters")
        self._member = f"{self._group}.{uuid.uuid4().hex}"  # its client id
        self._ids = (f"{self._member}-{number}" for number in itertools.count(1))
        self._transactional_id: str | None = None
        self._membership = Membership(settings)
        self._stalls = Stalls(settings, name)
        self._connected = False

    @property
    def ready(self) -> bool:
        return (
            self._connected
            and self._watcher.reachable
            and self._assignment.generation is not None
            and not self._assignment.restoring
            and self._job.ready
            and not self._stalls.stuck
        )

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                with ExitStack() as cleanup:
                    self._connect(cleanup)
                    try:
                        self._connected = True
                        self._work(stop)
                    finally:
                        self._connected = False
                        for topic in self._subscribed:
                            metrics.forget_topic(self.name, topic)
            except (KafkaException, Unreachable, Reconnect) as failure:
                cause = failure.args[0]
                text = cause.str() if isinstance(cause, KafkaError) else cause
                problems.report(self._group, "Reconnecting to Kafka", role=self.name, cause=text)
                stop.wait(0.5)

    def _connect(self, cleanup: ExitStack) -> None:
        settings = self._settings
        self._admin = admin = clients.admin(settings)
        self._watcher = Watcher(self._job, admin)
        cleanup.callback(self._watcher.close)
        if self._transactional_id:
            fence(settings, self._transactional_id)  # it may have left a transaction open
        self._transactions = self._new_transactions()
        cleanup.callback(lambda: self._transactions.close())
        self._consumer = clients.consumer(
            settings,
            self._group,
            client_id=self._member,
            topic_metadata_refresh_interval_ms=3000,
            **self._membership.options(),
        )

        def restore(
            partitions: list[Partition], cancel: threading.Event
        ) -> Mapping[Partition, Task]:
            nonlocal admin
            try:
                take_over(settings, self._member, partitions, cancel)
                return self._job.restore(admin, partitions, cancel)
            except KafkaException:
                admin = clients.admin(settings)  # this one may keep to a former leader
                raise

        self._assignment = Assignment(self._consumer, restore)
        cleanup.callback(self._assignment.close)
        self._subscribed: dict[str, str] = {}
        self._lag_at = 0.0

    def _new_transactions(self) -> Transactions:
        self._transactional_id = next(self._ids)
        return Transactions(
            self._settings, self._transactional_id, to_user_topic=self._to_user_topic
        )

    def _retire_id(self) -> None:
        """The next owner of a partition that has left will fence the id that wrote for it."""
        retired, self._transactions = self._transactions, self._new_transactions()
        retired.close()
        self._transactions.record_ownership(self._assignment.positions)

    def _work(self, stop: threading.Event) -> None:
        failures = 0
        while not stop.is_set():
            self._stalls.turn()
            self._sync_assignment()
            messages = self._read(stop)
            self._pace.note(len(messages), time.monotonic())
            if self._assignment.has_shrunk():
                self._retire_id()
            inputs = self._by_partition(messages)
            self._assignment.hold_back(inputs)
            if self._transact(inputs):
                failures = 0
            else:
                stop.wait(min(0.005 * 2**failures, 2))
                failures = min(failures + 1, 10)

    def _sync_assignment(self) -> None:
        if self._watcher.failure:
            raise self._watcher.failure
        if (wanted := self._watcher.topics) != self._subscribed:
            if gone := self._subscribed.items() - wanted.items():
                topic, known = min(gone)
                if topic in wanted and same_topic(known, wanted[topic]):
                    # The positions must learn it, or they could not tell a later topic from this.
                    raise Reconnect(f"the broker has given the topic {topic} an id")
                raise Reconnect(f"the topic {topic} was deleted or created again")
            # A new source may have raised it.
            self._dead_letter_limit = topics.record_limit(self._admin, self._dead_letters)
            self._assignment.subscribe(wanted)
            self._subscribed = wanted
        if adopted := self._assignment.adopt_restored():
            self._transactions.record_ownership(adopted)
        if time.monotonic() > self._lag_at:
            self._lag_at = time.monotonic() + _LAG_EVERY
            self._measure()

    def _measure(self) -> None:
        """A partition that waits is no stall: another process would wait just as long."""
        positions, away = self._assignment.positions, Counter[str]()
        self._watcher.waiting = list(self._assignment.backlogs)
        lag = clients.lag(self._consumer, positions, self._watcher.ends)
        for (topic, number), backlog in self._assignment.backlogs.items():
            lag[topic] += len(backlog.messages)
            if backlog.messages:
                del positions[topic, number]
            if cause := backlog.cause:
                away[topic] += 1
                event = "A partition waits, and will go on where it stopped"
                where = {"role": self.name, "topic": topic, "partition": number}
                problems.report((event, self.name, topic), event, **where, cause=cause)
        for topic in self._subscribed:
            if not self._watcher.reachable:  # the ends last heard of are old
                metrics.forget_topic(self.name, topic)
                continue
            metrics.CONSUMER_LAG.labels(self.name, topic).set(lag[topic])
            metrics.WAITING_PARTITIONS.labels(self.name, topic).set(away[topic])
        self._stalls.measure(self._consumer, positions)

    def _read(self, stop: threading.Event) -> list[Message]:
        preparing = any(not each.cause for each in self._assignment.backlogs.values())
        timeout = _RESTORING_POLL if self._assignment.restoring or preparing else _IDLE_POLL
        now = clock.now()
        for task in self._assignment.tasks.values():
            if (due := task.due()) is not None:
                timeout = min(
                    timeout, max(0, (due - now) / clock.SECOND + 0.001, self._pace.linger)
                )
        # `consume` would wait out its timeout for a full batch.
        if (first := self._consumer.poll(timeout)) is None:
            return []
        if pause := self._pace.pause(time.monotonic()):
            stop.wait(pause)
        most = _ISOLATING_BATCH if self._transactions.to_isolate else self._pace.batch
        return [first, *self._consumer.consume(most - 1, 0)]

    def _transact(self, inputs: defaultdict[Partition, list[Message]]) -> bool:
        now = clock.now()
        timers = {
            partition: self._timer_time(partition, inputs.get(partition), now)
            for partition, task in self._assignment.tasks.items()
            if (due := task.due()) is not None and due <= now
        }
        tasks = {
            partition: task
            for partition, task in self._assignment.tasks.items()
            if partition in inputs or timers.get(partition) == now or task.due() == 0
        }
        overdue = self._transactions.overdue()
        if not (tasks or overdue):
            return True
        if self._assignment.generation is None:  # as when one of several topics is deleted
            raise Reconnect("the group has taken some partitions away")
        # The broker would hold the transaction up over an offset in a topic that has been deleted.
        self._confirm(p for p in overdue if p not in tasks)()
        confirm = self._confirm(tasks)
        batch = Batch(self.name, self._dead_letters, self._dead_letter_limit)
        batch.timers, batch.backlogs = timers, self._assignment.backlogs
        batch.rejected = self._transactions.rejected
        known_rejections = len(batch.rejected)
        positions = {p: task.process(inputs[p], batch, now) for p, task in tasks.items()}
        if self.before_commit:
            self.before_commit(batch)
        # An action may refer to its batch, and a cycle would keep every record in memory.
        actions, batch.actions = batch.actions, []
        began = time.monotonic()
        with self._stalls.storing(tasks) as attempt:
            generation = self._assignment.generation
            if batch.state or batch.records or overdue or not batch.waits:
                attempt.stored = self._transactions.commit(batch, positions, generation, confirm)
        if not attempt.stored:
            for task in tasks.values():
                task.roll_back()
            if len(batch.rejected) > known_rejections:  # its task can now dead-letter that record
                return self._transact(inputs)
            self._assignment.rewind(tasks)
            return False
        self._pace.committed(began, time.monotonic())
        for partition, task in tasks.items():
            task.commit()
            self._assignment.handled(partition, inputs[partition], batch.waits.get(partition))
        for action in actions:
            action()
        self._watcher.committed(positions)
        return True

    def _confirm(self, partitions: Iterable[Partition]) -> Callable[[], None]:
        ours = self._settings.topic("")
        theirs = {topic for topic, _ in partitions if not topic.startswith(ours)}
        return self._watcher.confirm({topic: self._subscribed[topic] for topic in theirs})

    def _timer_time(self, partition: Partition, read: list[Message] | None, now: int) -> int:
        """How far timers may run: in a backlog, only to the time of the last record read."""
        [reached] = self._consumer.position([TopicPartition(*partition)])
        _, end = self._consumer.get_watermark_offsets(reached, cached=True)
        if 0 <= end <= max(reached.offset, self._assignment.tasks[partition].position):
            return now
        return min(now, read[-1].timestamp()[1] * 1000) if read else 0

    def _by_partition(self, messages: list[Message]) -> defaultdict[Partition, list[Message]]:
        """Each record once. In a rebalance the client may go back, even within a batch."""
        inputs = defaultdict(list)
        positions = self._assignment.positions
        for message in messages:
            if (error := message.error()) is not None:
                self._on_error(message, error)
            elif (offset := offset_of(message)) >= positions.get(where := partition_of(message), 0):
                inputs[where].append(message)
                positions[where] = offset + 1
        return inputs

    def _on_error(self, message: Message, error: KafkaError) -> None:
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            self._assignment.restore_again(partition_of(message))  # which reports what was lost
        elif error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
            self._membership.lengthen_session()
            raise Reconnect("the broker asks for a longer session timeout")
        elif error.fatal() or error.code() == KafkaError._FATAL:
            raise KafkaException(error)
        else:
            problems(error)
