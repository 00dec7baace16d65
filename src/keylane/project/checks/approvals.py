"""Where `approval.wait: false` does not do what it seems to."""

from collections.abc import Iterator

from keylane.project.documents import YamlNode
from keylane.project.model import Agent
from keylane.project.problems import Problem


def approval_warnings(agent: Agent, node: YamlNode) -> Iterator[Problem]:
    for member in dict.fromkeys(agent.members):
        if member.spec.type == "llm" and _defers(member):
            yield Problem(
                node.at("agents"),
                f"{member.name} has `approval.wait: false`, but in a sequence it waits for its "
                "approvals, since the rest of the sequence needs its answer",
            )
    if not _defers(agent):
        return
    place, spec = node.at("approval", "wait"), agent.spec
    if spec.type != "llm":
        yield Problem(
            place,
            f"`wait: false` is for LLM agents, whose model can say that a call awaits approval; a "
            f"{spec.type} agent still waits",
        )
        return
    if spec.session and not spec.concurrency:
        repeated = "" if spec.session.scope else "a repeated call opens a second approval, and "
        yield Problem(
            place,
            f"with no `concurrency` key, {repeated}a linked run may overlap another run of its "
            "session; add one with the session's key",
        )
    if any(isinstance(it, str) and it.startswith("web_browser_") for it, _ in agent.approval_rules):
        yield Problem(place, "a browser's calls still wait: a linked run would not have the page")


def _defers(agent: Agent) -> bool:
    terms = agent.spec.approval
    return bool(terms and not terms.wait and (terms.tools or agent.workflow))
