"""A saga in a sandbox, whose tools list what they have really done."""

from textwrap import dedent

TOOLS = """
broken = {{"ship"}}

def once(context, what):
    if what.split()[0] in broken:
        raise PermanentError(f"{{what}} is broken")
    if (what, context["operation_id"]) not in seen:
        seen.append((what, context["operation_id"]))
    return context["operation_id"]

@tool(idempotent=True)
def charge(item, context):
    return once(context, f"charge {{item}}")

@tool(idempotent=True{undoes})
def refund(item, context):
    return once(context, f"refund {{item}}")

@tool(idempotent=True)
def ship(context):
    return once(context, "ship")
"""
SAGA = """
    async def flow(run, payload):
        await run.call(charge, "a")
        try:
            if payload.get("wait"):
                await run.sleep(86400)
            await run.call(ship)
        except (StepFailed, asyncio.CancelledError):
            await run.call(refund, "a")
            raise
"""


class Shop:
    def __init__(self, sandbox, code, declared=False, fields="", files=None):
        tools = TOOLS.format(undoes=", undoes=charge" * declared)
        self.box = sandbox(tools + dedent(code), fields, files)
        module = self.box.project.agents["flow"].workflow.__globals__
        self.broken, self.seen = module["broken"], module["seen"]

    def run(self, **payload):
        return self.box.run("flow", payload, skip_sleeps=False)

    def calls(self):
        return [what for what, _ in self.seen]

    def reset(self):
        self.seen.clear()
        self.broken.add("ship")

    def crash_test(self, payload=None, **options):
        return self.box.crash_test("flow", payload, observe=self.calls, reset=self.reset, **options)
