"""What the sandbox shares of a worker's guards against users' code."""

import pytest


def test_a_workflow_that_spins_fails_with_its_stack(sandbox, monkeypatch):
    monkeypatch.setenv("KEYLANE_LEASE_SECONDS", "1")
    run = sandbox("""
        async def flow(run, payload):
            while True:
                pass
    """).run("flow", {})
    assert run.status == "failed" and "did not yield" in run.error


def test_an_isolated_call_is_refused_as_on_a_node(sandbox, seen):
    code = """
        import functools, threading
        held = threading.Lock()

        def use(lock):
            seen.append(lock is held)

        async def flow(run, payload):
            await run.call(functools.partial(use, held))
            await run.call(functools.partial(use, threading.Lock()))
    """
    run = sandbox(code, "isolation: process").run("flow", {})
    assert "it cannot be sent to another process" in run.error and seen() == [True]


@pytest.mark.parametrize(
    ("start", "order"),
    [
        ("asyncio.create_task(late())", ["late", "next"]),
        ("await asyncio.wait([asyncio.ensure_future(late())], timeout=0)", ["late", "next"]),
        ("asyncio.create_task(never(), context=contextvars.Context())", ["next"]),
        ("library.start(never())", ["next"]),
    ],
)
def test_a_call_lasts_until_its_own_tasks_have_ended(sandbox, seen, start, order):
    code = f"""
        import contextvars, types
        library = types.ModuleType("library")
        source = "import asyncio\\ndef start(work): return asyncio.create_task(work)"
        exec(compile(source, "library.py", "exec"), vars(library))

        async def late():
            await asyncio.sleep(0.05)
            seen.append("late")

        async def never():
            await asyncio.sleep(3600)

        async def starts():
            {start}

        async def flow(run, payload):
            await run.call(starts)
            await run.call(note)

        def note():
            seen.append("next")
    """
    assert sandbox(code).run("flow", {}).status == "completed" and seen() == order


def test_a_timeout_cancels_a_calls_tasks_and_leaves_its_write_unknown(sandbox, seen):
    run = sandbox("""
        async def for_ever():
            try:
                await asyncio.sleep(3600)
            finally:
                seen.append("cancelled")

        async def late():
            await asyncio.sleep(0.3)
            seen.append("shielded")

        @tool(timeout=0.1)
        async def starts():
            asyncio.create_task(for_ever())
            asyncio.shield(late())

        async def flow(run, payload):
            await run.call(starts)
    """).run("flow", {})
    assert run.status == "waiting" and seen() == ["cancelled", "shielded"]
