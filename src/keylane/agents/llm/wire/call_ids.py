"""Ids for the tool calls in a history that the model about to be asked will accept."""

import hashlib
import re

from keylane.agents.llm.wire.target import Target

# What every API takes: Anthropic limits the characters, and OpenAI the length.
PORTABLE = re.compile("[A-Za-z0-9_-]{1,40}")
# Mistral's models take nothing else, whoever serves them.
_NINE = re.compile("[A-Za-z0-9]{9}")
_MISTRAL = re.compile("(mis|mix|codes|devs|minis|magis|pix|vox)tral", re.IGNORECASE)


class CallIds:
    """An id depends only on those before it, so a longer history still hits the cache."""

    def __init__(self, target: Target) -> None:
        self._accepted = _NINE if _MISTRAL.search(target.name) else PORTABLE
        self._taken: set[str] = set()
        self._unanswered: dict[str, list[str]] = {}

    def for_call(self, stored: str, own: bool) -> str:
        """A model gets its `own` ids back in any form: some carry a signature, or a count."""
        sent, salt = stored, len(self._taken)
        while sent in self._taken or not ((own and sent) or self._accepted.fullmatch(sent)):
            sent = hashlib.sha256(f"{salt} {stored!a}".encode()).hexdigest()[:9]
            salt += 1
        self._taken.add(sent)
        self._unanswered.setdefault(stored, []).append(sent)
        return sent

    def for_result(self, stored: str) -> str:
        waiting = self._unanswered.get(stored)
        return waiting.pop(0) if waiting else stored
