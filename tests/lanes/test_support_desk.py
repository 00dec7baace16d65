"""Flow control as a support team meets it: from the inbox's topic to that of the replies."""

import json
import threading
import time

import pytest
import yaml
from support.chats import Chats, Held
from support.provider import KEY, fails, says
from support.system import LONG_LEASE
from support.waiting import wait_until

from keylane.operations.runs import list_runs

MINUTE = 3  # seconds
ALLOWED = 60  # requests in that time
CONVERSATION = {"key": "conversation.id"}
TENANT, PRIORITY = {"tenant": {"key": "tenant.id"}}, {"priority": "customer.tier"}
AGENTS = {
    "burst": {"concurrency": CONVERSATION | {"on_conflict": "collect", "debounce": 2}},
    "slow-collect": {"concurrency": CONVERSATION | {"on_conflict": "collect", "restart": True}},
    "slow-coalesce": {"concurrency": CONVERSATION | {"on_conflict": "coalesce", "restart": True}},
    "declared": {"model": "limited/declared", "retry_options": {"attempts": 1}},
    "refused": {"retry_options": {"attempts": 1}},
    "vip-tenant": {"max_concurrent_runs": 1} | TENANT,
    "vip-priority": {"max_concurrent_runs": 1} | PRIORITY,
    "vip-both": {"max_concurrent_runs": 1} | TENANT | PRIORITY,
}


class Desk(Chats):
    def open_for_business(self):
        self.inboxes = {name: self.topic(name, 1) for name in AGENTS}
        self.outbox = self.topic("replies", 1)
        for name, fields in AGENTS.items():
            self.llm(name, **fields)
            self.connect(name, "inbound", [name], self.inboxes[name], auto_offset_reset="earliest")
        self.connect("replies", "outbound", list(AGENTS), self.outbox)
        limited = {
            "KEYLANE_PROVIDER_LIMITED_BASE_URL": self.provider.url,
            "KEYLANE_PROVIDER_LIMITED_API_KEY": KEY,
            "KEYLANE_PROVIDER_LIMITED_RATE_LIMIT": f"{ALLOWED}/{MINUTE} seconds",
        }
        for roles in ((), ("worker",)):
            self.start(*roles, env=limited | LONG_LEASE, wait=False)
        for node in self.nodes:
            node.wait_ready()

    def connect(self, name, mode, agents, topic, **config):
        spec = {"type": "kafka", "mode": mode, "agents": agents}
        if mode == "outbound":
            spec["statuses"] = ["completed"]
        spec["config"] = {"topic": topic} | config
        self.write({f"connectors/{name}.yaml": yaml.safe_dump(spec)})

    def say(self, agent, *texts, **fields):
        events = [{"conversation": {"id": 7}, "text": text} | fields for text in texts]
        self.produce(self.inboxes[agent], events)

    def of(self, agent, topic, count):
        def enough():
            found = [record for record in self.read(topic) if record["agent_name"] == agent]
            return len(found) >= count and found

        return wait_until(enough, f"{count} records of {agent} on {topic}")

    def ends(self, agent, count):
        """The results, in the order of their events."""
        return sorted(self.of(agent, "results", count), key=lambda r: r["source"]["offset"])

    def replies(self, agent, count):
        return [reply["output"] for reply in self.of(agent, self.outbox, count)]


@pytest.fixture(scope="module")
def desk(services, tmp_path_factory):
    with Desk(services, tmp_path_factory.mktemp("desk")) as desk:
        desk.open_for_business()
        yield desk


def messages_in(request):
    payload = json.loads(request.texts[-1])
    return [event["text"] for event in payload.get("_events", [payload])]


def test_a_burst_gets_one_reply_that_saw_every_message(desk):
    burst = ["hi", "my parcel", "is late", "number 5"]
    model = desk.script("burst", lambda request: says("Parcel 5 comes tomorrow."))
    for text in burst:
        desk.say("burst", text)
    answered, *absorbed = desk.ends("burst", 4)
    assert [messages_in(request) for request in model.requests] == [burst]
    assert answered["status"] == "completed"
    assert [(each["status"], each["context"]["collected_into"]) for each in absorbed] == [
        ("cancelled", answered["run_id"])
    ] * 3
    assert desk.replies("burst", 1) == ["Parcel 5 comes tomorrow."]


@pytest.mark.parametrize(
    ("agent", "shown"),
    [("slow-collect", ["parcel 4?", "sorry, 5"]), ("slow-coalesce", ["sorry, 5"])],
)
def test_a_new_message_stops_a_slow_answer_which_is_never_published(desk, agent, shown):
    stale = Held(says("Parcel 4 has arrived."))
    model = desk.script(agent, [stale, says("Parcel 5 comes tomorrow."), says("Goodbye.")])
    desk.say(agent, "parcel 4?")
    stale.asked()
    desk.say(agent, "sorry, 5")
    stopped, answered = desk.ends(agent, 2)
    stale.release()
    assert stopped["status"] == "cancelled"
    assert stopped["context"]["restarted_by"] == answered["run_id"]
    assert messages_in(model.requests[1]) == shown

    desk.say(agent, "bye")  # a lane's replies are in order, so a stale one would come before this
    assert desk.replies(agent, 2) == ["Parcel 5 comes tomorrow.", "Goodbye."]
    assert messages_in(model.requests[2]) == ["bye"]


class Quota:
    """A provider that grants `ALLOWED` more requests each `MINUTE`, counted from `since`."""

    def __init__(self, since=None):
        self.refusals, self._granted, self._since = 0, 0, since
        self._lock = threading.Lock()

    def __call__(self, request):
        with self._lock:
            self._since = self._since or request.at
            minutes, into = divmod(max(request.at - self._since, 0), MINUTE)
            if self._granted < ALLOWED * (minutes + 1):
                self._granted += 1
                return says("Noted.")
            self.refusals += 1
        return fails(429, "slow down", retry_after=int(MINUTE - into) + 1)


def test_no_run_fails_or_is_refused_under_a_providers_declared_limit(desk):
    desk.script("declared", quota := Quota(since=time.monotonic()))
    desk.say("declared", *map(str, range(100)))
    assert [each["error"] for each in desk.ends("declared", 100)] == [None] * 100
    assert desk.replies("declared", 100) == ["Noted."] * 100
    assert quota.refusals == 0


def test_no_run_fails_when_a_provider_says_how_long_to_wait(desk):
    desk.script("refused", Quota())
    desk.say("refused", *map(str, range(100)))
    assert [each["error"] for each in desk.ends("refused", 100)] == [None] * 100
    assert desk.replies("refused", 100) == ["Noted."] * 100


@pytest.mark.parametrize("agent", ["vip-tenant", "vip-priority", "vip-both"])
def test_a_vip_behind_a_noisy_tenant_takes_the_next_free_slot(desk, agent):
    first, second = Held(says("Noted.")), Held(says("At once."))
    model = desk.script(agent, [first, second])
    desk.say(agent, *["noise"] * 120, tenant={"id": "noisy"}, customer={"tier": 1})
    first.asked()
    desk.say(agent, "help", tenant={"id": "vip"}, customer={"tier": 9})
    wait_until(lambda: len(list_runs(desk.db, agent=agent, limit=200)) == 121, "every admission")
    first.release()
    second.asked()
    assert [messages_in(request) for request in model.requests] == [["noise"], ["help"]]
