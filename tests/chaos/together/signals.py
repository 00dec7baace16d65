"""The checker's rules for signals by key. A run's output lists those that it took.

A payment is kept for longer than a seed, and the runs of its key take exactly as many as are sent.
A tip is kept for a moment. For each signal that a restore puts in doubt a *spare* is sent, which
may be left over.
"""

from collections import Counter

from chaos.agents import SIGNALS
from chaos.records import grouped


def _sent(together):
    return {(it.key, it.n): it for it in together.events.values() if it.agent == SIGNALS}


def _takings(together):
    """In the order of each key's runs: the run's event, and the key and `n` of the signal."""
    return [
        (event, (event.key, n))
        for event, runs in together.of("payee")
        for run in runs
        for n in run.output or ()
    ]


def missing(records):
    together = records.together
    settled = {name for _, name in _takings(together)} | {(it.key, it.n) for it in together.letters}
    for name, signal in _sent(together).items():
        if name not in settled and not signal.spare:
            yield "signal_lost", f"the {signal.name} {name} was not taken, and is no dead letter"


def check(history):
    together = history.records.together
    sent, takings = _sent(together), _takings(together)
    taken = Counter(name for _, name in takings)
    letters = grouped(together.letters, lambda letter: (letter.key, letter.n))
    for name in taken.keys() - sent.keys():
        yield "wrong_output", f"the signal {name} was taken, but never sent to that key"
    for name, signal in sent.items():
        own = letters.get(name, [])
        doubted = any(letter.in_doubt for letter in own)
        if taken[name] > 1 or len(own) > 1 or (taken[name] and own and not doubted):
            yield "signal_twice", f"{name} was taken {taken[name]} times, with {len(own)} letters"
        if doubted and not _forgot_a_run(together, signal.key):
            yield "dead_letter", f"{name} is in doubt, but no run of its key was forgotten"
        if own and not doubted and signal.name == "paid":
            yield "dead_letter", f"{name} expired before its time"
        calls = history.calls.get(("payee", *name), ())
        written = any(call.done and call.step == "undeclared" for call in calls)
        if signal.name == "paid" and taken[name] and not written:
            yield "effect_lost", f"{name} was taken, but not written"
    known = [name for _, name in takings if name in sent]
    for (key, kind), names in grouped(known, lambda name: (name[0], sent[name].name)).items():
        if names != sorted(names):
            yield "order", f"{key} took its {kind} signals as {[n for _, n in names]}"


def _forgot_a_run(together, key):
    return any(
        r.agent == "payee" and r.key == key and together.forgot(r.ended) for r in together.runs
    )


def exercised(history):
    together = history.records.together
    sent = _sent(together)
    taken = [(event, sent[name]) for event, name in _takings(together) if name in sent]

    def began(event):
        return history.first_call(("payee", event.key, event.n), "read_only") or 0

    return {
        "early signal": sum(signal.sent < event.sent and not event.n for event, signal in taken),
        "awaited signal": sum(signal.sent > began(event) for event, signal in taken),
        "signal left for the next run": sum(s.sent < e.sent and e.n > 0 for e, s in taken),
        "repeated signal": sum(signal.twice for _, signal in taken),
        "expired signal": sum(not letter.in_doubt for letter in together.letters),
    }
