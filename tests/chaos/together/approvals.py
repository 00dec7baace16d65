"""The checker's rules for approvals that do not block. A linked run has its first run's source."""


def _requests(together):
    for event, runs in together.of("desk"):
        linked = [run for run in runs if "approval_of" in run.context]
        yield event, [run for run in runs if run not in linked], linked


def missing(records):
    """An approval that is newer than the dump is lost, and then its run is not green."""
    together = records.together
    for event, first, linked in _requests(together):
        lost = any(
            together.forgot(run.ended)
            and together.verdicts.get(run.run_id) in ("waiting", "uncertain")
            for run in first
        )
        if not (linked or lost):
            yield "approval_lost", f"{event.n} has no linked run"


def check(history):
    together = history.records.together
    for event, first, linked in _requests(together):
        approved = together.decisions.get(event.n)
        calls = history.calls.get(("desk", event.key, event.n), ())
        outcomes = [(run.status, run.context["approval_outcome"]) for run in linked]
        # A linked run that outlasts the restore has lost the call that it was to make, and says so.
        lost = any(together.forgot(run.ended) for run in first) and any(
            "the run that asked" in (run.error or "") for run in linked
        )
        right = [("failed" if lost else "completed", "approved" if approved else "rejected")]
        if len(linked) > 1:
            yield "result_twice", f"the approval {event.n} has {len(linked)} linked runs"
        elif outcomes not in ([], right):
            yield "wrong_result", f"the approval {event.n} was followed by {outcomes}"
        if calls and not approved:
            yield "not_approved", f"the call {event.n} was made"
        if linked and approved and not lost and not any(call.done for call in calls):
            yield "effect_lost", f"the approved call {event.n} was not made"


def exercised(history):
    runs = history.records.together.runs
    outcomes = [run.context.get("approval_outcome") for run in runs]
    return {f"{outcome} later": outcomes.count(outcome) for outcome in ("approved", "rejected")}
