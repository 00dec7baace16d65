"""All that each agent holds of a person. Nothing here changes anything."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from keylane.errors import NotFound
from keylane.lanes.keys import SHOWN_LENGTH
from keylane.messages.dead_letters import Letter
from keylane.messages.erasure import AgentFinds
from keylane.operations.erasure import sessions
from keylane.operations.erasure.letters import letters_of
from keylane.operations.erasure.naming import Naming, Namings, spellings_of
from keylane.operations.erasure.runs import events_in_kafka, stored_runs
from keylane.operations.queries import from_text, rows_of
from keylane.operations.runs import find
from keylane.project.problems import suggestion
from keylane.settings import Settings
from keylane.store.database import Database


@dataclass
class Found:
    naming: Naming
    runs: list[str]
    arriving: list[str]
    parts: list[sessions.Part]
    earlier_parts: list[sessions.Part]  # of runs that retention has removed
    keyed: set[int] = field(default_factory=set)  # the sessions whose key is the person
    letters: list[Letter] = field(default_factory=list)

    @property
    def lives(self) -> set[int]:
        return self.keyed | {each.life for each in (*self.parts, *self.earlier_parts)}

    def __bool__(self) -> bool:
        return bool(self.runs or self.arriving or self.lives or self.letters)


def find_person(
    settings: Settings, db: Database, value: str, agents: Collection[str] = ()
) -> list[Found]:
    """In these agents, or else in all. An agent that holds nothing is left out."""
    spellings, namings = spellings_of(value), Namings(db)
    stored = {namings.of(name).agent for (name,) in rows_of(db, "stored_agents")}
    wanted = {namings.of(name).agent for name in agents}
    # Kafka goes first: what leaves it meanwhile is then found in PostgreSQL.
    in_kafka = events_in_kafka(settings, db, namings, spellings)
    session_ids = sessions.ids_by_key(db, namings, spellings)
    found = {
        each.agent: _in_agent(db, each, spellings, session_ids, in_kafka.get(each.agent, set()))
        for each in namings.all()
        if not wanted or each.agent in wanted
    }
    _add_keyed(found, sessions.lives_by_key(db, namings, session_ids))
    owners = {id: agent for agent, each in found.items() for id in (*each.runs, *each.arriving)}
    for agent, letters in letters_of(settings, namings, spellings, owners).items():
        if not wanted or agent in wanted:
            found.setdefault(agent, Found(namings.of(agent), [], [], [], [])).letters = letters
    known = {each.agent for each in namings.all() if each.known} | stored
    for agent in sorted(wanted - known):
        if not found[agent]:
            raise NotFound(f"No agent is named {agent!r}{suggestion(agent, known)}.")
    return [each for _, each in sorted(found.items()) if each]


def _in_agent(
    db: Database, naming: Naming, spellings: frozenset[str], ids: set[str], in_kafka: set[str]
) -> Found:
    runs = sorted(stored_runs(db, naming, spellings, ids))
    expected = in_kafka.union(id for (id,) in rows_of(db, "retries_of", ids=runs))
    arriving = [id for (id,) in rows_of(db, "awaited_runs", ids=list(expected))]
    runs += _stored(db, expected.difference(runs, arriving))  # since the search passed
    parts = sessions.parts_of(db, runs)
    kept = {life for (life,) in rows_of(db, "kept_sessions", lives=[it.life for it in parts])}
    parts = [each for each in parts if each.life in kept]
    return Found(naming, runs, arriving, parts, sessions.earlier_parts(db, naming, spellings))


def _stored(db: Database, ids: set[str]) -> list[str]:
    return [id for (id,) in rows_of(db, "stored_runs", ids=list(ids))]


def _add_keyed(found: dict[str, Found], keyed: dict[str, set[int]]) -> None:
    """A session counts under the agents whose runs wrote to it: for a member, its sequence."""
    written = {agent: each.lives for agent, each in found.items()}
    for agent, lives in keyed.items():
        for life in lives:
            writers = {name for name in written if life in written[name]}
            for name in writers or found.keys() & {agent}:
                found[name].keyed.add(life)


def measure(db: Database, found: Found) -> AgentFinds:
    writers = list({*found.runs, *(each.run_id for each in found.earlier_parts)})
    shared = rows_of(db, "others_in_sessions", lives=list(found.lives - found.keyed), ids=writers)
    return AgentFinds(
        agent_name=found.naming.agent,
        matched_by=found.naming.matched_by,
        arriving=len(found.arriving),
        sessions=len(found.lives) - len(shared),
        shared_sessions=len(shared),
        dead_letters=len(found.letters),
        **rows_of(db, "measure_runs", ids=found.runs)[0]._asdict(),
    )


class Person(NamedTuple):
    value: str | None  # None if nothing names one
    agent: str


def person_of_run(db: Database, run_id: str) -> Person:
    admission = find(db, run_id).record.admission
    naming = Namings(db).of(admission.event.agent)
    key = None if naming.subject else admission.event.key
    return Person(next(naming.people_in(admission.payload), key), naming.agent)


def person_of_session(db: Database, session_id: str) -> Person:
    """Its key, where that names the person. Otherwise whom the latest run to open it names."""
    if not (rows := rows_of(db, "read_session_owner", session_id=session_id)):
        raise NotFound(f"No session has the id {session_id}. See `keylane sessions list`.")
    agent, key, opened_by = rows[0]
    namings = Namings(db)
    naming, key = namings.of(agent), from_text(key)
    if key is None:  # everybody's
        return Person(None, naming.agent)
    by_key = Person(key if naming.keys_sessions_by_person else None, naming.agent)
    if not _stored(db, {opened_by}):
        return by_key
    by_run = person_of_run(db, opened_by)  # a member's session is opened by its sequence's run
    if by_key.value is None or len(key) >= SHOWN_LENGTH or namings.of(by_run.agent).subject:
        return by_run
    return Person(key, by_run.agent)
