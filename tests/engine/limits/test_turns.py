"""The limits of tools and providers, as those see them, over two workers."""

import threading

import pytest
from support.chats import PLAIN_TEXT, Chats
from support.provider import fails, says
from support.waiting import wait_until

TOOLS = """
    from keylane import tool
    from tools.script import _sync

    @tool(idempotent=True, rate_limit="4/second")
    def brisk(payload, context):
        return _sync(payload, context)

    @tool(rate_limit="1/hour")
    def hourly(payload, context):
        return _sync(payload, context)

    @tool(read_only=True)
    def free():
        pass

    @tool(rate_limit="1/day")
    def daily(payload, context):
        return _sync(payload, context)
"""


FAN_OUT = """
    import asyncio
    from tools.limited import brisk, free, hourly

    async def flow(run, payload):
        await asyncio.gather(*(run.call(brisk, payload | {"n": n}) for n in range(4)))

    async def backlog(run, payload):
        calls = [run.call(hourly, payload)]
        if "part_way" in payload:
            calls.append(run.call(free))
        await asyncio.gather(*calls)
"""


# As if an hour had passed since each call that has arrived.
FREE_THE_PLACE = """
    select settle_place(name, n, false) from limit_places
    where name = 'tool limited.hourly' and at < now_us()
"""


def most_in_a_window(times, seconds):
    return max(sum(at <= other < at + seconds for other in times) for at in times)


@pytest.fixture(scope="module")
def chats(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("limits")) as chats:
        for name in ("LIMITED", "PAUSING"):
            chats.env[f"KEYLANE_PROVIDER_{name}_BASE_URL"] = chats.provider.url
        chats.env["KEYLANE_PROVIDER_LIMITED_RATE_LIMIT"] = "6/second"
        chats.write({"tools/limited.py": TOOLS})
        chats.agent("brisk", "", tool_name="limited.brisk")
        chats.agent("isolated", "", tool_name="limited.brisk", isolation="process")
        chats.agent("daily", "", tool_name="limited.daily", max_concurrent_runs=1)
        restarts = {"key": "key", "on_conflict": "coalesce", "restart": True}
        chats.agent("restarts", "", tool_name="limited.daily", concurrency=restarts)
        flow = "name: fan\ndescription: Calls at once.\ntype: workflow\nworkflow: fan.flow\n"
        chats.write({"agents/fan.yaml": flow, "workflows/fan.py": FAN_OUT})
        backlog = flow.replace("fan\n", "backlog\n").replace("fan.flow", "fan.backlog")
        chats.write({"agents/backlog.yaml": backlog})
        chats.agent("hourly", "", tool_name="limited.hourly")
        once = {"retry_options": {"attempts": 1}}
        for name in ("limited", "pausing"):
            chats.llm(name, model=f"{name}/{name}", **once)
            chats.write({f"middleware/{name}.py": PLAIN_TEXT})
        chats.llm("other", model="pausing/other", **once)
        chats.start()
        chats.start("worker")
        yield chats


def completed(sent):
    return {each.result()["status"] for each in sent} == {"completed"}


def test_a_tool_sees_no_window_over_its_count_from_any_agent_or_retry(chats):
    sent = [chats.send(agent) for agent in ("brisk", "isolated") * 2 + ("brisk", "fan")]
    sent += [chats.send("brisk", "transient", "ok") for _ in range(2)]
    assert completed(sent)
    calls = [entry["at"] for each in sent for entry in each.log()]
    assert len(calls) == 13
    assert most_in_a_window(calls, 1) <= 4


class Counting:
    """A provider that allows so many requests a second, and answers the others with a 429."""

    def __init__(self, most):
        self.most, self.allowed, self.refused, self._lock = most, [], 0, threading.Lock()

    def __call__(self, request):
        with self._lock:
            if sum(at > request.at - 1 for at in self.allowed) < self.most:
                self.allowed.append(request.at)
                return says("yes")
            self.refused += 1
            return fails(429, retry_after=1)


def test_a_provider_with_a_limit_never_has_to_refuse(chats):
    chats.script("limited", provider := Counting(6))
    assert completed([chats.ask("limited") for _ in range(15)])
    assert (len(provider.allowed), provider.refused) == (15, 0)


