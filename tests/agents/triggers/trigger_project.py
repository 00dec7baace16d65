"""The files of a project whose agents trigger others in every way that there is."""

from pathlib import Path

import yaml

MIDDLEWARE = """
from keylane.tools import trigger_agent

async def before(content, context):
    context["first"] = await trigger_agent("echo", {"from": "middleware"})

async def after(response, context):
    return [context["first"], *response]
"""
HOOKS = """
from keylane.tools import trigger_agent

async def after(tool_name, params, result):
    return [*result, await trigger_agent("echo", {"from": "hook"})]
"""
NAP = """
async def nap(run, payload):
    await run.sleep(payload["seconds"])
    return "rested"
"""


def _tool(function, **fields):
    return {"type": "tool", "tool_name": f"asking.{function}"} | fields


AGENTS = {
    "task": _tool("in_a_task"),
    "thread": _tool("in_a_thread"),
    "isolated": _tool("in_a_thread", isolation="process"),
    "reading": _tool("reading"),
    "lone": _tool("reading", max_concurrent_runs=1),
    "pool": _tool("in_a_pool"),
    "impatient": _tool("impatient"),
    "surrounded": _tool("in_a_task"),
    "echo": _tool("echo"),
    "isolated-echo": _tool("echo", isolation="process"),
    "gated": _tool("echo", approval={"tools": ["asking.echo"]}),
    "frail": _tool("fail_once"),
    "nap": {"type": "workflow", "workflow": "main.nap"},
    "model": {
        "model": "scripted/model",
        "max_concurrent_runs": 1,
        "tools": ["trigger_agent", {"trigger_agent_at": "input.may_schedule"}],
        "approval": {"tools": [{"trigger_agent": "param.agent_name == 'isolated-echo'"}]},
    },
}
_USUAL = {"description": "d", "max_concurrent_runs": 20, "retry_options": {"attempts": 1}}
FILES = {
    "tools/asking.py": Path(__file__).with_name("trigger_tools.py").read_bytes(),
    "middleware/surrounded.py": MIDDLEWARE,
    "hooks/surrounded.py": HOOKS,
    "workflows/main.py": NAP,
    "agents/stumbling.yaml": yaml.safe_dump(
        _USUAL | _tool("in_a_task", name="stumbling", retry_options={"initial_delay": 0})
    ),
    **{
        f"agents/{name}.yaml": yaml.safe_dump(_USUAL | fields | {"name": name})
        for name, fields in AGENTS.items()
    },
}


def ask(agent, payload=None, **more):
    return {"agent_name": agent, "payload": {} if payload is None else payload, **more}
