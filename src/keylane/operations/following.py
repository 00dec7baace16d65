"""Following events that were sent, to their runs and results."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from confluent_kafka import KafkaException, TopicPartition

from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.errors import KeylaneError
from keylane.messages.results import Result
from keylane.operations import runs
from keylane.operations.dead_letters import envelope_of, read_letter
from keylane.settings import Settings
from keylane.store.database import Database, connect
from keylane.streams import clients

NOTICE_SECONDS = 10  # seconds after which a wait is worth a word
_WINDOW = 1000

Answer = TypeVar("Answer")


class Refusal(NamedTuple):
    """The event became a dead letter."""

    run_id: str
    reason: str


class Follower:
    """Make it before sending, so that it sees an event that the router sets aside."""

    def __init__(self, settings: Settings, notify: Callable[[str], None]) -> None:
        self._settings = settings
        self._notify = notify
        self._notices: set[str] = set()
        self._refused: dict[str, str] = {}
        try:
            admin = clients.admin(settings)
            partitions = clients.partitions_of(admin, settings.topic("dead-letters"))
            ends = clients.end_offsets(admin, partitions)
        except KafkaException as error:
            raise clients.unreachable(settings, error.args[0].str()) from None
        self._letters = clients.consumer(settings, settings.topic("reader"), fetch_wait_max_ms=100)
        self._letters.assign([TopicPartition(*partition, end) for partition, end in ends.items()])

    def close(self) -> None:
        self._letters.close()

    def real_id(self, run_id: str) -> str | Refusal | None:
        """The run that an event made or was a duplicate of. None if that is not known soon."""
        return self._poll(
            lambda db: runs.resolve_ids(db, [run_id]).get(run_id) or self._refusal(run_id)
        )

    def results(self, run_ids: Sequence[str]) -> Iterator[Result | Refusal]:
        """Each event's end, in the order given, however long that takes."""
        done = 0
        while done < len(run_ids):
            if ends := self._poll(partial(self._ends, run_ids[done : done + _WINDOW])):
                done += len(ends)
                yield from ends
            else:
                self._notice(
                    f"Still waiting for {run_ids[done]}. If `keylane runs show` does not know it, "
                    "check that every role is running."
                )

    def _ends(self, run_ids: Sequence[str], db: Database) -> list[Result | Refusal]:
        """The ends of the first of these runs, as far as they have all ended."""
        if len(run_ids) > 1 and not self._ends(run_ids[:1], db):
            return []  # without reading all the others at every poll
        real = runs.resolve_ids(db, list(run_ids))
        ended = runs.results(db, list(real.values()), Artifacts(self._settings))
        ends: list[Result | Refusal] = []
        for run_id in run_ids:
            end = ended.get(real[run_id]) if run_id in real else self._refusal(run_id)
            if end is None:
                break
            ends.append(end)
        return ends

    def _poll(self, ask: Callable[[Database], Answer]) -> Answer | None:
        """The first answer that is not empty, or None when patience runs out."""
        deadline, pause = time.monotonic() + NOTICE_SECONDS, 0.01
        while time.monotonic() < deadline:
            try:
                with connect(self._settings) as db:
                    while not (answer := ask(db)) and time.monotonic() < deadline:
                        time.sleep(pause)
                        pause = min(pause * 1.3, 0.5)
                    return answer or None
            except ArtifactError:
                raise
            except KeylaneError as error:  # the events are sent, so an outage is waited out
                self._notice(str(error))
                time.sleep(1)
        return None

    def _refusal(self, run_id: str) -> Refusal | None:
        for message in self._letters.consume(_WINDOW, 0):
            if not message.error() and (envelope := envelope_of(self._settings, message)):
                self._refused[envelope.run_id] = read_letter(self._settings, message).reason
        return Refusal(run_id, self._refused[run_id]) if run_id in self._refused else None

    def _notice(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._notify(text)
