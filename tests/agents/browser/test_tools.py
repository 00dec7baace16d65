"""The tools and the proxy, in real Chromium."""

import asyncio
import re
import socket

import psutil
import pytest
import uvloop

from keylane.agents.browser import chromium, proxy, window
from keylane.agents.browser.tools import BrowserTools
from keylane.errors import PermanentError, TransientError
from keylane.project.model import BUILTIN_TOOLS, Agent
from keylane.project.spec import AgentSpec


class Browsing:
    """A run's tools, called as `browsing.open(url=...)`."""

    def __init__(self, runner, allow_hosts, state):
        spec = AgentSpec(name="a", description="d", browser={"allow_hosts": allow_hosts})
        self.runner, self.state, self.kept = runner, state, []
        self.tools = BrowserTools(Agent(spec), "run", self)

    async def browser_state(self):
        return self.state

    async def keep_browser_state(self, state):
        self.kept.append(state)

    def __getattr__(self, name):
        function = self.tools.get(f"web_browser_{name}").function
        return lambda *arguments: self.runner.run(function(*arguments))

    def reference(self, element):
        return re.search(rf"{element}.*?\[ref=(\w+)", self.observe()["outline"])[1]

    def wait_for_text(self, text):
        async def shown():
            async with asyncio.timeout(60):
                while text not in (page := await self.tools.web_browser_read())["text"]:
                    await asyncio.sleep(0.05)
            return page

        return self.runner.run(shown())


