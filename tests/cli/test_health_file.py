"""`keylane health --receipts`, with no service and no settings."""

import json
import subprocess

import pytest
from support.nodes import KEYLANE, environ
from support.receipts import CASES, case_verdicts, receipt, validate

FILE = ("--receipts", str(CASES / "receipts.jsonl"))
NOON = ("--now", "2026-01-15T12:00:00Z")


def health(*arguments, input=""):
    command = [*KEYLANE, "health", *arguments]
    return subprocess.run(command, env=environ({}), input=input, capture_output=True, text=True)


def verdicts(done):
    return {each["run_id"]: each["verdict"] for each in map(json.loads, done.stdout.splitlines())}


def test_the_example_runs_saved_on_windows(tmp_path):
    path = tmp_path / "reçus.jsonl"
    text = (CASES / "receipts.jsonl").read_text().replace("\n", "\r\n\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    done = health("--receipts", str(path), "--now", "2026-01-15T13:00:00+01:00", "--json")
    assert (done.returncode, verdicts(done)) == (0, case_verdicts())
    for line in done.stdout.splitlines():
        validate("verdicts", json.loads(line))


def test_filters():
    done = health(*FILE, *NOON, "--verdict", "waiting", "--json")
    assert set(verdicts(done)) == {"waiting", "one-of-two-waits-closed"}
    assert "wait w1 has no owner" in health("wait-without-owner", *FILE, *NOON).stdout


def test_bad_lines_are_named_and_the_others_judged():
    good = receipt("status", run_id="\x1b[2J[bold]é", status="running")
    lines = ["{oops", json.dumps(good), json.dumps(receipt("heartbeat", "2026-01-15T12:00:00"))]
    done = health("--receipts", "-", *NOON, input="\n".join(lines))
    assert done.returncode == 1
    assert "line 1: not JSON" in done.stderr
    assert "line 3: not a receipt: Expected `datetime` with a timezone" in done.stderr
    assert "[bold]é  working" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((*FILE, "--now", "2026-01-15T12:00:00"), 2, "with a zone"),
        ((*FILE, "--verdict", "stuk"), 2, "must be one of"),
        (("nobody", *FILE), 1, "No verdict for run nobody"),
        (("--receipts", "missing.jsonl"), 2, "cannot read missing.jsonl"),
        (NOON, 2, "needs --receipts"),
    ],
)
def test_wrong_usage(arguments, status, message):
    done = health(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
