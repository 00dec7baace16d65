"""Workflow agents for a `World`. Their tools log each call under the event's id."""

from textwrap import dedent

import yaml

from keylane.operations import waits
from support.waiting import wait_until

TOOLS = '''
    import os, time
    from pathlib import Path
    from keylane import PermanentError, tool
    from tools.script import log

    def opened(context):
        return Path(os.environ["WORLD"], context["payload"]["id"] + ".open").exists()

    def write(what: str, context: dict):
        """Declares nothing."""
        log(what, context["payload"], context)
        return what

    def slow_write(what: str, context: dict):
        write(what, context)
        while not opened(context):
            time.sleep(0.02)
        return what

    @tool(read_only=True)
    def refuse_until_open(context: dict):
        if not opened(context):
            raise PermanentError("not yet")

    def tell(token, owner, deadline, tool, arguments, context):
        told = {"token": token, "owner": owner, "tool": tool, "arguments": arguments}
        log("told", context["payload"], context, **told)
'''
IMPORTS = """\
import asyncio
from pathlib import Path
from keylane import *
from tools.acts import *
"""


def flow(name, code, **fields):
    """The files of an agent whose workflow is the function `flow` in `code`."""
    module = name.replace("-", "_")
    agent = {
        "name": name,
        "description": name,
        "type": "workflow",
        "workflow": f"{module}.flow",
        "max_concurrent_runs": 20,
        "concurrency": {"key": "key"},
    }
    return {
        f"agents/{name}.yaml": yaml.safe_dump(agent | fields),
        f"workflows/{module}.py": IMPORTS + dedent(code),
        "tools/acts.py": TOOLS,
    }


def tokens(sent, count=1):
    """The run's open approvals, once it is suspended with that many."""

    def opened():
        run = sent.show()
        found = [w for w in run["waits"] if (w["kind"], w["state"]) == ("approval", "open")]
        return run["status"] == "waiting" and len(found) == count and found

    return [wait["resume_token"] for wait in wait_until(opened, what=f"{count} approvals")]


def approve(world, sent, approved=True):
    [token] = tokens(sent)
    waits.decide_approval(world.db, token, approved, "ana")
    return sent


def signal(world, sent, name="go", value=None):
    sent.show()
    waits.signal(world.db, world.artifacts, sent.run_id, name, value, "ana")
    return sent


def called(sent, what, times=1):
    return wait_until(lambda: len(log := sent.log(what)) >= times and log, what=f"the call {what}")


def as_sent(world, run_id, original):
    """The run that retries `original`."""
    return type(original)(world, run_id, original.payload)
