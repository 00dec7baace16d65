"""The senders of the flow-control agents.

Each plays rounds until the faults are over. It waits for the outside world to hear of its events,
so that it strikes while a run is at work, and builds no backlog while the nodes are away.
"""

import itertools
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from chaos.agents import FLOW
from chaos.flow.models import REFUSED
from chaos.records import name_of
from confluent_kafka import Producer

PATIENCE = 60  # seconds for which it waits for an event, once the faults are over
REST_SECONDS = 1


class Sender:
    def __init__(self, producer, topics, records, chance, over):
        self.sent, self.chance, self._over = Counter(), chance, over
        self._producer, self._topics, self._records = producer, topics, records
        self._heard, self._read, self._keys = set(), 0, itertools.count()

    def send(self, agent, key=None, ms=10, **fields):
        """With a key of its own, unless one is given. Returns the event's name."""
        key = key or f"k{next(self._keys)}"
        n = self.sent[agent, key]
        event = {"agent": agent, "key": key, "n": n, "ms": ms, "sent": time.monotonic_ns()}
        record = self._topics[agent], json.dumps(event | fields), key
        if fields.get("twice"):
            for _ in range(2):
                self._producer.produce(*record, headers={"keylane-event-id": f"{key} {n}"})
        else:
            self._producer.produce(*record)
        self.sent[agent, key] += 1
        return agent, key, n

    def unheard(self, names):
        news = self._records.handed[self._read :]
        self._read += len(news)
        self._heard.update((each.agent, each.key, n) for each in news for n in each.events)
        return [name for name in names if name not in self._heard]

    def hear(self, *names):
        self.wait_while(lambda: self.unheard(names))

    def answered(self, *names):
        """Until a provider has answered each."""
        requests = self._records.requests
        self.wait_while(lambda: set(names) - {name_of(r) for r in requests if not r.refused})

    def wait_while(self, waiting):
        deadline = time.monotonic() + PATIENCE
        while waiting() and time.monotonic() < deadline:
            time.sleep(0.05)
            if not self._over():
                deadline = time.monotonic() + PATIENCE

    def stream(self, agent, key, count, gap, ms=10, pays=0):
        for _ in range(count):
            last = self.send(agent, key, ms, pays=self.chance.random() < pays)
            time.sleep(gap)
        return last


def crowd(sender, agent):
    """More events than one run may have, behind a slow one. The last is another tenant's."""
    for key in "ab":
        sender.hear(sender.send(agent, key, ms=1000, tenant="own"))
        for _ in range(sender.chance.randint(4, 7)):
            sender.send(agent, key, tenant="own")
        sender.hear(sender.send(agent, key, tenant="other"))
        yield


def chatter(sender, agent):
    """A burst and then quiet; a stream that outlasts `max_wait`."""
    sender.hear(sender.stream(agent, "a", sender.chance.randint(2, 4), gap=0.2, ms=100))
    yield
    sender.hear(sender.stream(agent, "b", 12, gap=0.5, ms=100))
    yield


def interject(sender, agent):
    """Messages while the run for the last is at work; a stream that outlasts `max_wait`."""
    for forgets in (False, True):
        sender.hear(sender.send(agent, "a", ms=sender.chance.choice((300, 700)), pays=True))
        time.sleep(sender.chance.uniform(0, 0.3))
        sender.hear(sender.send(agent, "a", ms=300, pays=not forgets, forgets=forgets))
        time.sleep(1)
        yield
    sender.hear(sender.send(agent, "c", pays=False, thinks=4))  # long enough to be stale
    sender.hear(sender.send(agent, "c", pays=False))
    yield
    sender.hear(sender.stream(agent, "b", 16, gap=0.4, ms=300, pays=0.2))
    yield


def flood(sender, agent):
    """Three windows' worth from one tenant, and then from three."""
    for tenants in ("aaa", "abc"):
        lanes = [(f"{tenant}{lane}", tenant) for lane, tenant in enumerate(tenants)]
        sender.hear(*[sender.send(agent, k, tenant=t) for _ in range(4) for k, t in lanes])
        yield


def throng(sender, agent):
    sender.hear(*[sender.send(agent, ms=200, tenant=tenant) for tenant in "aaaaaabbb"])
    yield


def jump(sender, agent):
    """Behind a noisy tenant's runs come its own urgent ones, and another tenant's."""
    noise = [sender.send(agent, ms=250, tenant="noisy", priority=1) for _ in range(14)]
    sender.hear(noise[0])
    urgent = [sender.send(agent, tenant="noisy", priority=5) for _ in range(2)]
    sender.hear(*noise, *urgent, *[sender.send(agent, tenant="quiet") for _ in range(2)])
    yield


def outrank(sender, agent):
    """Three lanes of high and mixed priorities do not run dry while one low run waits."""
    high, lanes = [], itertools.cycle("abc")

    def top_up():
        high[:] = sender.unheard(high)
        while len(high) < 12:
            priority = sender.chance.randint(1, 9)
            high.append(sender.send(agent, next(lanes), ms=300, priority=priority))

    top_up()
    sender.hear(high[0])
    low = sender.send(agent)
    sender.wait_while(lambda: top_up() or sender.unheard([low]))
    yield


def share(sender, _):
    """A request that is refused, two in its pause, and then more than the limits allow."""
    sender.answered(sender.send("falls-back", f"{REFUSED}{sender.sent.total()}"))
    sender.answered(*[sender.send("holds-on") for _ in range(2)])
    yield
    sender.answered(*[sender.send(agent) for agent in ("falls-back", "holds-on") * 5])
    yield


SCRIPTS = {
    "collect": crowd,
    "quiet-collect": chatter,
    "quiet-coalesce": chatter,
    "restart-collect": interject,
    "restart-coalesce": interject,
    "chat": interject,
    "rated": flood,
    "capped": throng,
    "turns": jump,
    "ranks": outrank,
    "falls-back": share,
}
assert SCRIPTS.keys() | {"holds-on"} == FLOW.keys()


class Scripts:
    def __init__(self, bootstrap, topics, records, seed, over, scripts=SCRIPTS):
        """`over` says whether the faults are."""
        self._failures, self._over, self._scripts = [], over, scripts
        self._producer = Producer(
            {
                "bootstrap.servers": bootstrap,
                "enable.idempotence": True,
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: self._failures.append(error),
                "log_level": 0,
            }
        )
        self.senders = {
            agent: Sender(self._producer, topics, records, random.Random(f"{agent} {seed}"), over)
            for agent in scripts
        }

    @property
    def sent(self):
        return sum(sender.sent.total() for sender in self.senders.values())

    def play(self):
        """Until the faults are over, and one whole round at least. Then Kafka has every event."""
        with ThreadPoolExecutor(len(self._scripts)) as pool:
            list(pool.map(self._rounds, self._scripts))
        self.flush()

    def flush(self):
        assert self._producer.flush(120) == 0
        assert not self._failures, self._failures[0]

    def _rounds(self, agent):
        script = partial(self._scripts[agent], self.senders[agent], agent)
        for _ in script():
            time.sleep(REST_SECONDS)
        while not self._over():
            for _ in script():
                if self._over():
                    return
                time.sleep(REST_SECONDS)
