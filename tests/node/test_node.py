"""A node inside the test's process, with services whose every move the test decides."""

import httpx
import pytest

from keylane.errors import KeylaneError, Unreachable
from keylane.node import Node
from keylane.service import Role


class Part:
    def __init__(self, name, stopped=None, ready=True):
        self.name, self.ready = name, ready
        self._stopped = [] if stopped is None else stopped

    def run(self, stop):
        stop.wait()
        self._stopped.append(self.name)


class Worker(Part):
    entering, well = False, True

    def close(self):
        pass


@pytest.fixture
def node_of(settings):
    def make(carriers, worker=None):
        node = Node(
            settings.model_copy(update={"http_address": "127.0.0.1:0"}), [Role.HEALTH], worker
        )
        node._prepare_stores = lambda: None
        node._other_services = lambda _: carriers
        return node

    return make


def test_readyz_names_the_parts_that_are_not_ready(node_of):
    late = Part("late", ready=False)
    with (
        node_of([Part("prompt"), late]) as node,
        httpx.Client(base_url=f"http://{node.address}", trust_env=False, timeout=30) as client,
    ):
        answer = client.get("/readyz")
        assert (answer.status_code, answer.text) == (503, "not ready: late\n")
        assert client.get("/healthz").status_code == 200
        with pytest.raises(Unreachable, match="late"):
            node.wait_ready(timeout=0)

        late.ready = True

        assert client.get("/readyz").status_code == 200


def test_the_worker_stops_before_the_services_that_carry_its_results(node_of):
    stopped = []

    with node_of([Part("outbox", stopped)], Worker("worker", stopped)):
        assert stopped == []

    assert stopped == ["worker", "outbox"]


def test_a_failing_service_ends_the_node_and_the_others_hand_over(node_of):
    class Failing(Part):
        def run(self, stop):
            raise KeylaneError("The disk is full.")

    stopped = []
    with (
        pytest.raises(KeylaneError, match="The disk is full"),
        node_of([Failing("failing"), Part("other", stopped)]) as node,
    ):
        node.watch(60)

    assert stopped == ["other"]