@pytest.fixture(scope="module")
def runner():
    async def stop():
        await chromium.shared_chromium().stop()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner
        runner.run(stop())


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Chromium asks for no host of its own accord. If it did, none would be looked up."""
    others, real = [], proxy.resolve

    async def resolve(host):
        if host in ("localhost", "127.0.0.1"):
            return await real(host)
        others.append(host)
        raise socket.gaierror

    monkeypatch.setattr(proxy, "resolve", resolve)
    yield
    assert others == []


@pytest.fixture
def browse(runner):
    made = []

    def browse(allow_hosts=("localhost",), state=None):
        made.append(Browsing(runner, allow_hosts, state))
        return made[-1]

    yield browse
    for each in made:
        each.close()


def test_only_an_action_is_an_effect(browse):
    tools = [browse().tools.get(name) for name in BUILTIN_TOOLS]
    assert [tool.name for tool in tools] == [tool.short_name for tool in tools] == [*BUILTIN_TOOLS]
    [act] = [tool for tool in tools if not tool.declaration.read_only]
    assert (act.name, act.declaration.safety) == ("web_browser_act", "undeclared")
    assert list(act.parameters.schema["properties"]) == ["action", "target", "value"]


def test_actions_are_done_or_refused_before_anything_happens(browse, site):
    site.pages["/"] = """<title>Form</title>
        <input aria-label=Count type=number><input aria-label=Gift type=checkbox>
        <select aria-label=Size><option value=s>Small<option value=l>Large</select>
        <button onclick="confirm('Sure?') && (out.innerText = [...document.querySelectorAll(
            'input, select')].map(e => e.checked || e.value))">Order</button>
        <a href=/long target=_blank>More</a><p id=out></p>
        <iframe srcdoc="<input aria-label=Stubborn type=checkbox onclick='return false'>">"""
    site.pages["/long"] = f"<title>Long</title>{'x' * window.CHUNK}end"
    browser = browse()
    with pytest.raises(PermanentError, match="No page is open"):
        browser.act("click", "e1")
    assert browser.open(site.url) == {"status": 200, "url": f"{site.url}/", "title": "Form"}
    count, gift, size, order, more = map(
        browser.reference, ["Count", "Gift", "Size", "Order", "More"]
    )
    for refused in [
        ("click", "e999"),
        ("click", "button"),
        ("fill", order, "text"),
        ("fill", count, "many"),
        ("select", size, "Huge"),
        ("check", order),
        ("press", count, "Control+V"),
    ]:
        with pytest.raises(PermanentError, match="Nothing was done"):
            browser.act(*refused)
    with pytest.raises(RuntimeError, match="begun, but not confirmed"):
        browser.act("check", browser.reference("Stubborn"))
    browser.act("fill", count, "3")
    browser.act("check", gift)
    browser.act("select", size, "Large")
    assert browser.act("press", order, "Enter")["accepted_dialogs"] == ["Sure?"]
    assert "3,true,l" in browser.read()["text"]
    assert browser.screenshot().read_bytes().startswith(b"\x89PNG")
    browser.act("click", more)
    offset = browser.wait_for_text("xxx")["next_offset"]
    assert browser.read(offset) == {"url": f"{site.url}/long", "title": "Long", "text": "end"}


def test_nothing_reaches_a_private_host(browse, site, serve):
    with serve() as private, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.setblocking(False)
        host = f"127.0.0.1:{private.port}"
        site.redirects["/away"] = f"http://{host}/redirect"
        tried = f"fetch('http://{host}/worker', {{mode: 'no-cors'}}).catch(() => 0)"
        site.pages["/worker.js"] = f"{tried}.then(() => postMessage(0))"
        site.pages["/service.js"] = f"oninstall = event => event.waitUntil({tried})"
        site.pages["/"] = f"""<img src=http://{host}/image><script src=/away></script>
            <iframe src=http://{host}/frame></iframe><script>
            const call = new RTCPeerConnection({{iceServers: [
                {{urls: 'stun:127.0.0.1:{datagrams.getsockname()[1]}'}}]}});
            call.createDataChannel('');
            call.setLocalDescription();
            Promise.all([
                new Promise(end => onload = end),
                new Promise(end => new WebSocket('ws://{host}/socket').onclose = end),
                new Promise(end => new Worker('/worker.js').onmessage = end),
                navigator.serviceWorker.register('/service.js').then(
                    () => navigator.serviceWorker.ready),
                new Promise(end => call.onicecandidate = end),
            ]).then(() => document.body.append('all tried'))</script>"""

        guarded = browse()
        for url in (f"http://{host}/", f"http://2130706433:{private.port}/", f"{site.url}/away"):
            with pytest.raises(PermanentError, match=r"127\.0\.0\.1 is not a public address"):
                guarded.open(url)
        guarded.open(site.url)
        guarded.wait_for_text("all tried")
        with pytest.raises(PermanentError, match="localhost is not a public address"):
            browse(allow_hosts=()).open(private.url)
        assert private.connections == 0
        with pytest.raises(BlockingIOError):
            datagrams.recv(1)

        allowed = browse(allow_hosts=("localhost", "127.0.0.1"))
        allowed.open(site.url)
        allowed.wait_for_text("all tried")
        assert {"/image", "/redirect", "/frame", "/socket", "/worker"} <= set(private.requests)


def test_only_web_addresses_open(browse, tmp_path):
    for url in (tmp_path.as_uri(), f"view-source:{tmp_path.as_uri()}", "data:,x", "shop"):
        with pytest.raises(PermanentError, match="Only a full http"):
            browse().open(url)


def test_a_name_that_changes_its_address_gains_nothing(browse, site, serve, monkeypatch):
    answers = {"shop.test": ["127.0.0.2"]}

    async def resolve(host):
        return answers.pop(host, ["127.0.0.1"])

    monkeypatch.setattr(proxy, "resolve", resolve)
    monkeypatch.setattr(proxy, "is_public", lambda address: address == "127.0.0.2")
    with serve("127.0.0.2", site.port) as public:
        url, browser = f"http://shop.test:{site.port}/", browse(allow_hosts=())
        answers["both.test"] = ["127.0.0.2", "127.0.0.1"]
        assert browser.open(url)["status"] == 200
        for refused in (url, url.replace("shop", "both")):
            with pytest.raises(PermanentError, match="not a public address"):
                browser.open(refused)
    assert (public.requests, site.connections) == (["/"], 0)


def chromium_process():
    [driver] = [each for each in psutil.Process().children() if "run-driver" in each.cmdline()]
    [process] = driver.children()
    return process


def test_a_login_outlasts_a_crash_of_chromium_and_is_never_shown(browse, site):
    browser = browse()
    browser.open(f"{site.url}/login")
    browser.act("fill", browser.reference("textbox"), "ana")
    assert browser.act("click", browser.reference("button"))["title"] == "Welcome"
    [token] = site.users
    assert token in browser.kept[-1]

    chromium_process().kill()
    with pytest.raises(PermanentError):
        browser.read()
    browser.open(f"{site.url}/account")
    assert browser.read()["text"].split("\n\n") == ["user: ana", "basket: full", "token: [cookie]"]

    with pytest.raises(PermanentError, match="cannot be loaded") as refusal:
        browse(state=browser.kept[-1].replace('"Lax"', '"Wrong"')).open(site.url)
    assert token not in str(refusal.value)


def test_a_frozen_chromium_holds_no_call_for_ever(browse, site, monkeypatch):
    browse().open(site.url)
    monkeypatch.setattr(window, "CONTEXT_SECONDS", 0.5)
    (frozen := chromium_process()).suspend()
    try:
        with pytest.raises(TransientError, match="does not answer"):
            browse().open(site.url)
    finally:
        frozen.resume()


def test_chromium_ends_when_no_run_needs_it(browse, site, runner, monkeypatch):
    monkeypatch.setattr(chromium, "IDLE_SECONDS", 0)
    browser = browse()
    browser.open(site.url)
    process = chromium_process()
    browser.close()
    runner.run(asyncio.to_thread(process.wait, 60))
    assert not process.is_running()
