"""Counting what a request used, and holding a run to its `max_cost`.

The limit is checked within a request's step, so a replay is handed what was found at the time.
"""

from msgspec import structs

from keylane import metrics
from keylane.agents.llm.prices import has_price
from keylane.agents.llm.providers import models_of
from keylane.agents.steps import Steps
from keylane.errors import StepFailed
from keylane.journal.usage import dollars
from keylane.messages.conversations import Message, Reply
from keylane.messages.results import TokenUsage
from keylane.project.model import Agent


class OverBudget(StepFailed):
    """A `max_cost` was passed, by the request that gave `reply` if there is one."""

    def __init__(self, error: str, reply: Message | None = None) -> None:
        super().__init__(error)
        self.reply = reply


def count(steps: Steps, model: str, reply: Reply, seconds: float) -> TokenUsage:
    """Add a request to the metrics. Returns its usage as the journal keeps it."""
    used, agent = reply.usage, steps.agent.name
    cost = used.cost
    if not (cost or used.input_tokens or used.output_tokens):
        cost = None if reply.message else 0.0  # a reply is never free of tokens, but an error is
    metrics.TOKENS.labels(agent, "input").inc(max(used.input_tokens, 0))
    metrics.TOKENS.labels(agent, "output").inc(max(used.output_tokens, 0))
    metrics.CACHED_TOKENS.labels(agent).inc(max(used.cached_tokens, 0))
    if cost is None:
        metrics.UNPRICED_REQUESTS.labels(agent, model).inc()
    else:
        metrics.COST.labels(agent, model).inc(cost := max(cost, 0.0))
    names = steps.execution.host.names
    members = tuple(names.original(each.name) for each in (steps.agent, *steps.outer)[:-1])
    return structs.replace(used, cost=cost, model=model, seconds=round(seconds, 3), members=members)


def check_limits(steps: Steps, reply: Message | None = None) -> None:
    """Raise `OverBudget` if the agent, or a sequence that it is within, has passed its limit."""
    execution = steps.execution
    limits = [(each, it) for each in (steps.agent, *steps.outer) if (it := each.spec.max_cost)]
    if not limits:
        return
    spending = execution.record.spending
    for step in execution.steps.values():  # their outcomes are not stored yet
        spending = spending.with_request(step.usage) if step.usage else spending
    for agent, limit in limits:
        member = None if agent is execution.agent else execution.host.names.original(agent.name)
        who, spent = f"the member {agent.name}" if member else "the run", spending.of(member)
        its_limit = f"its max_cost of {dollars(limit)}"
        if spent is None:
            cause = "a reply came with no count of its tokens, or its model has no known price"
            raise OverBudget(f"{who} cannot be held to {its_limit}: {cause}", reply)
        if spent > limit:
            raise OverBudget(f"{who} has cost {dollars(spent)}, more than {its_limit}", reply)


def unenforceable_limit(agent: Agent) -> str | None:
    """Why the agent is refused, if its `max_cost` covers a model with no known price."""
    covered = agent.with_members() if agent.spec.max_cost else ()
    models = dict.fromkeys(model for each in covered for model in models_of(each.spec))
    if not (unpriced := ", ".join(model for model in models if not has_price(model))):
        return None
    return (
        f"max_cost cannot be enforced, because no price is known for {unpriced}; remove "
        "max_cost, or upgrade the package genai-prices if the model is a new one"
    )
