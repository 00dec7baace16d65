"""Keeps a rewind that is under way from bringing back what an erasure has just taken."""

import uuid
from collections import defaultdict

from keylane.operations.connectors.erased import erased_records
from keylane.operations.connectors.progress import Progress, extent_of
from keylane.router.position_records import ROUTER, Rewind
from keylane.router.sharing import connectors_by_topic
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.streams import clients

NOTE = (
    "A connector's history is being run again. The events of the erased runs are left out of it "
    "within seconds, but others of that person may run: erase again when the rewind is done."
)


def leave_out_of_rewinds(settings: Settings, db: Database) -> bool:
    """Returns whether any is under way."""
    admin, progress, under_way = clients.admin(settings), Progress(settings), False
    with clients.reaching(settings):
        progress.log.catch_up(admin)
        if progress.log.rewinds:
            progress.catch_up(admin)
        readers = connectors_by_topic(progress.topology)
        for topic in {topic for topic, _ in progress.log.rewinds}:
            if (extent := extent_of(admin, topic)) is None:
                continue
            by_agent = progress.places(ROUTER, topic, readers[ROUTER, topic], extent)
            ahead = [
                (agent, number, range(*place))
                for agent, places in by_agent.items()
                for (_, number), place in places.items()
                if place.offset < place.reached
            ]
            if not ahead:
                continue
            under_way, agents = True, sorted({agent for agent, *_ in ahead})
            erased = erased_records(settings, admin, db, topic, agents)
            left_out: dict[str, dict[int, list[int]]] = defaultdict(dict)
            for agent, number, span in ahead:
                spots = (it for it in erased.records if it[0] == number and it[1] in span)
                if offsets := [it[1] for it in spots if erased.holds_for(agent, it)]:
                    left_out[agent][number] = offsets
            if left_out:
                rewind = Rewind(
                    id=uuid.uuid4().hex,
                    topic_id=extent.topic_id,
                    agents=agents,
                    offsets={},
                    left_out=left_out,
                )
                progress.log.write_rewind(topic, rewind)
    return under_way
