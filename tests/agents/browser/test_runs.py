"""LLM agents that browse, on real workers."""

import json
import re

import psutil
import psycopg
import pytest
from support.nodes import name_of
from support.provider import Provider, calls, says
from support.waiting import wait_until

from keylane.agents.browser.tools import NO_PAGE
from keylane.operations import waits
from keylane.operations.events import Sender
from keylane.store.database import connect

AGENT = """
    name: {name}
    description: Browses.
    model: scripted/{name}
    tools: [web_browser_*]
    browser: {{allow_hosts: [localhost]}}
    session: {{key: input.user, history: false, browser: {keeps}}}
    {more}
"""
GATE = """approval: {tools: [web_browser_act: "param.action == 'click'"]}"""


def act(action, element, value=None):
    def reply(request):
        outline = next(text for text in reversed(request.texts) if text and "[ref=" in text)
        target = re.search(rf"{element}.*?\[ref=(\w+)", outline)[1]
        return calls(("web_browser_act", {"action": action, "target": target, "value": value}))

    return reply


def fill_in_and_click(site):
    look = calls(("web_browser_open", {"url": f"{site.url}/login"}), ("web_browser_observe", {}))
    return [look, act("fill", "textbox", "ana"), act("click", "button")]


def report_account(site):
    read = calls(("web_browser_open", {"url": f"{site.url}/account"}), ("web_browser_read", {}))
    return [read, lambda request: says(json.loads(request.texts[-1])["text"])]


def chromium_of(node):
    return [p for p in psutil.Process(node.pid).children(recursive=True) if "chrom" in name_of(p)]


@pytest.mark.outage
def test_a_login_stays_with_its_session_through_an_approval_and_a_crash(system, site):
    system.write(
        {
            "agents/keeps.yaml": AGENT.format(name="keeps", keeps="true", more=GATE),
            "agents/forgets.yaml": AGENT.format(name="forgets", keeps="false", more=""),
        }
    )
    with Provider() as provider:
        system.env |= provider.env
        lacking = system.start("worker", env={"KEYLANE_CHROMIUM": "no-such-program"}, wait=False)
        first, orphans = system.start(), []

        def crash(_):
            orphans.extend(chromium_of(first))
            first.kill()
            return says("never heard")

        login, report = fill_in_and_click(site), report_account(site)
        screenshot = calls(("web_browser_screenshot", {}))
        keeps = provider.script(
            "keeps",
            [*login, *login, crash, screenshot, report[0], screenshot, says("in"), *report * 2],
        )
        provider.script("forgets", [*login, *report * 2])
        sender = Sender(system.settings)
        run_ids = [send(sender, "keeps", "a")]
        with connect(system.settings) as db:
            [approval] = wait_until(lambda: waits.list_approvals(db), "the approval", 120)
            assert "POST /login" not in site.requests
            wait_until(lambda: not proxies_of(first), "the suspended run's context to close")
            waits.decide_approval(db, approval.resume_token, True, "ana")
        wait_until(lambda: not first.running, "the crash", 120)
        system.start()
        for agent, user in [("keeps", "a"), ("keeps", "b"), ("forgets", "a"), ("forgets", "a")]:
            system.results(len(run_ids), timeout=120)
            run_ids.append(send(sender, agent, user))
        outputs = {each["run_id"]: each["output"] for each in system.results(5, timeout=120)}

    signed_in, anonymous = "user: ana\n\nbasket: full", "user: nobody\n\nbasket: empty"
    seen = [outputs[run_id].partition("\n\ntoken")[0] for run_id in run_ids]
    assert seen == ["in", signed_in, anonymous, signed_in, anonymous]
    assert site.requests.count("POST /login") == 2  # once for each agent
    told = [request.texts[-1] for request in keeps.requests]
    assert NO_PAGE in told[3] and "approval stands" in told[3]
    assert NO_PAGE in told[8]
    assert json.loads(told[10])["name"] == "screenshot.png"

    with psycopg.connect(system.services.database) as db:
        [[journal]] = db.execute(
            f"select string_agg(body, '') from keylane_{system.environment}.journal"
        )
    assert "[cookie]" in journal
    published = json.dumps([system.results(), system.read("health"), system.read("verdicts")])
    everything = journal + published + "".join(node.log for node in system.nodes)
    assert not any(secret in everything for secret in (*site.users, "three-ripe-pears"))

    assert orphans
    wait_until(lambda: not any(map(alive, orphans)), "Chromium to end with its worker")
    assert lacking.wait() == 2
    [line] = lacking.log.splitlines()
    assert "uses the browser tools, but KEYLANE_CHROMIUM names no-such-program" in line
    wait_until(lambda: not proxies_of(system.nodes[-1]), "every context to close")


def send(sender, agent, user):
    return sender.send(agent, json.dumps({"user": user}).encode())


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def proxies_of(node):
    """An open context has a proxy that listens."""
    connections = psutil.Process(node.pid).net_connections()
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    return ports - {int(node.url.rpartition(":")[2])}
