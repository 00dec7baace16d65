"""All that each agent holds of a person. Nothing here changes anything."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from keylane.errors import NotFound
from keylane.journal.collected import events_of
from keylane.messages.commands import SHOWN_LENGTH
from keylane.messages.dead_letters import Letter
from keylane.messages.erasure import AgentFinds
from keylane.operations.erasure import sessions
from keylane.operations.erasure.children import descendants
from keylane.operations.erasure.framed import Framed
from keylane.operations.erasure.letters import letters_of
from keylane.operations.erasure.naming import SIDES, Naming, Namings, spellings_of
from keylane.operations.erasure.runs import Matches, events_in_kafka, no_matches, stored_runs
from keylane.operations.erasure.signals import Suspect, signals_of
from keylane.operations.erasure.states import State, states_of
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
    lost_parts: list[sessions.Part] = field(default_factory=list)  # in sessions that are gone
    matches: Matches = field(default_factory=no_matches)  # of its runs, events and letters
    keyed: set[int] = field(default_factory=set)  # the sessions whose key is the person
    children: list[str] = field(default_factory=list)  # of any agent, at any depth
    letters: list[Letter] = field(default_factory=list)
    signals: list[Suspect] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    @property
    def lives(self) -> set[int]:
        return self.keyed | {each.life for each in (*self.parts, *self.earlier_parts)}

    @property
    def by_key(self) -> bool:
        return bool(self.matches["key"] or self.earlier_parts)

    @property
    def by_session(self) -> bool:
        return bool(self.matches["session"] or (self.keyed and self.naming.has_other_sessions))

    @property
    def ambiguous(self) -> bool:
        """Customer 42 is not conversation 42."""
        if not (self.naming.has_two_keys and self.by_key and self.by_session):
            return False
        key, session = self.matches["key"], self.matches["session"]
        if not self.naming.session_path:  # it is known only of the runs that opened a session
            return not session <= key
        written = {each.life for each in (*self.parts, *self.earlier_parts)}
        return key != session or not self.keyed <= written

    def __bool__(self) -> bool:
        runs = self.runs or self.arriving or self.children
        return bool(runs or self.lives or self.letters or self.signals or self.states)


class Search(NamedTuple):
    found: list[Found]  # an agent that holds nothing is left out
    unread: str | None  # why there may be more


def find_person(
    settings: Settings, db: Database, value: str, agents: Collection[str] = ()
) -> Search:
    """In these agents, or else in all."""
    spellings, namings = spellings_of(value), Namings(db)
    stored = {namings.of(name).agent for (name,) in rows_of(db, "stored_agents")}
    wanted = {namings.of(name).agent for name in agents}
    # Kafka goes first: what leaves it meanwhile is then found in PostgreSQL.
    in_kafka, signals = events_in_kafka(settings, db, namings, spellings)
    session_ids = sessions.ids_by_key(db, namings, spellings)
    found = {
        each.agent: _in_agent(db, each, spellings, session_ids, in_kafka[each.agent])
        for each in namings.all()
        if not wanted or each.agent in wanted
    }
    _add_keyed(found, sessions.lives_by_key(db, namings, session_ids))
    owners = {id: agent for agent, each in found.items() for id in each.children}
    owners |= {id: agent for agent, each in found.items() for id in (*each.runs, *each.arriving)}
    for agent, each in found.items():
        each.signals = signals_of(db, each.naming, spellings, each.runs, signals[agent])
        owners |= {signal.id: agent for signal in each.signals}  # for their dead letters
    framed = Framed(settings)
    theirs = letters_of(settings, framed, namings, spellings, owners)
    for agent, letters in theirs.items():
        if not wanted or agent in wanted:
            found.setdefault(agent, Found(namings.of(agent), [], [], [], [])).letters = letters
    _match_letters(settings, framed, namings, spellings, found)
    known = {each.agent for each in namings.all() if each.known} | stored
    for agent in sorted(wanted - known):
        if not found[agent]:
            raise NotFound(f"No agent is named {agent!r}{suggestion(agent, known) or '.'}")
    unread = framed.doubt([each.letter_id for letters in theirs.values() for each in letters])
    return Search([each for _, each in sorted(found.items()) if each], unread)


def _in_agent(
    db: Database, naming: Naming, spellings: frozenset[str], ids: set[str], in_kafka: Matches
) -> Found:
    stored = stored_runs(db, naming, spellings, ids)
    runs = sorted(stored["key"] | stored["session"])
    retries = (id for (id,) in rows_of(db, "retries_of", ids=runs))
    expected = in_kafka["key"].union(in_kafka["session"], retries)
    arriving = [id for (id,) in rows_of(db, "awaited_runs", ids=list(expected))]
    runs += _stored(db, expected.difference(runs, arriving))  # since the search passed
    parts = sessions.parts_of(db, runs)
    kept = {life for (life,) in rows_of(db, "kept_sessions", lives=[it.life for it in parts])}
    return Found(
        naming,
        runs,
        arriving,
        parts=[each for each in parts if each.life in kept],
        earlier_parts=sessions.earlier_parts(db, naming, spellings),
        lost_parts=[each for each in parts if each.life not in kept],
        children=[id for id in descendants(db, naming, spellings, runs) if id not in expected],
        states=states_of(db, naming, spellings, runs),
        matches={it: (stored[it] | in_kafka[it]) & {*runs, *arriving} for it in SIDES},
    )


def _match_letters(
    settings: Settings,
    framed: Framed,
    namings: Namings,
    spellings: frozenset[str],
    found: dict[str, Found],
) -> None:
    """Where an agent's payloads have two keys, the letters are read again for each."""
    twofold = [it for it in found.values() if it.letters and len(it.naming.paths) > 1]
    for side in SIDES if twofold else ():
        letters = letters_of(settings, framed, namings.only(side), spellings, {})
        for each in twofold:
            own = {it.letter_id for it in each.letters if not it.outbound_topic}
            named = {it.letter_id for it in letters.get(each.naming.agent, ())}
            each.matches[side] |= own & named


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


