"""The built-in guardrails that need no model. They may take seconds, so they run in a thread."""

import time
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple

from keylane.agents.guardrails.subject import Subject
from keylane.journal.redactions import Redactions
from keylane.project.fields.guardrails import Entity, Pattern, Rule

PATTERN_SECONDS = 2


class Violation(NamedTuple):
    reason: str  # it never quotes the subject
    message: str | None = None
    details: Any = None
    removed: dict[str, str] = {}  # noqa: RUF012
    value: Any = None  # the subject, less what is removed


def check(
    rule: Rule, subject: Subject, prompts: Sequence[str], reply: Subject | None
) -> Violation | None:
    """What the model's own `reply` holds is redacted too."""
    config = rule.config
    if rule.type == "regex":
        return _first_match(config.patterns, subject)
    if rule.type in ("pii", "pii_leakage"):
        redact = rule.mode == "redact"
        return personal_data(
            subject, rule.entities, redact=redact, beside=reply if redact else None
        )
    from keylane.agents.guardrails import leaks

    text = "\n".join(each for _, each in subject.fields())
    if rule.type == "data_exfiltration":
        elsewhere = leaks.links_elsewhere(text, config.allowed_domains)
        return Violation("it links to a domain that is not allowed") if elsewhere else None
    assert rule.type == "system_prompt_leakage"
    share = max((leaks.share_repeated(prompt, text) for prompt in prompts), default=0)
    if share and share >= config.similarity_threshold:
        return Violation(f"it repeats {share:.0%} of the system prompt")
    return None


def personal_data(
    subject: Subject,
    entities: Collection[Entity],
    *,
    redact: bool,
    beside: Subject | None = None,
    known: dict[str, str] | None = None,
) -> Violation | None:
    """What is found `beside` the subject, or is already `known`, is removed from it too."""
    from keylane.agents.guardrails import personal_data  # its libraries are slow to import

    fields = chain(subject.fields(), beside.fields() if beside else ())
    try:
        found = personal_data.find(fields, entities)
    except personal_data.TooMany:
        return Violation(f"it holds more than {personal_data.MAX_VALUES:,} distinct values")
    reason = f"it holds: {', '.join(sorted(set(found.values())))}"
    if not redact:
        return Violation(reason) if found else None
    redactions = Redactions()
    redactions.add({text: personal_data.placeholder(it) for text, it in found.items()})
    redactions.add(known or {})
    value = subject.redacted(redactions) if redactions.removed else subject.value
    if not found and value == subject.value:
        return None
    reason = reason if found else "it holds what was removed"
    return Violation(reason, removed=redactions.removed, value=value)


def _first_match(patterns: Sequence[Pattern], subject: Subject) -> Violation | None:
    import regex

    texts = {subject.text, *(each for _, each in subject.fields())}
    for number, each in enumerate(patterns, 1):
        compiled, left = regex.compile(each.pattern), float(PATTERN_SECONDS)
        try:
            for text in texts:
                began = time.thread_time()
                if compiled.search(text, timeout=left, concurrent=len(text) > 100):
                    return Violation(f"it matches pattern {number}", each.message)
                if (left := left - (time.thread_time() - began)) <= 0:
                    raise TimeoutError
        except TimeoutError:
            return Violation(f"pattern {number} took longer than {PATTERN_SECONDS} s")
    return None
