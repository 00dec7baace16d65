"""The results that a recovery writes."""

import json
from unittest.mock import Mock

from msgspec import Raw

from keylane.messages.commands import Finish
from keylane.recovery.republish import Republisher
from keylane.streams.output import key_hash


def finish(number):
    result = {"run_id": f"r{number}", "agent_name": "a", "status": "completed"}
    result["ended_at"] = f"2026-01-01T00:00:{number:02}Z"
    return Finish(lane="lane", seq=number, run_id=f"r{number}", result=Raw(json.dumps(result)))


def test_a_lanes_results_go_to_its_partition_in_the_order_of_their_ends(settings):
    finishes = {each.run_id: each for each in map(finish, range(20))}
    republisher = Republisher(settings, Mock(), {}, 0)
    republisher.restate(set(), set(finishes), finishes)

    found = [(key.decode(), partition) for _, _, key, partition, _ in republisher.results(6, 6)]
    assert found == [(run_id, key_hash(b"lane") % 6) for run_id in finishes]
