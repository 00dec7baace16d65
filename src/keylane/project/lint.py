"""Warnings: what loads, but is likely to hurt once it runs."""

import re
from collections.abc import Iterator, Sequence

from keylane.project.annotations import EVENTS, ORIGIN
from keylane.project.checks.approvals import approval_warnings
from keylane.project.checks.flow import flow_warnings
from keylane.project.checks.state import state_warnings
from keylane.project.code import ProjectCode
from keylane.project.documents import YamlNode
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.fields.slips import holds_by_default, slips_in, unknown_origin_field
from keylane.project.model import Agent
from keylane.project.problems import Problem
from keylane.project.spec import ApprovalRule, ToolRule
from keylane.project.tools import Tool

_PREFIXES = ("input", "context")
_BRACKETS = re.compile(r"""\.?\[(['"]?)([^\[\]]+?)\1\]""")


def warnings_for(agent: Agent, node: YamlNode, code: ProjectCode) -> Iterator[Problem]:
    if cause := _overlapping_session(agent):
        yield Problem(node.at("session"), cause)
    if cause := _unruled_sequence(agent):
        yield Problem(node.at("agents"), cause)
    key = agent.spec.concurrency.key if agent.spec.concurrency else None
    if cause := _mistaken(key, "a concurrency key", "the rule will never apply"):
        yield Problem(node.at("concurrency", "key"), cause)
    tenant = agent.spec.tenant.key if agent.spec.tenant else None
    if cause := _mistaken(tenant, "a tenant's key", "no run will have a tenant"):
        yield Problem(node.at("tenant", "key"), cause)
    if cause := _mistaken(agent.spec.priority, "a priority", "every run's will be 0"):
        yield Problem(node.at("priority"), cause)
    yield from flow_warnings(agent.spec, node)
    yield from approval_warnings(agent, node)
    if cause := _unlimited_sequence(agent):
        yield Problem(node.at("agents"), cause)
    if cause := _unseen_events(agent):
        yield Problem(node.at("concurrency", "on_conflict"), cause)
    if cause := _mistaken(agent.spec.subject, "a subject", "an erasure will find no run"):
        yield Problem(node.at("subject"), cause)
    session = agent.spec.session.key if agent.spec.session else None
    if cause := _mistaken(session, "a session's key", "it will find nothing", ()):
        yield Problem(node.at("session", "key"), cause)
    yield from _rule_warnings(agent.spec.tools, node, "tools")
    yield from _rule_warnings(agent.spec.discoverable_tools, node, "discoverable_tools")
    if agent.spec.approval:
        yield from _rule_warnings(agent.spec.approval.tools, node, "approval", "tools")
    for tool in filter(None, [*agent.callable_tools, agent.notify]):
        if tool.declaration.safety == "undeclared":
            yield Problem(
                code.place_of(tool.function) or node.place,
                f"{tool.name} declares nothing, so it is never retried, and a call that is cut off "
                "waits for an operator; declare @tool(read_only=True), @tool(idempotent=True) or "
                "@tool(reconcile=...)",
            )
        for cause in _after_a_fault(agent, tool):
            yield Problem(code.place_of(tool.function) or node.place, cause)
    for tool, cause in state_warnings(agent):
        yield Problem(code.place_of(tool.function) or node.place, cause)
    yield from agent.workflow_code.doubtful_emits if agent.workflow_code else ()
    if agent.workflow_code and agent.approval_rules:
        for place in agent.workflow_code.lambdas:
            yield Problem(
                place,
                "no approval rule can name a lambda, so each call of this one waits for approval; "
                "give run.call the function and its arguments",
            )


def _rule_warnings(
    rules: Sequence[ToolRule | ApprovalRule], node: YamlNode, *field: str
) -> Iterator[Problem]:
    for index, rule in enumerate(rules):
        causes = [*slips_in(rule.condition)] if rule.condition else []
        if not causes and isinstance(rule, ToolRule) and holds_by_default(rule.condition or "null"):
            causes.append(
                f"{rule.reference} is offered when this condition's field is missing; to hide it "
                "then, begin with `path != null and`, or else say so with `path == null or`"
            )
        for cause in causes:
            yield Problem(node.at(*field, index), cause)


def left_out_members(agent: Agent, layers: Sequence[YamlNode]) -> Iterator[Problem]:
    """Of the `agents` in its defaults. Connic would add those to the sequence's own."""
    lists = [found for each in layers if (found := each.plain().get("agents"))]
    inherited = [name for found in lists if isinstance(found, list) for name in found]
    if left := [*dict.fromkeys(str(name) for name in inherited if name not in agent.spec.agents)]:
        yield Problem(
            layers[-1].at("agents"),
            f"these agents replace those of _defaults.yaml, so {', '.join(left)} will not run in "
            f"{agent.name}; list every member here",
        )


