"""Warnings: what loads, but is likely to hurt once it runs."""

from collections.abc import Iterator

from keylane.project.code import ProjectCode
from keylane.project.documents import YamlNode
from keylane.project.model import Agent
from keylane.project.problems import Problem


def warnings_for(agent: Agent, node: YamlNode, code: ProjectCode) -> Iterator[Problem]:
    if cause := _overlapping_session(agent):
        yield Problem(node.at("session"), cause)
    prefix, _, rest = (agent.spec.concurrency.key if agent.spec.concurrency else "").partition(".")
    if rest and prefix in ("input", "context"):  # a session's key has these, so it is an easy slip
        yield Problem(
            node.at("concurrency", "key"),
            f"a concurrency key takes no prefix: unless the payload itself has a field {prefix!r}, "
            f"the rule will never apply; write {rest!r}",
        )
    for tool in filter(None, [*agent.callable_tools, agent.notify]):
        if tool.declaration.safety == "undeclared":
            yield Problem(
                code.place_of(tool.function) or node.place,
                f"{tool.name} declares nothing, so it is never retried, and a call that is cut off "
                "waits for an operator; declare @tool(read_only=True), @tool(idempotent=True) or "
                "@tool(reconcile=...)",
            )


def _overlapping_session(agent: Agent) -> str | None:
    spec = agent.spec
    if spec.session is None or spec.type != "llm":
        return None
    key = spec.session.key
    risk = f"runs of {agent.name} can overlap in one session, and the second to write then fails"
    if key is None:  # even one slot is no guard: a suspended run gives its slot up
        return f"{risk}; give the session a key, and a concurrency rule with the same key"
    path = key.partition(".")[2].removeprefix("payload." if key.startswith("context.") else "")
    from_payload = key.startswith(("input.", "context.payload."))
    if spec.concurrency and (spec.concurrency.key == path or not from_payload):
        return None
    rule = f"`concurrency: {{key: {path}}}`" if from_payload else "a concurrency rule for its key"
    return f"{risk}; add {rule}"
