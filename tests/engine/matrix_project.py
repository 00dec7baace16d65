"""The archive example's own workflow, once for each declaration, on tools that can be held up."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "archive"

CLIENT = """
    import http.client, json, os

    def ask(action, **arguments):
        connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["DESTINATION"]))
        connection.request("POST", f"/{action}", json.dumps(arguments))
        return json.load(connection.getresponse())
"""
TOOLS = """
    from keylane import Happened, NotHappened, tool
    from tools.client import ask

    def declared(step):
        def find(source, context):
            found = ask("find", case=source, step=step, operation=context["operation_id"])
            return Happened(*found) if found else NotHappened()

        def verify(result, context):
            return not ask("hold", case=context["payload"]["path"], step=step, point="verifying")

        return tool(verify=verify, {declaration})

    def act(case, step, context, row="{row}"):
        return ask("act", case=case, step=step, operation=context["operation_id"], declared=row)

    @declared("copy_file")
    def copy_file(source, library, context):
        return act(source, "copy_file", context)

    @declared("write_to_device")
    def write_to_device(source, device, title, context):
        return act(source, "write_to_device", context)

    @tool(read_only=True)
    def read_back(slot, context):
        return act(slot, "read_back", context, "read_only")
"""
HOOKS = """
    from tools.client import ask

    def before(tool_name, params, context):
        ask("hold", case=context["payload"]["path"], step=tool_name, point="before")
        if tool_name in PREVIOUS:
            ask("hold", case=context["payload"]["path"], step=PREVIOUS[tool_name], point="stored")

    def after(tool_name, params, result, context):
        ask("hold", case=context["payload"]["path"], step=tool_name, point="stored")

    PREVIOUS = {"copy_file": "generate", "write_to_device": "approval"}
"""
MIDDLEWARE = """
    from tools.client import ask

    def before(content, context):
        ask("hold", case=context["payload"]["path"], step="generate", point="before")
"""
AGENT = """
    name: {name}
    description: The archive, with {row} tools.
    type: workflow
    workflow: {row}.archive
    model: scripted/titles
    max_concurrent_runs: 100
    concurrency: {{key: device}}
"""
ROWS = {
    "read_only": "read_only=True",
    "idempotent": "idempotent=True",
    "reconcile": "reconcile=find",
    "undeclared": "",
}


def agent_of(row):
    return row.replace("_", "-")


def files():
    workflow = (EXAMPLE / "workflows" / "archive.py").read_text()
    project = {"tools/client.py": CLIENT}
    for row, declaration in ROWS.items():
        name = agent_of(row)
        project |= {
            f"agents/{name}.yaml": AGENT.format(name=name, row=row),
            f"workflows/{row}.py": workflow.replace("tools.storage", f"tools.{row}"),
            f"tools/{row}.py": TOOLS.format(row=row, declaration=declaration),
            f"hooks/{name}.py": HOOKS,
            f"middleware/{name}.py": MIDDLEWARE,
        }
    return project
