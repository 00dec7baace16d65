"""A project whose tools make spans of their own. Nothing that says PRIVATE may reach a span."""

import yaml

TOOLS = """
    import asyncio, logging, os, time
    from pathlib import Path

    from opentelemetry import trace

    from keylane import PermanentError, tool

    tracer = trace.get_tracer("shop")


    @tool(read_only=True)
    def quick(payload: dict) -> dict:
        with tracer.start_as_current_span("own"):
            logging.getLogger("shop").info("pricing")
            return {"said": "PRIVATE output"}


    @tool(read_only=True)
    async def awaited(payload: dict) -> None:
        with tracer.start_as_current_span("own"):
            await asyncio.to_thread(lambda: tracer.start_span("threaded").end())


    @tool(read_only=True)
    def refuse(payload: dict) -> None:
        raise PermanentError(f"PRIVATE error about {payload}")


    @tool(read_only=True)
    def gated(payload: dict) -> None:
        gate = Path(os.environ["WORLD"], payload["gate"])
        gate.with_suffix(".reached").touch()
        while not gate.exists():
            time.sleep(0.02)
        tracer.start_span("own").end()
"""

WORKFLOWS = """
    from tools.shop import gated, quick, tracer


    async def waits(run, payload):
        tracer.start_span("replayed").end()
        await run.call(quick, payload)
        await run.signal("PRIVATE signal")
        await run.sleep(0.01)
        await run.call(quick, {})


    async def crashes(run, payload):
        await run.call(quick, payload)
        await run.call(gated, payload)


    async def emits(run, payload):
        await run.emit(payload["topic"], {"said": "PRIVATE value"}, key="PRIVATE key")
"""

CHECKS = """
    from tools.shop import tracer


    def priced(output, context):
        tracer.start_span("checking").end()
        return True
"""


def agent(name, **fields):
    return {f"agents/{name}.yaml": yaml.safe_dump({"name": name, "description": name} | fields)}


def tool_agent(name, tool, **fields):
    return agent(name, type="tool", tool_name=f"shop.{tool}", **fields)


FILES = {
    "tools/shop.py": TOOLS,
    "workflows/flows.py": WORKFLOWS,
    **tool_agent("quick", "quick", concurrency={"key": "key"}),
    "checks/shop.py": CHECKS,
    "middleware/asks.py": "def after(response, context): pass",
    **tool_agent(
        "asks", "quick", approval={"tools": ["shop.quick"]}, health={"deliverable": "shop.priced"}
    ),
    **tool_agent("awaited", "awaited"),
    **tool_agent("isolated", "awaited", isolation="process"),
    **tool_agent("refuses", "refuse"),
    **tool_agent("queues", "gated", concurrency={"key": "gate"}),
    **tool_agent("drops", "gated", concurrency={"key": "gate", "on_conflict": "drop"}),
    **tool_agent("coalesces", "gated", concurrency={"key": "gate", "on_conflict": "coalesce"}),
    **agent("waits", type="workflow", workflow="flows.waits"),
    **agent("crashes", type="workflow", workflow="flows.crashes"),
    **agent("emits", type="workflow", workflow="flows.emits"),
    **agent("inner", type="sequential", agents=["quick", "waits"]),
    **agent("outer", type="sequential", agents=["quick", "inner", "quick"]),
}
WAITS = ("execute_tool shop.quick", ".own", "signal", "sleep", "execute_tool shop.quick", ".own")
