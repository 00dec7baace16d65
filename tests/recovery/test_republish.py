"""The results and receipts that a recovery writes."""

import json
from unittest.mock import Mock

import pytest
from msgspec import Raw

from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.messages.commands import Event, Finish
from keylane.messages.dispatch import Admit
from keylane.messages.receipts import Wait
from keylane.recovery.republish import Republisher
from keylane.recovery.topic_reader import RunReceipts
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


@pytest.mark.parametrize(
    ("entries", "states"),
    [
        ([], ["closed"]),  # it will ask again, under another token
        ([e.Ended(5, "completed")], []),  # the approval is lost, and its verdict must say so
        ([e.Opened(1, 0, "t", "approval", "ana", 99, outlives=True)], ["open"]),
    ],
)
def test_a_forgotten_approval_is_closed_if_its_run_goes_on(settings, entries, states):
    event = Event(run_id="r", agent="a", lane="lane", at=0)
    rows = [Admit(event=event, payload=Raw(b"{}"), seq=0, state="ready", at=0)]
    rows.append(e.Checkpoint(2, 1, 1, 0, True, entries))
    reported, runs = RunReceipts(), Mock()
    terms = {"wait_id": "t", "state": "open", "outlives": True}
    reported.add(Wait(v=1, workflow_id="a", run_id="r", at=to_datetime(1), **terms))
    runs.decisions.return_value, runs.journals.return_value = {}, [("r", rows)]
    Republisher(settings, runs, {"r": reported}, 9).restate({"r"}, set(), {})

    [change] = runs.apply.call_args.args[0]
    receipts = [json.loads(value) for _, _, value in change.outgoing]
    waits = [(each["state"], each["outlives"]) for each in receipts if each["kind"] == "wait"]
    assert waits == [(state, True) for state in states]