def shared_sessions(db: Database, found: list[Found]) -> set[int]:
    """Those that stay, because somebody else has a part in them."""
    keyed = {life for each in found for life in each.keyed}
    parts = [part for each in found for part in (*each.parts, *each.earlier_parts)]
    firsts = {it.life: it.turns_before for it in sorted(parts, key=lambda it: -it.turns_before)}
    writers = list({*(id for each in found for id in each.runs), *(it.run_id for it in parts)})
    asked = {"lives": [*firsts], "befores": [*firsts.values()], "ids": writers}
    return {life for (life,) in rows_of(db, "others_in_sessions", **asked)} - keyed


def measure(db: Database, found: Found, shared: set[int]) -> AgentFinds:
    return AgentFinds(
        agent_name=found.naming.agent,
        matched_by=found.naming.matched_by(found.by_key, found.by_session),
        ambiguous=found.ambiguous,
        arriving=len(found.arriving),
        children=len(found.children),
        sessions=len(found.lives - shared),
        shared_sessions=len(found.lives & shared),
        dead_letters=len(found.letters),
        signals=len(found.signals),
        states=sum(it.holds and not it.shared for it in found.states),
        shared_states=sum(it.shared for it in found.states),
        **rows_of(db, "measure_runs", ids=found.runs)[0]._asdict(),
    )


class Person(NamedTuple):
    value: str | None  # None if nothing names one
    agent: str


def person_of_run(db: Database, run_id: str) -> Person:
    """Whom its own event names, if it has collected several."""
    admission = find(db, run_id).record.admission
    naming, own = Namings(db).of(admission.event.agent), events_of([admission])[0]
    key = None if naming.subject else admission.event.key
    people = naming.people_in(own.payload, own.event.has_decimal_at)
    return Person(next(people, key), naming.agent)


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
