"""Intakes, workers, operators and a relay use the SQL at once, each on a connection of its own.

A seed picks what each does; the machine picks the interleaving. A statement's transaction stays
open for a moment, as it does for a flush, and the rules are checked after each.

To cover another limit, subclass `Model`: `agent` and `event` say what is deployed and admitted, and
`always` and `at_rest` hold the rules.
"""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
from store.model_rules import ALWAYS, AT_REST, AUDIT, Broken, check, require

from keylane.journal.changes import Change, End, Move, WaitRow, as_text
from keylane.store.arguments import change_arguments, commit_arguments
from keylane.store.database import open_connection, scalar
from keylane.store.outbox import outgoing_in
from keylane.store.sql import SQL

FLUSH_SECONDS = 0.004
STEPS = 25  # of each actor, between two rests
FOR_EVER = 2**60
# A model goes on until each of these has happened.
COVERED = {
    *("admitted", "released", "dismissed", "claimed", "ready", "waiting", "lingering", "ended"),
    *("cancel_idle", "cancel_started", "pause", "deploy", "fenced", "decided", "kept"),
}


class Model:
    agents = ("a", "b")
    workers = 4
    keys = 5  # of each agent, in each partition
    slots = (1, 2, 3, 5, 8)  # of which a deploy picks one
    batch = 5  # the most runs in an admit
    always = ALWAYS
    at_rest = AT_REST

    def agent(self, rng, name):
        """A row of `deployed_agents`, for a new deployment."""
        return {"agent": name, "slots": rng.choice(self.slots), "definition": "{}"}

    def event(self, rng, agent, lane):
        """Further fields of an admitted run."""
        return {}

    def deployed(self, db, agents):
        """Called in a deploy's transaction, once its first worker has registered."""
        for each in agents:
            db.execute(
                "insert into model_caps values (%(agent)s, %(slots)s, now_us()) on conflict (agent)"
                " do update set slots = excluded.slots, since = excluded.since",
                {"agent": each["agent"], "slots": each["slots"]},
            )

    def __init__(self, settings, seed):
        self.settings, self.seed = settings, seed
        self.admitted = set()
        self.deployment = self.first_worker = None
        self.failed = threading.Event()

    def run(self, rounds):
        """Raises `Broken`."""
        with ExitStack() as stack:

            def actor(kind, number):
                db = stack.enter_context(open_connection(self.settings))
                return kind(self, db, number)

            operators = [actor(Operator, number) for number in range(2)]
            db = operators[0].db
            db.execute(AUDIT)
            operators[0].deploy()
            intakes = [actor(Intake, number) for number in range(2)]
            workers = [actor(Worker, number) for number in range(self.workers)]
            relay = actor(Relay, 0)
            actors = [*intakes, *workers, *operators, actor(Signaller, 0), relay]
            with ThreadPoolExecutor(len(actors)) as threads:
                for number in itertools.count():
                    missing = COVERED - {name for each in actors for name in +each.did}
                    if number >= rounds and not missing:
                        break
                    assert number < rounds + 50, f"This never happened: {missing}"
                    list(threads.map(Actor.act, actors))
                    self._rest(db, workers, workers[number % len(workers)])
            self._drain(db, intakes, workers)
            while relay.step():
                pass
            ended = {run for (run,) in db.execute("select run_id from ended")}
            require(ended == self.admitted, "every run ends", ended ^ self.admitted)
            done = {run for (run,) in db.execute("select run_id from ended where started_at > 0")}
            require(done == relay.finished, "every end is sent", done ^ relay.finished)

    def _rest(self, db, workers, claimer):
        for worker in workers:
            worker.follow_deploy()
        while claimer.commit([], room=100, greedy=True):
            pass
        check(db, self.at_rest)

    def _drain(self, db, intakes, workers):
        for intake in intakes:
            intake.admit([], list(intake.held), [])
        db.execute("select deliver_mail(run_id) from live where state = 'waiting'")
        deadline = time.monotonic() + 60
        while left := scalar(db, "select array_agg(run_id) from live"):
            require(time.monotonic() < deadline, "every run ends", left)
            for worker in workers:
                worker.commit([worker.end(run) for run in worker.owned], room=100, greedy=True)
            check(db, self.always)


class WideModel(Model):
    """Its admits and commits have many lanes in common, so the order of their locks matters."""

    slots = (12, 30)
    batch = 20


class Actor:
    def __init__(self, model, db, number):
        self.model, self.db, self.number = model, db, number
        self.rng = random.Random(f"{model.seed} {type(self).__name__} {number}")
        self.did = Counter()

    def act(self):
        try:
            for _ in range(STEPS):
                if not self.model.failed.is_set():
                    self.step()
                    check(self.db, self.model.always)
        except BaseException as error:
            self.model.failed.set()
            if isinstance(error, psycopg.errors.DeadlockDetected):
                raise Broken(f"nothing deadlocks: {error}") from None
            if isinstance(error, psycopg.errors.RaiseException):
                raise Broken(str(error)) from None
            raise

    @contextmanager
    def flushing(self):
        with self.db.transaction():
            yield
            time.sleep(self.rng.random() * FLUSH_SECONDS)

    def send(self, query, arguments=None):
        with self.flushing():
            return self.db.execute(query, arguments).fetchall()

    def any_run(self, condition):
        found = self.db.execute(f"select run_id from live where {condition} order by 1").fetchall()
        return self.rng.choice(found)[0] if found else None


