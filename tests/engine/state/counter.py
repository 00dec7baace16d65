"""A project that counts for each key, and can be held at each point of a run."""

TOOLS = """
    import os, time
    from datetime import date
    from pathlib import Path
    from keylane import Happened, NotHappened, tool

    WORLD = Path(os.environ["WORLD"])

    def hold(point, context):
        payload = context["payload"]
        if payload.get("at") == point:
            (WORLD / f"{payload['id']}.held").touch()
            while not (WORLD / "go").exists():
                time.sleep(0.02)

    def found(context):
        if not (WORLD / f"{context['payload']['id']}.booked").exists():
            return NotHappened()
        context["state"].setdefault("booked", []).append(context["payload"]["id"])
        return Happened()

    @tool(reconcile=found, settle=0)
    def book(context):
        context["state"].setdefault("booked", []).append(context["payload"]["id"])
        hold("before the write", context)
        (WORLD / f"{context['payload']['id']}.booked").touch()
        hold("after the write", context)

    @tool(idempotent=True, settle=0)
    def count(context):
        context["state"]["calls"] = context["state"].get("calls", 0) + 1
        hold("in a call", context)

    @tool(read_only=True)
    def note(payload, context):
        context["state"].setdefault(date(2027, 1, 4).day, set()).add(payload["note"])
        context["state"]["text"] = payload["note"]
        return context["state"]
"""
FILES = {
    "tools/counter.py": TOOLS,
    "workflows/counter.py": """
        from tools.counter import book, count

        async def flow(run, payload):
            run.state["runs"] = run.state.get("runs", 0) + 1
            await run.call(book)
            if payload.get("at") == "waiting":
                await run.signal("go")
            await run.call(count)
            return run.state["runs"]
    """,
    "middleware/flow.py": """
        from tools.counter import hold

        def after(response, context):
            context["state"]["afters"] = context["state"].get("afters", 0) + 1
            hold("in middleware", context)
    """,
    "checks/counter.py": """
        from tools.counter import hold

        def done(output, context):
            hold("before the end", context)
            return context["state"]["runs"] == output
    """,
    "agents/_defaults.yaml": """
        state: true
        concurrency: {key: key}
        max_concurrent_runs: 20
    """,
    "agents/flow.yaml": """
        name: flow
        description: Counts.
        type: workflow
        workflow: counter.flow
        health: {deliverable: counter.done}
    """,
    "agents/note.yaml": """
        name: note
        description: Notes.
        type: tool
        tool_name: counter.note
        subject: person
    """,
    "agents/brief.yaml": """
        name: brief
        description: Notes.
        type: tool
        tool_name: counter.note
        isolation: process
        state: {ttl: 3600}
    """,
}
