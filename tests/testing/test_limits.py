"""Rate limits in the sandbox, where an hour's wait takes no time."""

from datetime import datetime, timedelta

import pytest
from support.provider import Provider, fails, says

from keylane.errors import UsageError
from keylane.project.problems import InvalidProject

TOOL = """
    import functools

    @tool(idempotent=True, rate_limit="2/hour", timeout=5)
    def ping(number):
        seen.append(number)

    ping_seven = functools.partial(ping, 7)

    @functools.wraps(ping)
    def wrapped(number):
        return ping(number)
"""
IN_TURN = f"""{TOOL}
    async def flow(run, payload):
        for number in range(payload["calls"]):
            await run.call(ping, number)
"""
GENERATES = """
    async def flow(run, payload):
        return await run.generate("Hello")
"""
ONE_ATTEMPT = "timeout: 60\nretry_options: {attempts: 1}\n"


def hours(run):
    return round(run.elapsed / 3600, 1)


def test_waiting_uses_no_timeout_and_a_replay_takes_no_place(sandbox, seen):
    box = sandbox(IN_TURN, ONE_ATTEMPT)
    run = box.run("flow", {"calls": 5})
    assert (run.status, hours(run), seen()) == ("completed", 2, [0, 1, 2, 3, 4])
    assert [hours(box.run("flow", {"calls": 1})) for _ in range(2)] == [0, 1]
    statuses = [each for each in run.receipts if each["kind"] == "status" and "deadline" in each]
    first, *_, last = (datetime.fromisoformat(each["deadline"]) for each in statuses)
    assert round((last - first) / timedelta(hours=1), 1) == 2  # health has the later deadline


def test_parallel_calls_go_in_order_and_ask_little(sandbox, seen, monkeypatch):
    code = f"""{TOOL.replace("2/hour", "1/second")}
    async def flow(run, payload):
        await asyncio.gather(*(run.call(ping, number) for number in range(20)))
    """
    box, asked = sandbox(code), []
    ask = box.memory.limits.ask
    monkeypatch.setattr(box.memory.limits, "ask", lambda *it: asked.append(it) or ask(*it))
    run = box.run("flow")
    assert (seen(), len(run.show()["waits"])) == ([*range(20)], 19)
    assert run.elapsed >= 19
    assert len(asked) < 5 * 20


def test_a_step_in_line_says_at_once_that_its_run_has_made_another_call(sandbox, monkeypatch):
    code = f"""{TOOL}
    @tool(read_only=True)
    def free() -> None: ...

    async def flow(run, payload):
        await asyncio.gather(run.call(ping, 1), run.call(free))
    """
    box, answers = sandbox(code), []
    for _ in range(2):
        box.run("flow")
    ask = box.memory.limits.ask

    async def noting(limit, step, run_id, since, pausable):
        answer = await ask(limit, step, run_id, since, pausable)
        answers.append((pausable, type(answer).__name__))
        return answer

    monkeypatch.setattr(box.memory.limits, "ask", noting)
    box.run("flow")
    assert answers == [(True, "Denied"), (False, "Denied"), (False, "Granted")]


def test_a_partial_and_a_wrapper_share_their_function_s_limit(sandbox):
    code = f"""{TOOL}
    async def flow(run, payload):
        await run.call(ping, 1)
        await run.call(ping_seven)
        await run.call(wrapped, 2)
    """
    assert hours(sandbox(code).run("flow")) == 1


def test_a_crash_anywhere_changes_nothing(sandbox, seen):
    box = sandbox(IN_TURN, ONE_ATTEMPT)
    watched = seen.watched | {"observe": lambda: sorted({*seen()})}
    assert "while waiting" in str(box.crash_test("flow", {"calls": 3}, **watched))


