"""`keylane health` pages a long list, from PostgreSQL's copy if that has everything."""

import json
import shlex
import threading
from datetime import UTC, datetime, timedelta

from support.waiting import wait_until
from typer.testing import CliRunner

from keylane.cli.main import app
from keylane.health import published
from keylane.operations import current_verdicts
from keylane.operations.verdicts import count_verdicts
from keylane.store.database import connect
from keylane.store.migrate import migrate
from keylane.streams import topics
from keylane.transfer.verdicts import Projector

START = datetime(2026, 1, 15, tzinfo=UTC)


def publish(system, numbers, verdict):
    record = {"v": 1, "workflow_id": "w", "verdict": verdict, "reason": "", "action": ""}
    record["evidence"] = {"status": "running", "status_at": None}
    records = [
        record | {"run_id": f"r{n:03}", "at": (START + timedelta(seconds=n // 3)).isoformat()}
        for n in numbers
    ]
    system.produce("verdicts", records, key=lambda each: f"w/{each['run_id']}")


def test_a_table_is_one_page_and_json_is_everything(system, monkeypatch):
    def health(*arguments):
        done = CliRunner().invoke(app, ["health", *arguments], env=system.env)
        assert done.exit_code == 0, done.exception
        return done

    def check_pages():
        first = health()
        assert first.stderr.startswith("keylane: The list has 130.")
        second = health(*shlex.split(first.stderr)[-2:])
        rows = second.stdout.splitlines()[1:] + first.stdout.splitlines()[1:]
        assert ([row.split()[1] for row in rows], second.stderr) == (ids, "")
        assert "The list has 2." in health("--verdict=stuck", "--limit=1").stderr
        assert json.loads(health("r007", "--json").stdout)["verdict"] == "stuck"

    topics.ensure_topics(system.settings)
    migrate(system.settings)
    ids = [f"r{n:03}" for n in range(130)]
    publish(system, range(130), "working")
    publish(system, [7, 8], "stuck")
    monkeypatch.setattr(current_verdicts, "QUICKLY_READ", 10)
    check_pages()  # the copy is behind
    assert (
        sorted(json.loads(line)["run_id"] for line in health("--json").stdout.splitlines()) == ids
    )

    stop = threading.Event()
    copier = threading.Thread(target=Projector(system.settings).run, args=[stop])
    copier.start()
    try:
        with connect(system.settings) as db:
            wait_until(lambda: count_verdicts(db)["stuck"] == 2)
        monkeypatch.delattr(published.VerdictReader, "current")
        check_pages()
        publish(system, [9], "stuck")
        assert json.loads(health("r009", "--json").stdout)["verdict"] == "stuck"
    finally:
        stop.set()
        copier.join()
