"""What became of replayed letters."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress

from confluent_kafka import KafkaException, TopicPartition
from msgspec import structs

from keylane.errors import Unreachable
from keylane.messages.dead_letters import Letter, Outcome, Replayed, Tally
from keylane.messages.results import Source
from keylane.messages.waits import KeySignal
from keylane.operations.letters import index
from keylane.operations.letters.indexing import catch_up
from keylane.operations.letters.marks import Mark, rank_of
from keylane.operations.letters.resending import Plan
from keylane.operations.letters.terms import source_term, term
from keylane.operations.queries import rows_of
from keylane.operations.runs import resolve_ids
from keylane.operations.signals.listing import find_signals
from keylane.settings import Settings
from keylane.store.database import Database, explained
from keylane.streams import clients

PATIENCE = 10  # seconds for which to wait while no further outcome comes
_MIN_PAUSE, _MAX_PAUSE = 0.05, 0.5
_TALLIED = {
    "run": "became a run",
    "signal": "became a signal",
    "duplicate": "had a run already",
    "filtered": "filtered out",
    "dead_letter": "set aside again",
    "delivered": "delivered",
    "sent": "sent, with no outcome known yet",
    "left": "left open",
}

Replay = tuple[Letter, Mark]


def outcomes_of(
    settings: Settings, db: Database | None, replays: Sequence[Replay]
) -> list[list[Outcome]]:
    """For each, as far as is known now. Without PostgreSQL that is only what was sent."""
    known = _Known(settings, db, replays)
    return [list(known.outcomes(*replay)) for replay in replays]


class _Known:
    def __init__(self, settings: Settings, db: Database | None, replays: Sequence[Replay]) -> None:
        self._runs: dict[str, str] = {}
        self._signals: dict[str, KeySignal] = {}
        self._filtered: set[str] = set()
        self._handled: set[Source] = set()
        self._letters: dict[str | int, list[Letter]] = {}  # by run id, or the term of their source
        if db is None:
            return
        ids = [run_id for _, mark in replays for run_id in mark.events]
        places = [mark.sent_to for _, mark in replays if mark.sent_to]
        results = [letter for letter, mark in replays if mark.sent_to and letter.outbound_topic]
        # Before the letters are read: one that was handled and is no letter was then accepted.
        if handled := _handled(settings, replays):
            self._handled = handled
            catch_up(settings, db, final=True)
        self._runs, self._signals = resolve_ids(db, ids), find_signals(db, ids)
        self._filtered = {row.run_id for row in rows_of(db, "read_filtered_replays", ids=ids)}
        terms = [
            *(term("run", run_id) for run_id in ids),
            *map(source_term, places),
            *map(source_term, results),
        ]
        for letter in index.letters_with(db, terms):
            self._letters.setdefault(letter.run_id or source_term(letter), []).append(letter)

    def outcomes(self, letter: Letter, mark: Mark) -> Iterator[Outcome]:
        if letter.outbound_topic:
            yield self._of_result(letter, mark.sent_to)
        elif place := mark.sent_to:
            again = self._again(letter, source_term(place), None)
            yield again or Outcome("delivered" if place in self._handled else "sent")
        for run_id, agent in mark.events.items():
            if again := self._again(letter, run_id, agent):
                yield again
            elif run := self._runs.get(run_id):
                yield Outcome("run" if run == run_id else "duplicate", agent, run)
            elif signal := self._signals.get(run_id):
                yield Outcome("signal", agent, signal.run_id)
            else:
                yield Outcome("filtered" if run_id in self._filtered else "sent", agent)

    def _of_result(self, letter: Letter, request: Source | None) -> Outcome:
        """With no request to a router, the replay itself has written it."""
        agent = next(iter(letter.agents), None)
        for each in self._letters.get(letter.run_id or "", ()) if request else ():
            if each.role == letter.role and rank_of(each) > rank_of(letter):
                return Outcome("dead_letter", agent, letter_id=each.letter_id, reason=each.reason)
        written = request is None or request in self._handled
        return Outcome("delivered" if written else "sent", agent, letter.run_id)

    def _again(self, letter: Letter, name: str | int, agent: str | None) -> Outcome | None:
        """An event keeps its run id however often it is set aside."""
        for each in self._letters.get(name, ()):
            if name != letter.run_id or rank_of(each) > rank_of(letter):
                return Outcome("dead_letter", agent, letter_id=each.letter_id, reason=each.reason)
        return None


def _handled(settings: Settings, replays: Sequence[Replay]) -> set[Source]:
    """Those that their readers have passed."""
    groups = {settings.topic("health"): "aggregator", settings.topic("commands"): "scheduler"}
    places, handled = defaultdict(list), set()
    for letter, mark in replays:
        if place := mark.sent_to:
            places[groups.get(place.topic, letter.role)].append(place)
    for group, own in places.items():
        asked = [TopicPartition(*each) for each in {(p.topic, p.partition) for p in own}]
        with closing(clients.consumer(settings, settings.topic(group))) as reader:
            read = {p.partition: p.offset for p in reader.committed(asked, clients.TIMEOUT)}
        handled |= {place for place in own if place.offset < read[place.partition]}
    return handled


def follow(
    settings: Settings, db: Database | None, batches: Iterable[list[Plan]]
) -> Iterator[Replayed]:
    """Waits for the outcomes of each batch, for as long as they keep coming."""
    deadline, admin = time.monotonic() + PATIENCE, clients.admin(settings)
    for batch in batches:
        replays = [(plan.letter, plan.mark) for plan in batch if not plan.error]
        found, pause = outcomes_of(settings, None, replays), _MIN_PAUSE
        with suppress(KafkaException, Unreachable), explained(settings):  # they are sent
            while db and (unknown := _unknown(found)):
                catch_up(settings, db, admin=admin)
                found = outcomes_of(settings, db, replays)
                if _unknown(found) < unknown:
                    deadline = time.monotonic() + PATIENCE
                elif time.monotonic() > deadline:
                    break
                else:
                    time.sleep(pause := min(pause * 1.3, _MAX_PAUSE))
        outcomes = iter(found)
        yield from (_replayed(plan, [] if plan.error else next(outcomes)) for plan in batch)


def _unknown(found: list[list[Outcome]]) -> int:
    return sum(each.became == "sent" for outcomes in found for each in outcomes)


def _replayed(plan: Plan, outcomes: list[Outcome]) -> Replayed:
    letter = plan.letter
    if plan.error:
        return Replayed(letter.letter_id, [], plan.error, [], f"Left open: {plan.error}.", False)
    run_ids = [letter.run_id] if letter.outbound_topic and letter.run_id else list(plan.mark.events)
    message = " ".join(
        f"{each.agent}: {describe(each)}" if len(outcomes) > 1 else describe(each)
        for each in outcomes
    )
    ok = all(each.became != "dead_letter" for each in outcomes)
    return Replayed(letter.letter_id, run_ids, None, outcomes, message, ok)


def with_real_runs(replayed: Replayed) -> Replayed:
    """For people. `run_ids` are the ids that were sent, whether or not they became runs."""
    if any(each.became == "sent" for each in replayed.outcomes):
        return replayed
    runs = [each.run_id for each in replayed.outcomes if each.run_id]
    return structs.replace(replayed, run_ids=runs)


def describe(outcome: Outcome) -> str:
    return {
        "run": f"It became the run {outcome.run_id}.",
        "signal": f"It is a signal, which the run {outcome.run_id} has."
        if outcome.run_id
        else "It is a signal for its key.",
        "duplicate": f"It is a duplicate of the run {outcome.run_id}.",
        "filtered": "Its connector's `when` filtered it out.",
        "dead_letter": f"It was set aside again, as {outcome.letter_id}: {outcome.reason}.",
        "delivered": "It was delivered.",
        "sent": "It was sent again. What became of it is not known.",
    }[outcome.became]


def counted(count: int) -> str:
    return f"{count:,} dead letter{'' if count == 1 else 's'}"


class Tallying:
    def __init__(self) -> None:
        self._count = 0
        self._outcomes: Counter[str] = Counter()

    def add(self, replayed: Replayed) -> Replayed:
        self._count += 1
        self._outcomes.update(["left"] if replayed.error else (o.became for o in replayed.outcomes))
        return replayed

    @property
    def tally(self) -> Tally:
        found = self._outcomes
        parts = ", ".join(
            f"{found[name]:,} {text}" for name, text in _TALLIED.items() if found[name]
        )
        return Tally(
            count=self._count,
            outcomes=dict(found),
            message=f"Of {counted(self._count)}: {parts}." if parts else "No dead letter is open.",
            ok=not (found["left"] or found["dead_letter"]),
        )
