"""Child runs on real Kafka and PostgreSQL."""

import pytest
from engine.children.family_project import do, files
from support.world import World


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("children")) as world:
        world.write(files())
        world.start()
        yield world


def send(world, *steps, agent="parent", **fields):
    return world.send(agent, *steps, **fields)


def test_a_parent_gets_its_childrens_outputs(world):
    sent = send(
        world,
        ["all", *(["agent", "doubler", {"n": n}] for n in range(3))],
        ["agent", "parent", do(["context", "tenant"], ["context", "parent_run_id"])],
        ["repr", "agent", "pricer", {"sku": "a", "price": "1.50"}],
        ["length", "agent", "child", do(["big", 2_000_000])],
        ["try", "agent", "child", do(["fail_until", "never"])],
        ["try", "agent", "pricer", {"sku": "a"}],
        tenant="acme",
    )
    result = sent.result()
    assert result["error"] is None
    doubled, context, typed, size, failed, refused = result["output"]
    assert (doubled, context, size) == ([0, 2, 4], ["acme", sent.run_id], 1)
    assert typed == "Line(sku='a', price=Decimal('1.50'))"
    assert "child failed" in failed and "never is missing" in failed
    assert "pricer cannot take this payload: price: Field required" in refused
