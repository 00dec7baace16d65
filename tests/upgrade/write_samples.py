"""Has the released commit write the samples in `released/`. Run it through `make samples`.

It leaves ended runs of every agent type, open work of every kind, and unread records on each topic.
"""

import json
import socket
import tempfile
from pathlib import Path

from support import commits
from support.services import provide_services
from support.waiting import wait_until
from upgrade import samples
from upgrade.samples import ORDERS, SAMPLES, SCHEMA
from upgrade.shop import open_shop

PATIENCE = 180
SHORT_SLEEP = 60  # seconds: longer than the rest of this program takes
LONG_SLEEP = 99 * 365 * 86400
HOST = "released-host"


class Scenario:
    def __init__(self, shop, db):
        self.shop, self.db = shop, db
        self.runs = {}  # the run id of each event that was sent, by its id

    def send(self, agent, *events):
        self.runs |= self.shop.send(agent, *events)

    def send_again(self):
        [sent] = self.do("send", "plain", '{"id": "repeated", "key": 1}', "--event-id", "same")
        return sent["run_id"]

    def order(self, *names):
        orders = [{"id": name, "key": "customer"} for name in names]
        self.shop.produce(ORDERS, orders, key=b"customer\xff")

    def do(self, *arguments):
        return self.shop.json(*(self.runs.get(word, word) for word in arguments))

    def until(self, query, *arguments):
        def answer():
            return (self.db.execute(query, arguments or None).fetchone() or [None])[0]

        return wait_until(answer, what=f"{query} {arguments}", timeout=PATIENCE)

    def reach(self, status, *names):
        for name in names:
            self.until("select status = %s from runs where run_id = %s", status, self.runs[name])

    def wait_of(self, name, kind, column="token"):
        query = f"select {column} from waits where run_id = %s and kind = %s and decision is null"
        return self.until(query, self.runs[name], kind)

    def called(self, *names):
        wait_until(
            lambda: {call["id"] for call in self.shop.calls()} >= set(names), timeout=PATIENCE
        )

    def start_worker(self):
        self.worker = self.shop.start("worker", "api", env={"HANG": "1"})

    def play(self):
        for name in ("orders", "shipments"):
            self.shop.topic(name, config={"retention.ms": "-1"})
        self.router, self.scheduler, self.health = (
            self.shop.start(role) for role in ("router", "scheduler", "health")
        )
        self.start_worker()
        self.lose_a_worker()
        self.end_runs()
        self.open_runs()
        self.stop_role_by_role()

    def lose_a_worker(self):
        self.send("plain", *({"id": name, "hang": "handle"} for name in ("unknown", "resolved")))
        self.called("unknown", "resolved")
        self.worker.kill()
        self.start_worker()
        self.wait_of("unknown", "effect")
        operation_id = self.wait_of("resolved", "effect", "name")
        self.do("effects", "resolve", operation_id, "--happened", '{"id": "resolved"}')
        self.reach("completed", "resolved")

    def end_runs(self):
        terms = self.shop.directory / "terms.txt"
        terms.write_text("The first terms.")
        self.order("order-1", "order-2", "order-1")
        self.shop.produce(ORDERS, [b"not JSON \xff"])
        self.send("plain", {"id": "done"})
        self.runs["repeated"] = self.send_again()
        self.send_again()
        self.send("hasty", {"id": "timed-out"})
        self.send("chain", {"id": "chain-done"})
        self.send("chat", *({"id": f"chat-{n}", "key": "ana", "wish": f"wish {n}"} for n in "123"))
        self.send(
            "flow",
            {"id": "flow-done", "steps": ["a", "busy", "generate", "sleep 1", "large", "b"]},
            {"id": "retried", "steps": ["a", "refuse", "approval", "b"]},
            {"id": "rejected", "steps": ["approval"]},
            {"id": "cancelled", "steps": ["signal go"]},
            {"id": "migrated", "steps": ["file terms.txt", "a", "signal go", "b"]},
        )
        self.do("approvals", "approve", self.wait_of("chain-done", "approval"))
        self.do("approvals", "reject", self.wait_of("rejected", "approval"), "--reason", "No.")
        self.reach("waiting", "cancelled", "migrated")
        self.do("runs", "cancel", "cancelled")
        terms.write_text("The second terms.")
        self.do("signal", "migrated", "go", '"now"')
        self.reach("quarantined", "migrated")
        self.do("runs", "migrate", "migrated")
        self.do("dead-letters", "replay", "--all")
        self.reach("completed", "done", "chain-done", "chat-3", "flow-done", "migrated")
        self.reach("failed", "timed-out", "retried", "rejected")
        self.until("select count(*) = 1 from verdicts where id like %s", f"{self.runs['done']} %")

    def open_runs(self):
        [linked] = self.do("runs", "retry", "retried")
        self.runs["retry"] = linked["run_id"]
        self.do("agents", "pause", "paused")
        self.send("paused", {"id": "paused-run"})
        self.send("plain", *({"id": f"queued-{n}", "key": "unknown"} for n in "123"))
        self.send("chain", {"id": "chain-open"})
        self.send("chat", {"id": "chat-open", "key": "ana", "wish": "refund"})
        self.send(
            "latest",
            {"id": "latest-1", "key": "k", "steps": ["a", "approval", "b"]},
            *({"id": f"latest-{n}", "key": "k", "steps": ["a"]} for n in "23"),
            {"id": "passing", "key": "j", "steps": ["a", "signal go", "b"]},
            {"id": "passed-to", "key": "j", "steps": ["a"]},
        )
        self.send(
            "single",
            {"id": "single-1", "key": "k", "steps": ["a", "approval", "b"]},
            {"id": "single-2", "key": "k", "steps": ["a"]},
        )
        self.send(
            "flow",
            {"id": "approving", "steps": ["large", "generate", "approval", "signal early", "b"]},
            {"id": "signalled", "steps": ["a", "signal go", "b"]},
            {"id": "in-outbox", "steps": ["a", "signal go", "b"]},
            {"id": "woken", "steps": ["a", "signal go", "b"]},
            {"id": "long-sleep", "steps": ["a", f"sleep {LONG_SLEEP}", "b"]},
        )
        self.do("signal", "approving", "early", '"kept"')
        for name in ("retry", "chain-open", "chat-open", "latest-1", "single-1", "approving"):
            self.wait_of(name, "approval")
        self.reach("waiting", "signalled", "in-outbox", "woken", "long-sleep", "passing")
        self.reach("cancelled", "latest-2", "single-2")
        self.reach("queued", "paused-run", "queued-3", "latest-3")
        # The release has deleted the records that it has read, as it does twice a minute.
        wait_until(lambda: samples.first_offset(self.shop, "dispatch"), timeout=PATIENCE)

    def stop_role_by_role(self):
        """From the last role to the first, so that each leaves some of its input unread."""
        self.send("flow", {"id": "sleeping", "steps": ["a", f"sleep {SHORT_SLEEP}", "b"]})
        self.reach("waiting", "sleeping")
        for agent in ("plain", "reconcilable", "idempotent"):
            self.send(agent, {"id": f"cut-{agent}", "hang": "handle"})
            self.called(f"cut-{agent}")
        assert self.health.stop() == 0
        assert self.scheduler.stop() == 0
        self.do("signal", "passing", "go", '"now"')
        self.reach("completed", "passing")
        self.until("select count(*) = 0 from outbox")
        self.db.execute("select pg_advisory_lock(hashtext(%s), 2)", [SCHEMA])  # the relay's
        self.do("signal", "in-outbox", "go", '"now"')
        self.reach("completed", "in-outbox")
        self.worker.kill()
        self.reach("waiting", "sleeping")
        self.do("signal", "woken", "go", '"now"')
        self.do("runs", "recheck", "done")

        self.scheduler = self.shop.start("scheduler")
        self.send("latest", {"id": "latest-4", "key": "k", "steps": ["a"]})
        self.send_again()
        self.pass_on("in-dispatch", "dispatch")
        assert self.scheduler.stop() == 0
        self.pass_on("in-commands", "commands")
        assert self.router.stop() == 0
        self.send("plain", {"id": "in-events", "key": "unknown"})
        self.order("order-3", "order-2", "order-4")

    def pass_on(self, name, topic):
        self.send("plain", {"id": name, "key": "unknown"})
        wait_until(lambda: self.runs[name] in json.dumps(self.shop.read(topic)), timeout=PATIENCE)


