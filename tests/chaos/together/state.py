"""The checker's rule for state: each completed run finds what the one before it left.

A restore may set a key back once, by exactly as many runs as `keylane recover` says it has missed.
"""

from chaos.records import grouped

LOGGED = 10  # as project/tools/together.py has it


def _completed(together):
    """By key, in order: each event, with its run."""
    pairs = [(e, run) for e, runs in together.of("tally") for run in runs if e.fate != "fail"]
    return grouped((pair for pair in pairs if pair[1].output), lambda pair: pair[0].key)


def check(history):
    together = history.records.together
    for key, pairs in _completed(together).items():
        chain, missed = [{"count": 0, "log": []}], together.missed_runs.get(key, 0)
        ends = []  # of the runs that made the chain
        for event, run in pairs:
            found = run.output
            if missed and not together.may_precede_restore(run.ended):
                if all(map(together.forgot, ends[-missed:])) and missed <= len(ends):
                    del chain[-missed:]
                else:
                    yield "state_broken", f"{key} is said to have missed {missed} runs"
                missed = 0
            if found != chain[-1]:
                yield "state_broken", f"{key} {event.n} {run.run_id} found {found}, not {chain[-1]}"
            chain.append({"count": found["count"] + 1, "log": [*found["log"], event.n][-LOGGED:]})
            ends.append(run.ended)


def exercised(history):
    together = history.records.together
    failed = {(event.key, event.n) for event, _ in together.of("tally") if event.fate == "fail"}
    events = [event for pairs in _completed(together).values() for event, _ in pairs]
    return {"state after a failure": sum((event.key, event.n - 1) in failed for event in events)}
