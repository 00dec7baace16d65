"""The manual's recipe against Debezium itself, through kills of Kafka Connect."""

import pytest
from debezium import shop
from debezium.apicurio import apicurio_api
from debezium.connect import Connect
from debezium.recipe import ECHO, PAGE, blocks, changes_by_key, follower, results_of
from formats.registry import Registry
from support.system import LONG_LEASE, System
from support.waiting import wait_until

PATIENCE = 90
LAST = ("c", 1_000_000, 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with shop.shop_server(tmp_path_factory.mktemp("shop")) as server:
        yield server


@pytest.fixture
def capture(services, server, tmp_path):
    with (
        Registry() as registry,
        apicurio_api(registry) as apicurio,
        shop.new_database(server) as database,
        System(services, tmp_path, registry.variables | LONG_LEASE) as system,
        Connect(tmp_path / "connect", services.kafka) as connect,
    ):
        configs = {
            form: shop.capturing(server, database, form + system.environment) | settings
            for form, settings in shop.forms(apicurio).items()
        }
        yield Capture(system, connect, database, configs)


class Capture:
    """One table, written to a topic in each form."""

    def __init__(self, system, connect, database, configs):
        self.system, self.connect, self.database, self.configs = system, connect, database, configs
        self.topics = {
            form: f"{each['topic.prefix']}.public.orders" for form, each in configs.items()
        }

    def follow(self, **agents):
        """Start an agent `<name>-<form>` for each name and form."""
        self.system.write(ECHO)
        for form, topic in self.topics.items():
            for name, fields in agents.items():
                self.system.write(follower(f"{name}-{form}", topic, **fields))
        self.node = self.system.start()

    def begin(self, **settings):
        for form, config in self.configs.items():
            self.connect.add(form, config | settings)

    def kill(self):
        self.connect.kill()
        self.connect.start()

    def sent(self, form):
        return sum(bool(each.value()) for each in self.system.messages(self.topics[form]))

    def await_sent(self, count, forms=None):
        for form in forms or self.topics:
            wait_until(lambda form=form: self.sent(form) >= count, f"{count} in {form}", PATIENCE)

    def finish(self):
        """Make a last change, after which nothing more is sent."""
        self.database.execute("INSERT INTO orders (id, customer_id) VALUES (%s, %s)", LAST[1:])

    def results(self, agent):
        return results_of(self.system, agent)

    def ran(self, agent):
        """Each key's changes in the order of their runs, once every run has ended."""

        def changes():
            return [(each["key"], shop.summary(each["output"])) for each in self.results(agent)]

        def counted(outcome):
            return self.node.metrics().value("keylane_events_total", agent=agent, outcome=outcome)

        def settled():
            form = agent.partition("-")[2]
            read = counted("routed") + counted("filtered") == self.sent(form)
            return read and counted("routed") == counted("duplicate") + len(changes())

        wait_until(lambda: (str(LAST[1]), LAST) in changes() and settled(), agent, PATIENCE)
        return changes_by_key(changes())


def lanes(changes):
    return changes_by_key((str(each[1]), each) for each in changes if each[0] != "t")


def test_each_change_runs_once_though_connect_is_killed_and_sends_it_again(capture):
    shop.fill(capture.database)
    capture.follow(recipe={}, old={"key": "nothing", "event_id": "source.lsn"})
    capture.begin()
    capture.await_sent(len(shop.SNAPSHOT))
    for form in capture.configs:
        capture.connect.remove(form)
    capture.begin()
    shop.change(capture.database)
    capture.await_sent(len(shop.SNAPSHOT + shop.CHANGES))
    capture.kill()
    capture.begin()
    capture.finish()

    for form in capture.topics:
        assert capture.ran(f"recipe-{form}") == lanes([*shop.SNAPSHOT, *shop.CHANGES, LAST])
        assert capture.sent(form) >= len(shop.SNAPSHOT + shop.CHANGES * 2)
    for form in ("wrapped", "avro"):
        rows = [each["output"]["row"] for each in capture.results(f"recipe-{form}")]
        assert shop.typed_row(form) in rows

    def ran_with_only_the_lsn():
        return [shop.summary(each["output"]) for each in capture.results("old-bare")]

    wait_until(lambda: LAST in ran_with_only_the_lsn())
    assert ("c", 4, 5) not in ran_with_only_the_lsn()


def test_a_kill_during_the_snapshot_loses_no_row(capture):
    database, rows = capture.database, range(1, 61)
    database.execute("CREATE TABLE orders (id bigint PRIMARY KEY, customer_id int)")
    database.execute("INSERT INTO orders SELECT generate_series(1, %s), 5", [len(rows)])
    database.execute(blocks(PAGE, "sql")[0])
    capture.follow(recipe={}, revised={"event_id": ["op", "row.revision"]})
    # A slot cannot be made while another connector's snapshot waits.
    for name in (config["slot.name"] for config in capture.configs.values()):
        database.execute(f"CREATE PUBLICATION {name} FOR ALL TABLES")
        database.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [name])
    # The snapshot stops at row 31 for as long as the test holds the lock.
    database.execute("SELECT pg_advisory_lock(1)")
    gated = {
        "snapshot.fetch.size": "10",
        "snapshot.select.statement.overrides": "public.orders",
        "snapshot.select.statement.overrides.public.orders": (
            "SELECT * FROM orders WHERE pg_advisory_xact_lock_shared((id > 30)::int)::text = ''"
        ),
    }
    capture.begin(**gated)
    capture.await_sent(10)
    capture.kill()
    sent = {form: capture.sent(form) for form in capture.topics}
    assert all(count <= 30 for count in sent.values())
    database.execute("SELECT pg_advisory_unlock(1)")
    database.execute("UPDATE orders SET customer_id = 6 WHERE id = 1")
    capture.begin(**gated)
    for form, count in sent.items():
        capture.await_sent(count + len(rows), [form])
    for customer in (7, 6, 7):
        database.execute("UPDATE orders SET customer_id = %s WHERE id = 2", [customer])
    database.execute("DELETE FROM orders WHERE id = 2")
    capture.finish()

    second = [("r", row, 6 if row == 1 else 5) for row in rows]
    later = [("u", 2, 7), ("u", 2, 6), ("u", 2, 7), ("d", 2, 7), LAST]
    for form, count in sent.items():
        first = [("r", row, 5) for row in rows[:count]]
        assert capture.ran(f"recipe-{form}") == lanes(first + second + later)
        assert capture.ran(f"revised-{form}") == lanes(first[:1] + second + later)