def test_a_refusal_holds_back_other_agents_and_uses_no_attempt(chats):
    other = chats.script("other", lambda _: says("yes"))
    model = chats.script("pausing", [fails(429, retry_after=2), says("yes")])
    refused = chats.ask("pausing")
    [wait] = wait_until(lambda: refused.show()["waits"])
    assert wait["detail"] == {"limit": "the provider pausing, which has asked for a pause"}
    assert completed([refused, *(chats.ask("other") for _ in range(4))])
    assert min(request.at for request in other.requests) >= model.requests[0].at + 2
    assert any(node.metrics().has("keylane_provider_pauses_total") for node in chats.nodes)


def test_no_run_fails_against_a_provider_that_only_says_when_to_come_back(chats):
    chats.script("pausing", provider := Counting(4))
    assert completed([chats.ask("pausing") for _ in range(10)])
    assert len(provider.allowed) == 10


def test_a_bad_rate_is_refused_by_check(chats):
    done = chats.cli("check", env={"KEYLANE_PROVIDER_LIMITED_RATE_LIMIT": "6 a second"})
    assert done.returncode
    assert "KEYLANE_PROVIDER_LIMITED_RATE_LIMIT: '6 a second' is not a rate" in done.stderr


def test_a_limit_on_a_provider_that_no_agent_uses_gets_a_warning(chats):
    typo = {"KEYLANE_PROVIDER_LIMTED_RATE_LIMIT": "6/second"}
    done = chats.cli("check", env=typo)
    assert done.returncode == 0
    assert [line for line in done.stdout.splitlines() if "_RATE_LIMIT" in line] == [
        "warning: KEYLANE_PROVIDER_LIMTED_RATE_LIMIT limits nothing, since no agent uses that "
        "provider; those in use are limited, pausing"
    ]


def test_a_pause_holds_the_runs_in_line_that_have_made_no_call(chats):
    def joins(agent, **payload):
        (sent := chats.send(agent, **payload)).reaches("waiting")
        return sent

    def gets_the_next_place(sent):
        wait_until(lambda: chats.db.execute(FREE_THE_PLACE) and sent.log())

    assert completed([chats.send("hourly")])
    first, second = joins("backlog"), joins("backlog")
    part_way, other = joins("backlog", part_way=True), joins("hourly")
    assert chats.cli("agents", "pause", "backlog").returncode == 0
    assert first.show()["waits_for"] == ["pause", "call_limit"]
    assert part_way.show()["waits_for"] == ["call_limit"]
    for sent in (part_way, other):
        gets_the_next_place(sent)
    assert (first.log(), second.log()) == ([], [])
    first.judged("waiting")
    assert chats.cli("agents", "resume", "backlog").returncode == 0
    gets_the_next_place(second)
    assert completed([first, second, part_way, other])
    assert first.log()[0]["at"] < second.log()[0]["at"]


def test_a_wait_holds_no_slot_survives_kills_and_ends_with_a_deploy(chats):
    assert completed([chats.send("daily")])
    waiting = []
    for _ in range(3):  # each needs the only slot to get this far
        waiting.append(chats.send("daily"))
        [wait] = waiting[-1].reaches("waiting")["waits"]
    assert wait["kind"] == "rate_limit"
    assert wait["detail"] == {"limit": "the rate limit of the tool limited.daily (1/day)"}
    waiting[0].judged("waiting")
    first, cancelled, last = waiting
    assert chats.cli("runs", "cancel", cancelled.run_id).returncode == 0
    assert cancelled.result()["status"] == "cancelled"
    stale = chats.send("restarts", key="k")
    stale.reaches("waiting")
    chats.send("restarts", key="k").reaches("waiting")
    assert stale.result()["status"] == "cancelled"
    assert wait["detail"]["limit"] in chats.cli("runs", "show", last.run_id).stdout
    before = last.show()["history"]

    for node in chats.nodes:
        node.kill()
    chats.write({"tools/limited.py": TOOLS.replace("1/day", "2/day")})
    chats.db.execute("update workers set expires_at = 0")
    chats.start(env={"KEYLANE_LEASE_SECONDS": "2"})
    assert completed([first])
    assert (last.show()["history"], last.log(), cancelled.log()) == (before, [], [])
