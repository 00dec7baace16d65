"""What a run's guardrails have removed, and so must reach no model and no session."""

import re

from msgspec import structs

from keylane.messages.conversations import Message, Request

# A step of this kind whose result is an object with `removed` has found those texts.
KIND = "guardrail"


class Redactions:
    def __init__(self) -> None:
        self.removed: dict[str, str] = {}  # each text, with its placeholder

    def add(self, removed: dict[str, str]) -> None:
        self.removed |= removed

    def text(self, text: str) -> str:
        if not self.removed:
            return text
        longest_first = sorted(self.removed, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first))
        return re.sub(pattern, lambda found: self.removed[found[0]], text)

    def message(self, message: Message) -> Message:
        return structs.replace(message, text=self.text(message.text)) if self.removed else message

    def request(self, request: Request) -> Request:
        if not self.removed:
            return request
        instructions = request.instructions and self.text(request.instructions)
        messages = [self.message(each) for each in request.messages]
        return structs.replace(request, instructions=instructions, messages=messages)
