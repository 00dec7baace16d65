"""The release's stores get an identity only if they belong together."""

import pytest
from recovery.bank import last_line
from support.backups import create_by_hand, delete_topics
from upgrade import samples
from upgrade.shop import open_shop

pytestmark = pytest.mark.outage


@pytest.fixture
def shop(services, tmp_path):
    with open_shop(services, tmp_path) as shop:
        samples.load(shop)
        yield shop


def refusal(shop, role):
    node = shop.start(role, wait=False)
    assert node.wait() == 1, node.log
    return last_line(node)


@pytest.mark.parametrize("name", ["lanes", "positions"])
def test_a_topic_that_the_release_created_again_is_named(shop, name):
    delete_topics(shop, name)
    create_by_hand(shop, name)
    for role in ("router", "worker"):
        assert f"{shop.settings.topic(name)} has lost" in refusal(shop, role)
    assert shop.calls() == []


def test_a_command_says_that_the_tables_are_not_yet_migrated(shop):
    assert "or not for this version" in shop.cli("runs", "list").stderr


def test_new_topics_are_refused_even_past_the_stored_positions(shop):
    delete_topics(shop)
    shop.start("router", "scheduler")
    furthest = max(row["next_offset"] for row in samples.rows("dispatch_positions"))
    events = [{"id": f"new-{number}"} for number in range(10 * furthest)]
    shop.send("plain", *events)
    shop.read("dispatch", len(events))
    assert "older than Kafka's topics" in refusal(shop, "worker")
    assert shop.calls() == []
