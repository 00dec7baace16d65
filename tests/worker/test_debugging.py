"""Tracebacks and log lines of users' code, in each place where they are shown, and in no other."""

import json

import pytest
from support.flows import approve, flow
from support.waiting import wait_until
from support.world import World

from keylane.journal.logs import FULL, MAX_LINES
from keylane.testing import Sandbox

KEY, CARD = "sk-4f9a1c77e02b", "4111-1111"
BUGS = """
    import logging, os

    log = logging.getLogger("shop")

    def label(order):
        return order["address"]

    def ship(payload):
        log.debug("too fine")
        log.info("shipping with %s", os.environ["SHOP_API_KEY"])
        try:
            return label(payload)
        except KeyError as error:
            raise ValueError(f"{payload['card']} {os.environ['SHOP_API_KEY']}") from error

    def chatter(payload):
        for number in range(payload["lines"]):
            log.info("line %d", number)
"""
FLOW = """
    import logging
    from tools.bugs import ship

    async def flow(run, payload):
        logging.info("begun")
        try:
            await run.approval("Go?")
            logging.warning("approved")
            await run.sleep(0.05)
            await run.call(ship, payload)
        finally:
            logging.info("over")
"""
LINES = [(None, "begun"), (None, "approved"), (2, "shipping with [SHOP_API_KEY]"), (None, "over")]


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("bugs"), {"SHOP_API_KEY": KEY}) as world:
        check = "def there(output):\n    return output['file']"
        world.write(flow("order", FLOW) | {"tools/bugs.py": BUGS, "checks/c.py": check})
        world.agent("chatter", "", tool_name="bugs.chatter")
        world.agent("checked", "", tool_name="bugs.chatter", health={"deliverable": "c.there"})
        world.start()
        yield world


@pytest.fixture(scope="module")
def failed(world):
    sent = approve(world, world.send("order", card=CARD))
    sent.judged("uncertain_effect")
    sent.result()
    return sent


def logged(world, sent):
    lines = map(json.loads, world.nodes[0].log.splitlines())
    return [line for line in lines if line.get("run_id") == sent.run_id]


def test_a_traceback_begins_at_the_users_frame_and_has_its_cause(world, failed):
    tool, workflow = failed.show()["tracebacks"]
    assert (tool["step"], tool["source"], workflow["source"]) == (2, "bugs.ship", "the workflow")
    assert 'bugs.py", line 14, in ship' in tool["text"].splitlines()[1]
    assert f"ValueError: {CARD} [SHOP_API_KEY]" in tool["text"]
    assert "await run.call(ship, payload)" in workflow["text"]
    assert "keylane/" not in (tool["text"] + workflow["text"]).replace(str(world.folder), "")


def test_it_is_in_the_command_the_page_and_the_log_but_on_no_topic(world, failed):
    page = world.nodes[0].get(f"/runs/{failed.run_id}", world.token)[1]
    log = "".join(line.get("exception", "") for line in logged(world, failed))
    for place in (world.cli("runs", "show", failed.run_id).stdout, page, log):
        assert "in label" in place and "KeyError: " in place and KEY not in place
    assert "KeyError: 'address'" in log and CARD not in log
    for topic in ("results", "health", "verdicts"):
        assert "in label" not in str(world.read(topic, 1))


def test_each_line_is_logged_once_with_its_run_and_step(world, failed):
    kept = world.json("runs", "logs", failed.run_id)
    assert [(line["step"], line["text"]) for line in kept] == LINES
    ours = [line for line in logged(world, failed) if "logger" in line]
    assert [(line["step"], line["event"]) for line in ours] == LINES
    assert {line["agent"] for line in ours} == {"order"}
    assert "[2 bugs.ship] shipping with" in world.cli("runs", "logs", failed.run_id).stdout
    for path in (f"/runs/{failed.run_id}", f"/api/v1/runs/{failed.run_id}/logs"):
        assert "shipping with [SHOP_API_KEY]" in world.nodes[0].get(path, world.token)[1]


def test_a_runs_log_is_bounded(world):
    sent = world.send("chatter", lines=MAX_LINES + 50)
    sent.result()
    kept = [line["text"] for line in world.json("runs", "logs", sent.run_id)]
    assert kept == [*(f"line {number}" for number in range(MAX_LINES)), FULL]
    wait_until(lambda: len(logged(world, sent)) == MAX_LINES + 50)


def test_a_checks_traceback_is_kept(world):
    sent = world.send("checked", lines=0)
    sent.judged("false_success")
    [raised] = sent.show()["tracebacks"]
    assert raised["source"] == "the check c.there" and "output['file']" in raised["text"]


def test_the_sandbox_has_both(world, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    run = Sandbox(world.directory).run("order", {"card": CARD}, approvals=True)
    assert "KeyError: 'address'" in run.traceback and KEY not in run.traceback
    assert [(line["step"], line["text"]) for line in run.logs] == LINES
