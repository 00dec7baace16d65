"""PostgreSQL restored from a dump, or lost, while Kafka has gone on."""

import signal

import pytest
from recovery.bank import last_line, names
from support.as_dicts import show_run
from support.backups import delete_topics, drop_schema, dump, restore
from support.waiting import wait_until

from keylane.engine.restored import FORGOTTEN
from keylane.operations import control
from keylane.store.database import open_connection

RENAMED = '"name": "see", "renamed_from": "look"'


@pytest.mark.outage
def test_an_older_dump_makes_no_call_and_its_backlog_is_ended_from_the_results(bank, tmp_path):
    node = bank.start()
    bank.pause("pay")
    backlog = bank.order("pay", *names("a", 500))
    bank.runs("queued", 500)
    node.stop()
    bank.pause("pay", paused=False)
    backup = dump(bank, tmp_path / "dump")
    node = bank.start()
    later = bank.order("pay", *names("b", 20))
    bank.ended(520)
    node.stop()

    restore(bank, backup)
    assert "restored from a dump" in bank.refusal()
    assert "Leave out --not-restored" in bank.cli("recover", "--not-restored").stderr
    report = bank.recover("--dry-run")
    assert (report["database_open_runs"], report["restored"]) == (500, True)
    assert "restored from a dump" in bank.refusal("worker")

    report = bank.recover()
    assert (report["runs_open"], report["results_written"]) == (0, 0)
    bank.start()
    bank.order("pay", "last")
    results = bank.ended(521)
    assert sorted(bank.effects()) == [*backlog, *later, "last"]
    run = bank.act(show_run, results[0]["run_id"])
    assert (run["status"], run["output"]) == ("completed", results[0]["output"])
    assert len(bank.ended(521, bank.receipts)) == 521
    bank.judged({"unverified": 521})


def test_runs_that_had_not_ended_ask_before_each_write(bank, tmp_path):
    node = bank.start()
    bank.order("instalments", "loan")
    [loan] = bank.runs("waiting", 1)
    bank.order("pay", "failed", raises=True)
    bank.settle({"never": bank.doubts(1)["failed"]})
    [failed] = bank.runs("failed", 1)
    backup = dump(bank, tmp_path / "dump")

    bank.signal(loan["run_id"], "next")
    bank.order("pay", "forgotten", raises=True)
    forgotten = bank.doubts(1)["forgotten"]["operation_id"]
    bank.order("put", "in-flight", hangs=True)
    wait_until(lambda: len(bank.effects()) == 5, what="the calls")
    wait_until(lambda: str(bank.stored("health")).count("attempted") >= 5, what="the receipts")
    bank.ended(2)
    node.kill()
    restore(bank, backup)
    bank.let_go()

    assert bank.recover()["runs_open"] == 2
    bank.start()
    bank.signal(loan["run_id"], "next")
    doubts = bank.doubts(4)
    assert doubts["loan-2"]["error"] == doubts["in-flight"]["error"] == FORGOTTEN
    assert forgotten in doubts
    bank.settle(doubts)
    bank.signal(loan["run_id"], "last")
    bank.ended(4)
    assert sorted(bank.effects()) == ["failed", "forgotten", "in-flight", "loan-1", "loan-2"]
    bank.judged({"unverified": 2, "failed": 2})

    # A retry that was made after the backup is forgotten too.
    bank.act(control.retry, failed["run_id"], "test")
    assert bank.doubts(1)["failed"]["error"] == FORGOTTEN


@pytest.mark.outage
def test_a_dump_restored_under_a_running_worker_makes_no_call(bank, tmp_path):
    node = bank.start()
    node.freeze()
    other = bank.start("router", "scheduler", "api")
    backlog = bank.order("pay", *names("a", 50))
    bank.runs("queued", 50)
    other.stop()
    backup = dump(bank, tmp_path / "dump")
    node.thaw()
    bank.ended(50)
    restore(bank, backup, in_place=True)
    assert node.wait() == 1
    assert "restored from a dump" in last_line(node)
    assert sorted(bank.effects()) == backlog


@pytest.mark.outage
def test_a_lost_database_is_refused_and_open_runs_come_back_from_kafka(bank):
    node = bank.start()
    bank.order("pay", "done")
    bank.ended(1, bank.receipts)
    lane = bank.order("book", "hanging", key="k", hangs=True) + bank.order("book", "next", key="k")
    wait_until(lambda: "hanging" in bank.effects(), what="the call")
    bank.runs("queued", 1)
    wait_until(lambda: "beat" in str(bank.stored("replays")), what="a beat")
    drop_schema(bank)
    assert node.wait() == 1
    assert "has lost this environment's tables" in last_line(node)
    assert "no record of this environment" in bank.refusal()

    delete_topics(bank, "positions")
    assert bank.recover()["runs_open"] == 2
    bank.start()
    bank.order("pay", "done-later")
    bank.ended(4)
    assert sorted(bank.effects()) == ["done", "done-later", *lane]
    assert len(bank.ended(2, bank.receipts)) == 2