def test_a_call_that_the_code_gives_up_on_is_never_made(sandbox, seen):
    code = f"""{TOOL}
    async def flow(run, payload):
        for number in range(3):
            try:
                await asyncio.wait_for(run.call(ping, number), 60)
            except TimeoutError:
                return number
    """
    run = sandbox(code).run("flow")
    assert (run.output, seen()) == (2, [0, 1])
    assert {wait["state"] for wait in run.show()["waits"]} == {"closed"}


def test_a_call_that_comes_too_late_for_its_place_takes_another(sandbox, seen, monkeypatch):
    box = sandbox(IN_TURN, "retry_options: {attempts: 1}")
    memory, given_back = box.memory, []
    ask, settle, delays = memory.limits.ask, memory.limits.settle, iter([6_000_000])

    async def slowly(*arguments):
        answer = await ask(*arguments)
        memory.skip_to(memory.now() + next(delays, 0))
        return answer

    monkeypatch.setattr(memory.limits, "ask", slowly)
    monkeypatch.setattr(
        memory.limits, "settle", lambda *it: given_back.append(not it[-1]) or settle(*it)
    )
    run = box.run("flow", {"calls": 2})
    assert (run.status, hours(run), seen()) == ("completed", 0, [0, 1])
    assert given_back == [True, False, False]


@pytest.mark.parametrize("rate", ['"fast"', '"0/second"', "10", '""'])
def test_a_bad_rate_on_a_tool_is_refused(sandbox, rate):
    with pytest.raises(InvalidProject, match=f"rate_limit: .*{rate.strip(chr(34))}"):
        sandbox(IN_TURN.replace('"2/hour"', rate))


@pytest.fixture
def provider(monkeypatch):
    with Provider() as provider:
        for name in ("SCRIPTED", "SPARE"):
            monkeypatch.setenv(f"KEYLANE_PROVIDER_{name}_BASE_URL", provider.url)
        yield provider


@pytest.fixture
def asking(sandbox, provider):
    return lambda fields="": sandbox(GENERATES, f"model: scripted/m\n{fields}")


def test_retries_and_fallbacks_count_toward_a_provider_s_limit(asking, provider, monkeypatch):
    monkeypatch.setenv("KEYLANE_PROVIDER_SCRIPTED_RATE_LIMIT", "1/hour")
    provider.script("m", [fails(500)])
    provider.script("n", [fails(500), says("Hi")])
    run = asking("fallback_model: scripted/n\ntimeout: 60").run("flow")
    assert (run.output, hours(run)) == ("Hi", 2)


def test_a_bad_rate_on_a_provider_is_refused(asking, monkeypatch):
    monkeypatch.setenv("KEYLANE_PROVIDER_SCRIPTED_RATE_LIMIT", "60")
    with pytest.raises(UsageError, match="SCRIPTED_RATE_LIMIT: '60' is not a rate"):
        asking().run("flow")


def test_a_pause_uses_neither_an_attempt_nor_the_timeout(asking, provider):
    provider.script("m", [*[fails(429, retry_after=90)] * 3, says("Hi")])
    run = asking(ONE_ATTEMPT).run("flow")
    assert (run.output, run.elapsed >= 270) == ("Hi", True)


@pytest.mark.parametrize(("retry_after", "most_hours"), [(0, 0.2), (60, 0.2), (10**12, 48.1)])
def test_a_provider_that_always_refuses_fails_the_run(asking, provider, retry_after, most_hours):
    model = provider.script("m", lambda _: fails(429, retry_after=retry_after))
    run = asking().run("flow")
    assert "HTTP 429" in run.error
    assert hours(run) <= most_hours
    assert len(model.requests) < 50


def test_during_a_pause_another_provider_s_fallback_is_asked_at_once(asking, provider):
    primary = provider.script("m", [fails(429, retry_after=1800)])
    provider.script("n", lambda _: says("Hi"))
    box = asking("fallback_model: spare/n")
    assert [(run.output, hours(run)) for run in map(box.run, ["flow"] * 2)] == [("Hi", 0)] * 2
    assert len(primary.requests) == 1
