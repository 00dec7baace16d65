"""The checker's rules for the agents that work together: the shared ones, and each feature's."""

from itertools import pairwise

from chaos.agents import TICKING, TOGETHER
from chaos.records import grouped, name_of
from chaos.together import approvals, children, signals, state, ticks

VERDICTS = {"completed": "unverified", "failed": "failed", "cancelled": "cancelled"}


def missing(records):
    """What time may yet mend. It needs only the topics."""
    yield from _results(records.together)
    yield from _verdicts(records.together)
    for feature in (children, signals, ticks, approvals):
        yield from feature.missing(records)


def check(history):
    yield from missing(history.records)
    yield from _writes(history)
    yield from _keys(history)
    for feature in (children, signals, ticks, state, approvals):
        yield from feature.check(history)


def exercised(history):
    features = children, signals, ticks, state, approvals
    return {name: n for feature in features for name, n in feature.exercised(history).items()}


def _results(together):
    for agent in ("payee", "tally", "desk"):
        for event, runs in together.of(agent):
            own = [run for run in runs if "approval_of" not in run.context]
            if len(own) != 1:
                kind = "result_twice" if own else "event_lost"
                yield kind, f"{name_of(event)} has {len(own)} results"
            elif own[0].status != ("failed" if event.fate else "completed"):
                yield "wrong_result", f"{name_of(event)} is {own[0].status}: {own[0].error}"
    for run_id, runs in grouped(together.runs, lambda run: run.run_id).items():
        if len(runs) > 1:
            yield "result_twice", f"{runs[0].agent} {run_id} has {len(runs)} results"


def _verdicts(together):
    for run in together.runs:
        if run.agent in TICKING and run.ended > together.ticking[1]:
            continue  # the last node may stop before it is judged
        verdict = together.verdicts.get(run.run_id)
        unanswered = run.context.get("awaits_approval") and together.forgot(run.ended)
        if verdict != VERDICTS[run.status] and not unanswered:
            yield "wrong_verdict", f"{run.agent} {run.run_id} is {run.status}, but judged {verdict}"


def _writes(history):
    """By whichever runs. No fault excuses a repeat."""
    for name, calls in history.calls.items():
        done = [call.run_id for call in calls if call.done and call.step == "undeclared"]
        if name[0] in TOGETHER and len(done) > 1:
            yield "effect_twice", f"{name} was written by {done}"


def _keys(history):
    """A key's calls are made one at a time, and no run's come between those of another."""
    together = history.records.together
    cancelled = {run.run_id for run in together.runs if run.status == "cancelled"}
    # A cancel does not wait for a frozen worker, any more than a second attempt does.
    excused = history.overtaken | {call for call in history.strays if call.run_id in cancelled}
    for agent in TOGETHER:
        for calls in grouped(history.calls_of.get(agent, ()), lambda call: call.key).values():
            spans = [(*history.span(call, excused), call) for call in calls]
            spans = sorted((span for span in spans if span[0] < span[1]), key=lambda span: span[0])
            left = set()
            for (_, ended, before), (began, _, call) in pairwise(spans):
                if history.era(call) != history.era(before):
                    left.clear()
                elif call.run_id != before.run_id:
                    left.add(before.run_id)
                if began < ended or call.run_id in left:
                    yield "overlap", f"{name_of(call)} {call.run_id}, with {before.run_id}"