class Intake(Actor):
    """One partition of `dispatch`, and so the only source of its lanes' runs."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.offset, self.held, self.places = 0, [], itertools.count()

    def step(self):
        rng = self.rng
        decided = [run for run in self.held if rng.random() < 0.5]
        dismissed = [run for run in decided if rng.random() < 0.4]
        # Short lanes race most: their last run ends just as the next one comes.
        crowded = scalar(self.db, "select count(*) from live") > 8 * self.model.batch
        new = [self._new_run() for _ in range(0 if crowded else rng.randint(1, self.model.batch))]
        self.admit(new, [run for run in decided if run not in dismissed], dismissed)

    def _new_run(self):
        rng, seq = self.rng, next(self.places)
        agent, run = rng.choice(self.model.agents), f"r{self.number}-{seq}"
        if rng.random() < 0.15:
            lane, key, state = run, None, "ready"
        else:
            lane = key = f"{agent}{rng.randrange(self.model.keys)}-{self.number}"
            state = "held" if rng.random() < 0.25 else "queued"
        place = {"run_id": run, "agent": agent, "lane": lane, "seq": seq, "key": key}
        return place | {"state": state, "at": 1} | self.model.event(rng, agent, lane)

    def admit(self, new, released, dismissed):
        position = {"partition": self.number, "expected": self.offset}
        self.offset += 1
        journal = [each["run_id"] for each in new] + dismissed
        arguments = (
            as_text([position | {"next_offset": self.offset}]),
            " ".join(journal) or None,
            "\x1e".join("{}" for _ in journal) or None,
            as_text(new),
            released or None,
            as_text([End(run, "cancelled", 1) for run in dismissed]) if dismissed else None,
            None,
        )
        if self.rng.random() < 0.15:  # the partition's previous reader has the same batch
            with open_connection(self.model.settings) as db, ThreadPoolExecutor() as threads:
                readers = self, Actor(self.model, db, self.number)
                answers = list(threads.map(lambda it: it.send(SQL["admit"], arguments), readers))
        else:
            answers = [self.send(SQL["admit"], arguments)]
        stored = [rows[0][0] for rows in answers]
        require(sum(stored) == 1, "a stretch of dispatch is stored once", stored)
        self.model.admitted.update(each["run_id"] for each in new)
        self.held = [run for run in self.held if run not in released + dismissed]
        self.held += [each["run_id"] for each in new if each["state"] == "held"]
        self.did["admitted"] += len(new)
        self.did["released"] += len(released)
        self.did["dismissed"] += len(dismissed)


def register(db, deployment):
    return scalar(db, SQL["register_worker"], {"deployment": deployment, "name": "", "lease": 1e12})


class Worker(Actor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._register()

    def _register(self):
        self.deployment = self.model.deployment
        self.id, self.batch = register(self.db, self.deployment), 0
        self.owned = {}  # by run, how many rows its journal has

    def follow_deploy(self):
        if self.deployment != self.model.deployment or not self._has_lease():
            self.send(SQL["release_worker"], {"worker": self.id})
            self._register()

    def _has_lease(self):
        return scalar(self.db, "select exists (select from workers where id = %s)", [self.id])

    def step(self):
        rng = self.rng
        if self.deployment != self.model.deployment and rng.random() < 0.4:
            self.follow_deploy()
        runs = [run for run in self.owned if rng.random() < 0.7]
        rng.shuffle(runs)
        choices = [self.end] * 6 + [self._sleep, self._hand_over, self._linger, self._await_signal]
        changes = [rng.choice(choices)(run) for run in runs]
        self.commit(changes, rng.choice([0, 1, 3, 10]), rng.random() < 0.5)

    def _change(self, run, move, **more):
        """Its record says how long the journal was, which only grows."""
        record = f"{self.owned[run]} {type(move).__name__}".encode()
        return Change(run, b"{}", [("health", run.encode(), record)], move=move, **more)

    def end(self, run):
        return self._change(run, End(run, "completed", 1))

    def _sleep(self, run):
        return self._change(run, Move(run, "waiting", due=int(time.time() * 1e6) + 5000))

    def _hand_over(self, run):
        return self._change(run, Move(run, "ready"))

    def _linger(self, run):
        return self._change(run, Move(run, "lingering"))

    def _await_signal(self, run):
        token = f"{run}/{self.owned[run]}"
        if scalar(self.db, "select true from waits where run_id = %s", [run]):
            return self.end(run)
        names = {"run_id": run, "waiter": run, "agent": "", "kind": "signal", "name": "go"}
        wait = WaitRow(
            token=token, owner=None, deadline=FOR_EVER, detail="{}", opened_at=1, **names
        )
        return self._change(run, Move(run, "waiting"), opened=[wait])

    def commit(self, changes, room, greedy):
        """Returns the runs that it claimed."""
        self.batch += 1
        arguments = self.id, self.batch, room, greedy, *commit_arguments(changes)
        try:
            _, *claimed = self.send(SQL["commit_batch"], arguments)
            if self.rng.random() < 0.1:  # as if the answer was lost
                _, *again = self.send(SQL["commit_batch"], arguments)
                same = {run for run, *_ in again} == {run for run, *_ in claimed}
                require(same, "a batch that is sent again claims the same", (claimed, again))
        except psycopg.Error as error:
            if error.sqlstate != "KL001":
                raise
            self.did["fenced"] += 1
            self._register()
            return []
        require(len(claimed) <= room, "a claim fits the worker's room", claimed)
        for change in changes:
            self.did[state := getattr(change.move, "state", "ended")] += 1
            self.owned[change.run_id] += 1
            if state != "lingering":
                del self.owned[change.run_id]
        self.owned |= {run: journal.count("\x1e") + 1 for run, journal, *_ in claimed}
        self.did["claimed"] += len(claimed)
        stored = scalar(
            self.db,
            "select array(select run_id from live where owner = id) from workers where id = %s",
            [self.id],
        )
        if stored is not None:
            require({*stored} == {*self.owned}, "no run has two owners", (stored, self.owned))
        return claimed


class Operator(Actor):
    """The first also pauses, deploys, and takes workers over."""

    def step(self):
        actions = [self.cancel_idle] * 4 + [self.cancel_started] * 2
        if self.number == 0:
            actions += [self.pause, self.pause, self.deploy, self.take_over]
        action = self.rng.choice(actions)
        self.did[action.__name__] += bool(action())

    def cancel_idle(self):
        if not (run := self.any_run("started_at is null")):
            return False
        rows = scalar(self.db, "select count(*) from journal where run_id = %s", [run])
        ending = change_arguments([Change(run, b"{}", move=End(run, "cancelled", 1))])
        return self.send(SQL["end_idle_run"], (run, "queued", rows, *ending))[0][0]

    def cancel_started(self):
        asked = {"run_id": self.any_run("started_at > 0"), "action": "cancel", "detail": "{}"}
        return self.send(SQL["request"], asked)[0][0]

    def pause(self):
        agent = {"agent": self.rng.choice(self.model.agents), "by": "ana"}
        started = "select count(started_at) from runs where agent = %(agent)s"
        self.db.execute(SQL["pause_agent"], agent)
        before = scalar(self.db, started, agent)
        time.sleep(3 * FLUSH_SECONDS)
        after = scalar(self.db, started, agent)
        self.db.execute(SQL["resume_agent"], agent)
        require(before == after, "nothing starts during a pause", agent)
        return True

    def deploy(self):
        """Its first worker never claims, so the others must fill the slots of that one's share."""
        model, db = self.model, self.db
        name = f"d{self.did['deploy']}-{self.rng.random()}"
        agents = [model.agent(self.rng, agent) for agent in model.agents]
        db.execute(SQL["introduce_deployment"], {"deployment": name, "agents": as_text(agents)})
        with db.transaction():
            db.execute("select lock_scheduling()")  # so that the rules know since when caps hold
            db.execute(SQL["release_worker"], {"worker": model.first_worker})
            model.first_worker = register(db, name)
            model.deployed(db, agents)
        model.deployment = name
        return True

    def take_over(self):
        self.db.execute(
            "update workers set expires_at = 0 where id = "
            "(select id from workers where id <> %s order by id offset %s limit 1)",
            [self.model.first_worker, self.rng.randrange(self.model.workers)],
        )
        return self.send(SQL["take_over_expired"])


class Signaller(Actor):
    def step(self):
        if not (run := self.any_run(self.rng.choice(["owner > 0", "started_at > 0"]))):
            return
        waiting = "select token from waits where run_id = %s and decision is null"
        if token := scalar(self.db, waiting, [run]):
            decide = "select decide_wait(%s, %s, '1', 'signalled', '{}', null)"
            self.did["decided"] += self.send(decide, [token, run])[0][0]
        else:
            self.did["kept"] += self.send("select keep_signal(%s, 'go', '1', '{}')", [run])[0][0]


class Relay(Actor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.latest, self.finished = Counter(), set()

    def step(self):
        with self.flushing():
            self.db.execute(SQL["lock_outbox"])
            rows = self.db.execute(SQL["oldest_parcels"], [["commands", "health"]]).fetchall()
            ids = [number for number, *_ in rows]
            self.db.execute(SQL["settle_parcels"], [ids, ids, []])
        for _, key, record in (each for row in rows for each in outgoing_in(row[1])):
            run, (place, move) = key.decode(), record.split()
            require(int(place) > self.latest[run], "a run's records leave in order", run)
            self.latest[run] = int(place)
            if move == b"End":
                self.finished.add(run)
        return rows