@pytest.mark.outage
def test_a_dump_from_before_a_rename_strands_no_run(bank, tmp_path):
    bank.start().stop()
    backup = dump(bank, tmp_path / "dump")
    agent, connector = bank.directory / "agents/look.yaml", bank.directory / "connectors/look.yaml"
    agent.write_text(agent.read_text().replace('"name": "look"', RENAMED))
    connector.write_text(connector.read_text().replace('["look"]', '["see"]'))
    bank.start("router").stop()
    bank.order("look", "waiting")
    restore(bank, backup)
    bank.recover()
    bank.start("api").stop()  # its housekeeping finds no worker
    assert bank.runs("quarantined") == []
    bank.start()
    assert bank.ended(1)[0]["agent_name"] == "see"


@pytest.mark.outage
def test_a_planned_move_asks_nobody(bank, tmp_path):
    node = bank.start()
    bank.pause("pay")
    backlog = bank.order("pay", *names("a", 5))
    bank.runs("queued", 5)
    refused = bank.cli("recover")
    assert "still running" in refused.stderr
    assert node.running
    node.stop()
    restore(bank, dump(bank, tmp_path / "dump"))
    assert not bank.recover("--not-restored")["restored"]
    bank.pause("pay", paused=False)
    bank.start()
    bank.ended(5)
    assert sorted(bank.effects()) == backlog


@pytest.mark.outage
def test_a_process_with_a_wrong_address_stops_only_itself(bank, services, tmp_path):
    node = bank.start()
    bank.order("pay", "one")
    bank.ended(1)
    wait_until(lambda: "beat" in str(bank.stored("replays")), what="a beat")
    with open_connection(bank.settings) as db:
        db.execute(f"create database {bank.environment}")
        try:
            wrong = services.database.replace("/postgres", f"/{bank.environment}")
            bank.refusal("worker", env={"KEYLANE_DATABASE_URL": wrong})
        finally:
            db.execute(f"drop database {bank.environment} with (force)")
    node.stop()
    bank.start()
    bank.order("pay", "two")
    bank.ended(2)


@pytest.mark.outage
def test_a_recovery_that_is_killed_is_begun_again(bank, tmp_path):
    bank.start().stop()
    backup = dump(bank, tmp_path / "dump")
    lane = bank.order("book", *names("a", 5), key="k")
    bank.order("latest", "first", "replaced", "held", key="k")
    restore(bank, backup)
    # It dies when PostgreSQL has its part, and Kafka has records of an open transaction.
    dies = """
        import os, signal
        from keylane.recovery import procedure

        def produce(producer, *arguments, send=procedure.produce, **options):
            send(producer, *arguments, **options)
            producer.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        procedure.produce = produce
    """
    assert bank.cli("recover", env=bank.with_hook(dies)).returncode == -signal.SIGKILL
    assert "has not been finished" in bank.refusal("router")

    report = bank.recover()
    assert (report["runs_added"], report["runs_open"], report["results_written"]) == (0, 7, 1)
    bank.start()
    bank.settle(bank.doubts(1))
    wait_until(lambda: "held" in bank.doubts(0), what="the held run's turn")
    bank.settle(bank.doubts(1))
    assert len(bank.ended(8)) == 8
    assert [name for name in bank.effects() if name in lane] == lane
    assert [name for name in bank.effects() if name not in lane] == ["first", "held"]


@pytest.mark.outage
def test_a_dead_letter_from_before_a_restore_is_replayed_in_doubt(bank):
    """Kafka may have forgotten that it was replayed."""
    connector = bank.directory / "connectors/pay.yaml"
    mended = connector.read_text()
    connector.write_text(mended.replace("input.to == 'pay'", "input.to > 0"))
    node = bank.start()
    bank.order("pay", "set-aside")
    bank.messages("dead-letters", 1)
    node.stop()
    connector.write_text(mended)
    bank.recover("--restored")
    bank.recover("--not-restored")
    bank.start()
    bank.json("dead-letters", "replay", "--all")
    assert bank.doubts(1)["set-aside"]["error"] == FORGOTTEN
    assert bank.effects() == []