def released_schema(source):
    store = source / "src/keylane/store"
    queries = (store / "queries/schema.sql").read_text().splitlines()
    ledger = queries[queries.index("-- name: create_migrations") + 1]
    scripts = [path.read_text() for path in sorted(store.glob("migrations/*.sql"))]
    return "\n".join([ledger + "\n", *scripts])


def check_anonymous(*private):
    for path in SAMPLES.rglob("*.jsonl"):
        text = path.read_text()
        assert not [word for word in private if word in text], f"{path} names this machine"


def main():
    with (
        provide_services() as services,
        tempfile.TemporaryDirectory(prefix="keylane-samples-") as folder,
        open_shop(services, Path(folder)) as shop,
        samples.connect(shop) as db,
    ):
        shop.command = commits.command_of(commits.RELEASE)
        shop.env["KEYLANE_LEASE_SECONDS"] = "5"
        scenario = Scenario(shop, db)
        scenario.play()
        db.execute("update workers set name = regexp_replace(name, '.*:', %s)", [f"{HOST}:"])
        samples.save(shop)
        samples.write_lines("calls.jsonl", shop.calls())
        (SAMPLES / "runs.json").write_text(json.dumps(scenario.runs, indent=2) + "\n")
        (SAMPLES / "schema.sql").write_text(released_schema(commits.build(commits.RELEASE)))
        check_anonymous(folder, str(commits.ROOT), f'"{socket.gethostname()}:', "127.0.0.1")
    print(f"Written. The sleeping run is due within {SHORT_SLEEP} s; test them after that.")


if __name__ == "__main__":
    main()