def connector_warnings(spec: ConnectorSpec, node: YamlNode) -> Iterator[Problem]:
    for slip in slips_in(spec.when) if spec.when else ():
        yield Problem(node.at("when"), slip)
    for path in spec.event_id or ():
        if cause := _mistaken(path, "an event id", "no duplicate will be found"):
            yield Problem(node.at("event_id"), cause)
    key = spec.signal.key if spec.signal else None
    if cause := _mistaken(key, "a signal's key", "every record will be a dead letter"):
        yield Problem(node.at("signal", "key"), cause)
    prefixes = ("output", *_PREFIXES) if spec.value == "output" else ()
    harm = "every result will be a dead letter"
    if cause := _mistaken(spec.key, "the key", harm, prefixes, spec.value):
        yield Problem(node.at("key"), cause)
    for name, header in spec.headers.items():
        path = "" if isinstance(header, str) else header.path
        if cause := _mistaken(path, "a header's path", "it is left out", prefixes, spec.value):
            yield Problem(node.at("headers", name), cause)


def _mistaken(
    path: str | None,
    what: str,
    harm: str,
    prefixes: tuple[str, ...] = _PREFIXES,
    whole: str = "payload",
) -> str | None:
    """Conditions have prefixes and brackets, so both are easy slips in a plain path."""
    dotted = _BRACKETS.sub(r".\2", path or "").removeprefix(".")
    first, _, rest = dotted.partition(".")
    if rest and first in prefixes:
        return (
            f"{what} takes no prefix: unless the {whole} itself has a field {first!r}, "
            f"{harm}; write {rest!r}"
        )
    if path and dotted != path:
        return f"{what} takes no brackets, so {harm}; write {dotted!r}"
    return unknown_origin_field(rest.partition(".")[0], harm) if first == ORIGIN else None


def _after_a_fault(agent: Agent, tool: Tool) -> Iterator[str]:
    if reconcile := tool.declaration.reconcile:
        supplied, others = Tool.of(reconcile).context_fields
        supplied = [*supplied, "state"] if agent.spec.state else supplied
        if not others and (
            lost := [name for name in tool.context_fields[0] if name not in supplied]
        ):
            yield (
                f"{tool.name} sets {', '.join(lost)} in its context, which is lost if the call is "
                "cut off; set that in its reconcile function too, or return it"
            )
    if tool.undoes and agent.workflow and any(gated is tool for gated, _ in agent.approval_rules):
        yield (
            f"{tool.name} needs approval, and a cancelled run may not wait for one; a cancel "
            "would leave this compensation to an operator"
        )


def _unseen_events(agent: Agent) -> str | None:
    first = next(each for each in agent.with_members() if not each.members)
    if not agent.spec.collects or first.payload_annotation.takes_events:
        return None
    return (
        f"the payload's type in {first.name} has no {EVENTS}, so it holds only the newest of the "
        f'events that are collected; add a field such as `events: list[Message] = Field(alias="'
        f'{EVENTS}")`'
    )


def _unruled_sequence(agent: Agent) -> str | None:
    """A member's own rule is for the events that it gets directly."""
    for member in () if agent.spec.concurrency else agent.with_members()[1:]:
        spec = member.spec
        if spec.concurrency or (spec.session and spec.type == "llm"):
            what = "concurrency rule does not hold" if spec.concurrency else "session has no rule"
            return (
                f"{member.name}'s {what} within this sequence, whose runs for one key can "
                f"overlap; give {agent.name} a concurrency rule of its own"
            )
    return None


def _unlimited_sequence(agent: Agent) -> str | None:
    """A member's limits count the runs that it starts by itself."""
    own = _limits(agent)
    for member in agent.with_members()[1:]:
        if lacking := [field for field in _limits(member) if field not in own]:
            return (
                f"{member.name}'s {lacking[0]} does not hold within this sequence; "
                f"give {agent.name} one of its own"
            )
    return None


def _limits(agent: Agent) -> list[str]:
    tenant = agent.spec.tenant
    limits = {
        "rate_limit": agent.spec.rate_limit,
        "tenant.rate_limit": tenant and tenant.rate_limit,
        "tenant.max_concurrent_runs": tenant and tenant.max_concurrent_runs,
    }
    return [field for field, limit in limits.items() if limit]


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
