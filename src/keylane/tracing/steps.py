"""The spans of steps, model requests and members, from the entries that end them.

An entry is stored once, so each span is made once. Spans hold names from the project, ids and
counts, and nothing that a payload, a tool or a model could have worded.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import msgspec

from keylane.journal import entries as e
from keylane.journal.changes import Change
from keylane.journal.record import Record
from keylane.messages.commands import Finish
from keylane.messages.results import TokenUsage
from keylane.messages.traces import Span, derived_id, run_span_id, step_span_id

MAX_HANDED_OVER = 100  # spans on one `Finish`

Attributes = dict[str, str | int | float]

# The name of a signal or a file is made by the run's code, often from its payload.
_NAMED_BY_THE_PROJECT = frozenset(
    ("approval", "deferral", "resolution", "guardrail", "session", "cut", "mcp_tools")
)
_ERRORS = ("failed", "expired")
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class _Verdict(msgspec.Struct):
    """What a model's or a guardrail's step has found."""

    type: str | None = None
    kind: str | None = None
    outcome: str | None = "passed"
    over_budget: bool = False


def ended_by(record: Record, entries: Sequence[e.Entry]) -> Iterator[Span]:
    """`entries` are the latest that the record has applied."""
    steps = record.steps
    for entry in entries:
        if isinstance(entry, e.Finished) and entry.step < len(steps):
            yield from _of_step(record, steps[entry.step], entry.at)
        elif isinstance(entry, e.Asked) and 0 < entry.step < len(steps):
            yield from _of_members(record, entry.step, entry.at, going_on=entry.within)
        elif isinstance(entry, e.Ended) and steps:
            for step in steps:
                if not step.finished:
                    yield from _of_step(record, step, entry.at)
            yield from _of_members(record, len(steps), entry.at, failed=entry.status == "failed")


def hand_over(record: Record, ending: Change) -> None:
    """A command may have no exporter, so the scheduler gets the spans that its cancel has ended."""
    if not (record.ended and (trace := record.event.trace) and trace.sampled):
        return
    spans = tuple(ended_by(record, [record.ended]))[-MAX_HANDED_OVER:]
    topic, key, command = ending.outgoing[-1]
    finish = msgspec.structs.replace(msgspec.json.decode(command, type=Finish), spans=spans)
    ending.outgoing[-1] = topic, key, msgspec.json.encode(finish)


def agent_attributes(run_id: str, agent: str) -> Attributes:
    return {"keylane.run.id": run_id, "gen_ai.agent.name": agent}


def _of_step(record: Record, step: e.StepState, end: int) -> Iterator[Span]:
    asked, outcome, run_id = step.asked, step.finished, record.event.run_id
    agent = _member_name(asked.within) if asked.within else record.event.agent
    whose = agent_attributes(run_id, agent)
    own: Attributes = {**whose, "keylane.step.number": asked.step, "keylane.step.kind": asked.kind}
    own["keylane.step.outcome"] = (outcome.failure or "completed") if outcome else "unfinished"
    if outcome and outcome.failure in _ERRORS:
        own["error.type"] = outcome.failure or ""
    span_id, parent = step_span_id(run_id, asked.at), _span_of(record, asked.within)
    span = Span(span_id, parent, asked.kind, asked.at, end, own)
    usage = outcome and outcome.usage
    if asked.kind in ("tool", "notify"):
        yield _as_tool(span, step)
    elif asked.kind == "emit":
        if step.attempts > step.inherited_attempts:  # or this run has sent nothing
            yield _as_send(span, asked.name)
    elif asked.kind == "model" and usage:
        backoff = record.waits.get(step.wait or "")
        turn = backoff and backoff.decision and backoff.decision.at  # of a rate limit
        start = min(turn or backoff.opened.deadline or end, end) if backoff else asked.at
        if (verdict := _verdict(step)).type == "setback":
            own["error.type"] = "over_budget" if verdict.over_budget else verdict.kind or "failed"
        yield _as_request(msgspec.structs.replace(span, start=start), usage)
    else:
        if asked.kind == "guardrail" and (found := _verdict(step).outcome):
            own["keylane.guardrail.outcome"] = found
        name = asked.name if asked.kind in _NAMED_BY_THE_PROJECT else ""
        yield msgspec.structs.replace(span, name=f"{asked.kind} {name}".strip())
        if usage:
            start = max(asked.at, end - int((usage.seconds or 0) * 1e6))
            yield _as_request(Span(derived_id(span_id), span_id, "", start, end, whose), usage)


def _verdict(step: e.StepState) -> _Verdict:
    try:
        return msgspec.json.decode((step.finished or step).result.json, type=_Verdict)
    except msgspec.DecodeError:  # another kind of result, or one that is in an artifact
        return _Verdict(outcome=None)


def _as_tool(span: Span, step: e.StepState) -> Span:
    asked, attempts = step.asked, step.attempts - step.inherited_attempts
    attributes = span.attributes | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": asked.name,
        "keylane.step.attempts": attempts,
        "keylane.effect": step.effect,
    }
    origin = None if attempts or step.effect == "none" else step.origin
    optional = {"gen_ai.tool.call.id": asked.call, "keylane.inherited_from": origin}
    attributes |= {name: value for name, value in optional.items() if value}
    return msgspec.structs.replace(span, name=f"execute_tool {asked.name}", attributes=attributes)


def _as_send(span: Span, topic: str) -> Span:
    attributes = span.attributes | {
        "messaging.system": "kafka",
        "messaging.operation.name": "send",
        "messaging.operation.type": "send",
        "messaging.destination.name": topic,
    }
    name = f"send {topic}"
    return msgspec.structs.replace(span, name=name, kind="PRODUCER", attributes=attributes)


def _as_request(span: Span, usage: TokenUsage) -> Span:
    provider, _, model = (usage.model or "").partition("/")
    attributes = span.attributes | {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
    }
    if usage.cost is not None:
        attributes["keylane.cost"] = usage.cost
    return msgspec.structs.replace(span, name=f"chat {model}", kind="CLIENT", attributes=attributes)


def _of_members(
    record: Record, count: int, end: int, going_on: tuple[str, ...] = (), failed: bool = False
) -> Iterator[Span]:
    """Of the members that the last of so many steps was within, and that have now ended."""
    path = record.steps[count - 1].asked.within
    while path != going_on[: len(path)]:
        name = _member_name(path)
        attributes = agent_attributes(record.event.run_id, name)
        attributes["gen_ai.operation.name"] = "invoke_agent"
        if failed:
            attributes["error.type"] = "failed"
        ids = _span_of(record, path), _span_of(record, path[:-1])
        yield Span(*ids, f"invoke_agent {name}", _began(record, count, path), end, attributes)
        path = path[:-1]


def _began(record: Record, count: int, path: tuple[str, ...]) -> int:
    earlier = (record.steps[number].asked for number in reversed(range(count)))
    return min(each.at for each in takewhile(lambda it: it.within[: len(path)] == path, earlier))


def _span_of(record: Record, path: tuple[str, ...]) -> str:
    run_id = record.event.run_id
    return derived_id(run_id, record.plan_started_at, *path) if path else run_span_id(run_id)


def _member_name(path: tuple[str, ...]) -> str:
    return path[-1].partition(" ")[2]
