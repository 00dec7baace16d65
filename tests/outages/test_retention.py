"""Retention removes what has ended, and nothing that waits or needs a person."""

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from support.waiting import wait_until

from keylane.operations.runs import list_runs
from keylane.settings import Settings
from keylane.store.database import connect
from keylane.streams import clients
from keylane.streams.topics import topic_config

pytestmark = pytest.mark.outage

RETENTION = {"KEYLANE_RETENTION_DAYS": 6 / 86400}
PROJECT = {
    "agents/job.yaml": """
        {name: job, description: Works., type: workflow, workflow: jobs.job,
         max_concurrent_runs: 10, concurrency: {key: key}}
    """,
    "tools/jobs.py": """
        async def work(name: str):
            if name == "doubtful":
                raise OSError("it may have happened")
            return name.ljust(100_000)  # large enough to be an artifact
    """,
    "workflows/jobs.py": """
        from tools.jobs import work

        async def job(run, payload):
            made = await run.call(work, payload["name"])
            if payload["name"] == "waiting":
                await run.approval("Go on?", timeout=3600)
            return made.strip()
    """,
}


def kept(system, name):
    """The records that a new reader of the topic would get."""
    return list(clients.read_to_end(system.settings, system.settings.topic(name)))


def stored(system):
    """Which runs have an artifact, and which a journal."""
    with connect(system.settings) as db:
        journals = {run_id for (run_id,) in db.execute("select run_id from journal")}
    files = (system.folder / "artifacts").glob("*/v1/*")
    return {folder.name for folder in files}, journals


def statuses(system):
    with connect(system.settings) as db:
        return {run.run_id: run.status for run in list_runs(db)}


def close_segments_at_once(system, name):
    """The broker compacts closed segments only, and Keylane's stay open for half a minute."""
    entry = ConfigEntry("segment.ms", "1", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", system.settings.topic(name), incremental_configs=[entry])
    system.admin.incremental_alter_configs([resource])[resource].result()


def hold_up_a_count(system):
    """A slow count of the waiting runs puts off the next count, but must not put off retention."""
    held_up = """
        select from pg_stat_activity
        where wait_event = 'relation' and query ~ 'oldest' and query_start < now() - interval '4 s'
    """
    with connect(system.settings) as db, connect(system.settings) as watching, db.transaction():
        db.execute("set local idle_in_transaction_session_timeout = 0")
        db.execute("lock table paused_agents")
        wait_until(lambda: watching.execute(held_up).rowcount, "the count to be held up")


def test_only_what_has_ended_is_removed(system):
    system.env |= RETENTION | {"KEYLANE_PARTITIONS": "1"}
    system.write(PROJECT)
    node = system.start()
    hold_up_a_count(system)
    for name in ("lanes", "evidence", "verdicts"):
        close_segments_at_once(system, name)
    lines = [
        '{"key": 1, "name": "ended"}',
        '{"key": 2, "name": "doubtful"}',
        '{"key": 3, "name": "waiting"}',
        '{"key": 3, "name": "behind"}',
    ]
    system.write({"events.jsonl": "\n".join(lines)})
    sent = system.json("send", "job", "--file", "events.jsonl")
    _, doubtful, waiting, behind = (each["run_id"] for each in sent)
    system.produce("health", [b"not a receipt"])

    left = {doubtful: "failed", waiting: "waiting", behind: "queued"}
    wait_until(lambda: statuses(system) == left, "the ended run to be removed")
    assert stored(system) == ({waiting}, left.keys())
    for name in ("results", "health", "dispatch"):
        wait_until(lambda name=name: not kept(system, name), f"{name} to be emptied")
    verdicts = {doubtful: "uncertain_effect", waiting: "waiting", behind: "queued"}
    wait_until(lambda: {v["run_id"]: v["verdict"] for v in system.json("health")} == verdicts)

    def compacted(name):
        rows = [message for message in kept(system, name) if message.key() != b"\xffposition"]
        return len({message.key() for message in rows}) >= len(rows) - 1  # the last is still open

    for name in ("lanes", "evidence", "verdicts"):
        wait_until(lambda name=name: compacted(name), f"{name} to be compacted")
    assert node.stop() == 0
    assert kept(system, "events") == kept(system, "commands") == []
    assert [letter.value() for letter in kept(system, "dead-letters")] == [b"not a receipt"]

    # What is left is enough to carry on from.
    system.start()
    assert system.results() == []
    [effect], [approval] = system.json("effects", "list"), system.json("approvals", "list")
    system.json("approvals", "approve", approval["resume_token"])
    outputs = [(result["run_id"], result["output"]) for result in system.results(2)]
    assert outputs == [(waiting, "waiting"), (behind, "behind")]
    system.json("effects", "resolve", effect["operation_id"], "--not-happened")
    wait_until(lambda: stored(system) == (set(), set()), "the rest to be removed")


@pytest.mark.parametrize(
    ("days", "segment_minutes", "tombstone_minutes"),
    [(30, 60, 60), (10 / 1440, 5, 10), (1e-5, 0.5, 3)],
)
def test_segments_and_tombstones_follow_a_short_retention(days, segment_minutes, tombstone_minutes):
    config = topic_config(Settings(retention_days=days), "lanes")
    assert int(config["segment.ms"]) == segment_minutes * 60_000
    assert int(config["delete.retention.ms"]) == tombstone_minutes * 60_000
