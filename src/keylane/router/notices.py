"""What a router has to say of its connectors: in its log, in a metric, and to every API node.

The loop's thread only counts. Every few seconds the watcher's thread compares the counts with the
notices on `positions`, and writes what has changed. So any router clears what another has raised.
"""

from collections import Counter
from collections.abc import Callable
from hashlib import blake2b

import msgspec
import structlog
from confluent_kafka import KafkaException

from keylane import clock, metrics
from keylane.project.model import Connector, Project
from keylane.project.sources import CODECS, deployment_of
from keylane.router.position_records import Notice, PositionKey, Topology
from keylane.router.start_log import StartLog
from keylane.streams import clients

WAITING = "waiting"

log = structlog.get_logger()


def version_of(project: Project, connector: Connector) -> str:
    """It changes with the connector's fields, its codec's code and the paths of its agents."""
    specs = [project.agents[name].spec for name in connector.spec.agents]
    sources = project.code.sources if connector.spec.decode else {}
    codecs = deployment_of({at: it for at, it in sources.items() if at.startswith(f"{CODECS}/")})
    keys = [it.concurrency and it.concurrency.key for it in specs]
    stamps = [
        (it.tenant and it.tenant.key, it.priority) for it in specs if it.tenant or it.priority
    ]
    unused = None if connector.spec.signal else {"signal"}
    return _digest(connector.spec.model_dump(mode="json", exclude=unused), keys, codecs, *stamps)


def _digest(*parts: object) -> str:
    return blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()


class Probe:
    """Counts how often in a row one thing has gone wrong. Set `well` whenever it goes well."""

    def __init__(self, notice: Notice, first_run: int, later_run: int) -> None:
        """How long a run makes a notice: if it has never gone well, and if it has."""
        self.well = False
        self.notice = notice
        self._first_run, self._later_run = first_run, later_run
        self._proven = False
        self._run = 0
        self._last: object = None
        self._explain: Callable[[], str] = str

    def fails(self, what: object, explain: Callable[[], str]) -> None:
        """`what` counts once, however many agents or attempts meet it."""
        if self.well:
            self.well, self._proven, self._run = False, True, 0
        if what != self._last or not self._run:
            self._run += 1
        self._last, self._explain = what, explain

    def change(self, stored: Notice | None) -> Notice | None:
        """The notice that should take this one's place, if any."""
        message = None
        if self.well:
            if not (stored and stored.message):
                return None
        elif self._run < (self._later_run if self._proven or stored else self._first_run):
            return None
        elif stored and stored.message:
            self.restart()  # once it is cleared, it takes a new run
            # A path's hint varies with the event. A wait has one cause, which may have changed.
            if stored.kind != WAITING or (message := self._explain()) == stored.message:
                return None
        else:
            message = self._explain()
        return msgspec.structs.replace(self.notice, at=clock.now(), message=message)

    def restart(self) -> None:
        self._run = 0

    def forget(self) -> None:
        """What went well before a notice was raised does not clear it."""
        if self.well:
            self.well, self._proven, self._run = False, True, 0


def waiting_text(probe: Probe, cause: str) -> str:
    return f"Connector {probe.notice.connector} waits: {cause[:1000]}"


class Notices:
    def __init__(self, topology: Topology) -> None:
        self._connections = topology.connections
        self._versions = {name: each.version for name, each in topology.connectors.items()}
        self._probes: dict[str, Probe] = {}
        self._gauges: set[tuple[str, str]] = set()

    def probe(self, connector: str, kind: str, path: str | None, runs: tuple[int, int]) -> Probe:
        version = self._versions[connector]
        id = _digest(version, kind, path)
        notice = Notice(
            id=id, connector=connector, version=version, kind=kind, path=path, at=0, message=None
        )
        return self._probes.setdefault(id, Probe(notice, *runs))

    def waits(self, key: PositionKey) -> list[Probe]:
        """A probe for each connector that is held up when this partition waits."""
        names = {c.connector for c in self._connections if (c.role, c.topic) == key[:2]}
        return [self.probe(name, WAITING, str(key.partition), (1, 1)) for name in sorted(names)]

    def changes(self, stored: dict[str, Notice]) -> list[Notice]:
        probes = list(self._probes.items())
        return [notice for id, probe in probes if (notice := probe.change(stored.get(id)))]

    def publish(self, start_log: StartLog) -> None:
        """`start_log` has just been read to its end."""
        changes = self.changes(start_log.notices)
        try:
            if changes:
                start_log.write_notices(changes)
        except KafkaException as failure:
            event = "Cannot store a connector's warning"
            clients.problems.report(event, event, cause=failure.args[0].str())
            return
        raised = {notice.id for notice in changes if notice.message}
        for id in set(self._probes) - raised:
            self._probes[id].forget()
        for notice in changes:
            about = {"connector": notice.connector, "kind": notice.kind, "path": notice.path}
            if notice.message:
                log.warning(notice.message, **about)
            else:
                log.info("A connector's warning has cleared", **about)
        self._measure(start_log.notices | {notice.id: notice for notice in changes})

    def _measure(self, notices: dict[str, Notice]) -> None:
        counts = Counter(
            (each.connector, each.kind)
            for each in notices.values()
            if each.message and self._versions.get(each.connector) == each.version
        )
        self._gauges.update(counts)
        for labels in self._gauges:
            metrics.CONNECTOR_WARNINGS.labels(*labels).set(counts[labels])
